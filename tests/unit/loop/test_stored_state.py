"""A state that the loop has saved, in the middle of an epoch, goes on in every later release."""

import runpy
from types import SimpleNamespace

import torch

from ftjobs.history.saved_states import SavedStates
from ftjobs.worker.state.encoding import read_shard
from tests.harness import ROOT

SAMPLE = ROOT / "tests" / "fixtures" / "loop-1"


def test_it_goes_on_as_if_it_had_never_stopped():
    (save,) = SavedStates(SAMPLE / "state").usable()
    by_key, train = read_shard(save, 0).decode(), runpy.run_path(SAMPLE / "train.py")["train"]

    def load(loop):
        loop._state.register(
            SimpleNamespace(register_state_dict_fn=lambda key, load, _: load(by_key.pop(key)))
        )

    numbers, weights = train(8, load)
    assert numbers == [5, 6, 7, 8] and not by_key
    torch.testing.assert_close(weights, train(8)[1])
