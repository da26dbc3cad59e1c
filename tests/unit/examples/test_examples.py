"""The bundled trainer's data and what it registers, in one process."""

import copy
import importlib
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchft
from torchft.coordination import LighthouseServer

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def test_a_batch_depends_on_group_rank_and_position_alone(example):
    def contexts(group, rank, position):
        return example("byte_lm").Batches(group, rank).at(position)[0]

    assert torch.equal(contexts(0, 0, 7), contexts(0, 0, 7))
    for other in ((1, 0, 7), (0, 1, 7), (0, 0, 8)):
        assert not torch.equal(contexts(0, 0, 7), contexts(*other))


@pytest.fixture
def train(example, monkeypatch, capsys):
    """Runs a script as a lone group against a real lighthouse, and returns its lines.

    With `resume`, it starts from what was registered at the last run's end.
    """
    threads, saved, loaders, readers = torch.get_num_threads(), {}, {}, {}
    replica, register = example("replica").Replica, torchft.Manager.register_state_dict_fn
    batches, finish = replica.batches, replica.finish

    def note(manager, key, load, read):
        register(manager, key, load, read)
        loaders.setdefault("torchft", manager.load_state_dict)
        loaders[key], readers[key], readers["torchft"] = load, read, manager.state_dict

    def load_and_yield(self, **options):
        for key in loaders if saved else ():
            loaders[key](copy.deepcopy(saved[key]))
        return batches(self, **options)

    def save_and_finish(self, weights):
        saved.update({key: copy.deepcopy(read()) for key, read in readers.items()})
        finish(self, weights)

    monkeypatch.setattr(torchft.Manager, "register_state_dict_fn", note)
    monkeypatch.setattr(replica, "batches", load_and_yield)
    monkeypatch.setattr(replica, "finish", save_and_finish)

    def run(script, *args, resume=False):
        for each in (loaders, readers) if resume else (loaders, readers, saved):
            each.clear()
        lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=1, quorum_tick_ms=5)
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=30))
        variables = {
            "RANK": 0,
            "LOCAL_RANK": 0,
            "WORLD_SIZE": 1,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": store.port,
            "TORCHFT_LIGHTHOUSE": f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}",
            "FTJOBS_PROCESS_GROUP": "gloo",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr("sys.argv", [script, "--step-secs=0", *args])
        try:
            example(script).main()
        finally:
            lighthouse.shutdown()
        return capsys.readouterr().out.splitlines()

    yield run
    torch.set_num_threads(threads)


def test_a_resumed_run_repeats_the_uninterrupted_one_bit_for_bit(train):
    args = ("train_torchft", "--steps=40", "--log-every=5")
    whole = train(*args)
    train(*args, "--steps=25")
    assert train(*args, resume=True) == ["resumed step 25 data position 25", *whole[5:]]
    assert whole[-1].startswith("done step 40 weights ")
    losses = [float(line.split()[3]) for line in whole[:-1]]
    assert losses[-1] < losses[0] - 1


@pytest.mark.parametrize(
    ("script", "args"),
    [
        ("train_local_sgd", ["--sync-every=3"]),
        ("train_diloco", ["--sync-every=9", "--num-fragments=3", "--sync-delay=1", "--alpha=0.5"]),
    ],
)
def test_semi_sync_resumes_its_shared_weights_and_counts_inner_batches(train, script, args):
    [done] = train(script, "--steps=4", *args)
    assert train(script, "--steps=4", *args, resume=True) == [
        "resumed step 4 data position 12",
        done,
    ]
    assert train(script, "--steps=5", *args, resume=True)[-1].split()[-1] != done.split()[-1]
