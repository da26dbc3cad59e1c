"""What a rank tells of its state, and what the runner makes of two such fingerprints."""

import math
import re
from types import SimpleNamespace

import pytest
import torch
from torch.optim.optimizer import _global_optimizer_post_hooks as step_hooks

from ftjobs.control.comparing.tolerance import (
    beyond_rounding,
    comparable,
    entries_in,
    with_other_bits,
)
from ftjobs.model import worker_messages as messages
from ftjobs.model.packing import unpack
from ftjobs.worker.state import measures
from ftjobs.worker.state.fingerprints import Fingerprints, not_finite
from ftjobs.worker.state.measures import measure
from ftjobs.worker.state.registered import RegisteredState
from tests.unit.worker import fakes


def bits(tensor):
    return measure({"": tensor})[""].bits


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.int8])
@pytest.mark.parametrize("size", [1, 7, 64])
def test_one_bit_in_any_value_changes_the_fingerprint(dtype, size, monkeypatch):
    monkeypatch.setattr(measures, "_BATCH_VALUES", 20)
    tensor = torch.arange(size).to(dtype)
    assert bits(tensor) == measure({"a": tensor * 0, "b": tensor.clone()})["b"].bits
    for byte in range(tensor.nbytes):
        flipped = tensor.clone()
        flipped.view(torch.uint8)[byte] ^= 1
        assert bits(flipped) != bits(tensor)


@pytest.mark.parametrize("batch", [4, 100])
def test_equal_values_match_however_they_lie_in_memory(batch, monkeypatch):
    monkeypatch.setattr(measures, "_BATCH_VALUES", batch)
    flat = torch.arange(9.0)
    assert bits(flat[1:]) == bits(flat[1:].clone())
    assert bits(flat.view(3, 3).t()) == bits(flat.view(3, 3).t().contiguous())
    assert measure({"": flat})[""][1:] == pytest.approx((36, math.sqrt(204)))


def test_odd_values_are_measured_or_left_out():
    odd = {"empty": torch.ones(0), "flag": torch.tensor(True), "rate": 0.1, "opaque": object()}
    odd |= {"sparse": torch.eye(2).to_sparse(), "meta": torch.ones(2, device="meta")}
    assert set(measure(odd)) == {"empty", "flag", "rate"}


def test_masks_and_metrics_may_be_infinite_but_weights_may_not():
    inf, nan = math.inf, math.nan
    values = {"mask": [0, -inf], "best": inf, "weight": [1, -inf], "buffer": [nan, 0]}
    state = {name: torch.tensor(each) for name, each in (values | {"huge": [1e30, 1e30]}).items()}
    assert not_finite(state, measure(state), {"mask", "buffer"}) == ["weight", "buffer"]


class Rank:
    def __init__(self, dtype=torch.float32, every=10, ignore=(), strict=False, read=None):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))).to(dtype)
        self.adam = torch.optim.Adam(self.model.parameters())
        self.link, self.manager, state = fakes.Link(), fakes.manager(step=0), RegisteredState()
        state.register(lambda *_: None, "s", None, lambda: (read or Rank.state)(self))
        settings = SimpleNamespace(
            verify_every=every, verify_ignore=ignore, verifies_untrained=strict
        )
        # Its hook would see the optimizers of every rank in this process.
        step_hooks.clear()
        self.fingerprints = Fingerprints(self.manager, self.link, state, settings)
        self.hooks = dict(step_hooks)

    def state(self):
        return {"net": self.model.state_dict(), "opt": self.adam.state_dict(), "own": 1}

    def train(self, steps, *others, each_step=lambda rank: None):
        step_hooks.clear()
        step_hooks.update(self.hooks)
        for _ in range(steps):
            self.manager.public.step += 1
            self.fingerprints.note_round(committed=True)
            data = torch.Generator().manual_seed(self.manager.public.step)
            for optimizer in (self.adam, *others):
                for weight in optimizer.param_groups[0]["params"]:
                    weight.grad = torch.randn(weight.shape, generator=data).to(weight.dtype)
                optimizer.step()
            each_step(self)
            self.fingerprints.take_if_due()
            self.fingerprints.take_if_due()
        return self

    @property
    def trained(self):
        return entries_in(self.link.of(messages.Fingerprinted)[-1].trained)


