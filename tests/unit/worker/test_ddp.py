"""Our hook for torchft's DDP, with the real reducer and the real bookkeeping of a round."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torchft

from ftjobs.worker.adapter import ddp
from ftjobs.worker.step.reductions import Reductions
from tests.unit.worker.fakes import Adding


class Scribbling:
    """A ring that fails, and leaves its buffer half reduced."""

    def allreduce(self, tensors, options):
        tensors[0].fill_(torch.nan)
        return SimpleNamespace(wait=lambda: 1 / 0)


class Manager:
    """Two groups, of which the other gives 1 for every value."""

    def __init__(self, line, regroups=False):
        self.log, self.swapped, self.before = [], [], lambda tensor: None
        survivors = lambda: regroups and self.round.move_to(Adding(1), 2, 0, [])  # noqa: E731
        self.round = Reductions(line, 2, False, [], survivors)

    def allreduce(self, tensor):
        self.before(tensor)
        self.log.append("start")
        address, room = tensor.data_ptr(), self.round.make_copy(tensor)
        work = self.round.start(tensor, room, True, tensor.contents, None)
        self.swapped.append(room.data_ptr() == address)
        return SimpleNamespace(wait=lambda: (self.log.append("wait"), work.get_future()))


def train(manager, overlaps=None, change=lambda model: model, **options):
    """Returns the gradients under DDP, and those of the model alone."""

    class Hooked(torchft.DistributedDataParallel):
        def register_comm_hook(self, state, hook):
            super().register_comm_hook(state, ddp.Buckets(self, overlaps).reduce)

    torch.manual_seed(0)
    alone = change(torch.nn.Sequential(*(torch.nn.Conv2d(8, 8, 3) for _ in range(3))))
    nets = Hooked(manager, copy.deepcopy(alone), bucket_cap_mb=0.002, **options), alone
    inputs = torch.randn(2, 8, 9, 9)
    for net in nets:
        net(inputs).pow(2).sum().backward()
    return [torch.cat([weight.grad.flatten() for weight in net.parameters()]) for net in nets]


@pytest.mark.parametrize("overlaps", [None, False])
def test_the_buckets_are_waited_for_after_the_last_and_are_not_copied(overlaps):
    reduced, own = train(manager := Manager(Adding(1)), overlaps)
    count = len(manager.swapped)
    in_turn, at_the_end = ["start", "wait"] * count, ["start"] * count + ["wait"] * count
    assert count > 1 and manager.log == (at_the_end if overlaps is None else in_turn)
    assert torch.equal(reduced, (own + 1) / 2) and all(manager.swapped)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"gradient_as_bucket_view": True},
        {"change": lambda model: model.to(memory_format=torch.channels_last)},
    ],
)
def test_a_failed_allreduce_is_done_again_from_the_same_input(how):
    reduced, own = train(Manager(Scribbling(), regroups=True), **how)
    assert torch.equal(reduced, (own + 1) / 2)


def test_what_the_script_or_the_guard_did_to_a_bucket_is_done_again_too():
    manager = Manager(Scribbling(), regroups=True)
    manager.before = lambda tensor: tensor.mul_(4)
    reduced, own = train(manager)
    assert torch.equal(reduced, (4 * own + 1) / 2) and not any(manager.swapped)

    manager = Manager(Scribbling(), regroups=True)
    manager.before = lambda tensor: tensor[0].data.mul_(torch.nan)
    assert train(manager)[0].isnan().sum() == sum(manager.swapped) > 0


def test_a_dropped_step_leaves_the_groups_own_gradients():
    assert torch.equal(*train(Manager(Scribbling())))