def names(entries):
    """Without the label of their optimizer."""
    return {re.sub(r"^Adam-\d+('s |\.)", "", name) for name in entries}


@pytest.mark.parametrize(("strict", "early"), [(False, [1, 2]), (True, [1, 2, 3, 4])])
def test_fingerprints_follow_a_change_of_quorum_and_then_their_interval(strict, early):
    rank = Rank(strict=strict, ignore=["2.*"]).train(21)
    rank.fingerprints.take_the_last()
    rank.fingerprints.take_the_last()
    assert [each.step for each in rank.link] == [*early, 10, 20, 21]
    assert "s.own" in unpack(rank.link[0].untrained)
    read_at = [each.step for each in rank.link if each.untrained]
    assert read_at == ([*early, 10, 20] if strict else [1])
    assert {"s.net.0.weight", "exp_avg of s.net.0.weight"} < names(rank.trained)
    assert not [name for name in rank.trained if "s.net.2." in name]
    assert not [name for name in unpack(rank.link[0].untrained) if "state.0." in name]


def test_an_optimizer_that_is_not_registered_counts_and_a_local_probes_does_not():
    probe = torch.optim.SGD([torch.nn.Parameter(torch.ones(3))])
    rank = Rank(read=lambda rank: rank.model.state_dict()).train(2, probe)
    assert {"s.0.weight", "exp_avg of s.0.weight"} < names(rank.trained)
    assert not [name for name in rank.trained if name.startswith("SGD")]
    copied = Rank(read=lambda rank: [each.clone() for each in rank.model.parameters()]).train(2)
    assert "params.0" in names(copied.trained)


def test_weights_that_take_steps_between_votes_are_the_groups_own():
    """As in a DiLoCo or a LocalSGD that is written by hand."""
    rank = Rank(every=1)
    inner = torch.optim.SGD(rank.model.parameters())
    assert any(each.is_weight for each in rank.train(1).trained.values())
    trained = rank.train(1, inner, inner).trained
    assert "step of s.net.0.weight" in names(trained)
    assert not any(e.is_weight for e in trained.values())
    early = Rank()
    early.adam.step()
    assert not early.train(2).trained


def test_an_optimizer_that_a_healed_group_has_yet_to_step_is_no_difference():
    def with_a_critic():
        rank = Rank()
        rank.adam = torch.optim.Adam(rank.model[0].parameters())
        return rank, torch.optim.Adam(rank.model[1].parameters(), lr=1e-30)

    (old, critic), (healed, _), (forgetful, _) = (with_a_critic() for _ in range(3))
    prints = [old.train(2, critic), healed.train(2)]
    prints += [forgetful.train(2, each_step=lambda rank: rank.adam.state.clear())]
    ours, theirs, forgotten = (each.link[-1].trained for each in prints)
    assert ours != theirs and not with_other_bits(*comparable(ours, theirs, at_the_end=False))
    lost = with_other_bits(*comparable(ours, forgotten, at_the_end=False))
    assert "step of s.net.0.weight" in names(lost)


def round_otherwise(rank):
    for weight in rank.model.parameters():
        weight.data.copy_(weight.data.nextafter(weight.data * math.inf))


def flip(rank):
    rank.model[1].weight.data[3, 5] += 0.01 * (rank.manager.public.step == 30)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("fault", "beyond"), [(round_otherwise, []), (flip, ["s.net.1.weight"])])
def test_rounding_is_told_from_one_wrong_weight(dtype, fault, beyond):
    right, other = Rank(dtype).train(50).trained, Rank(dtype).train(50, each_step=fault).trained
    assert with_other_bits(right, other)
    assert beyond_rounding(right, other, steps=50) == beyond
