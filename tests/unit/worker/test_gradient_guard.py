import math
from types import SimpleNamespace

import pytest
import torch
from torch.distributed import ReduceOp

from ftjobs.model import worker_messages as messages
from ftjobs.worker.adapter.stages import Span, Vote
from ftjobs.worker.step.gradient_guard import GradientGuard, LossScaling
from tests.unit.worker import fakes


class Groups:
    """The guards of three groups, with a usual gradient behind them."""

    def __init__(self, scaler=None):
        self.links = [fakes.Link() for _ in range(3)]
        scaling, self.extremes = LossScaling(), []
        scaling.scaler = scaler
        self.managers = [fakes.manager(reduce_to_largest=self.extremes.append) for _ in range(3)]
        pairs = zip(self.managers, self.links, strict=True)
        self.guards = [GradientGuard(*each, scaling) for each in pairs]
        for _ in range(3):
            assert self.commits(1, 1, 1)

    def commits(self, *sizes):
        gradients, votes = [torch.tensor([0.5, size]) for size in sizes], []
        self.extremes.clear()
        reductions = list(map(fakes.reduction, gradients))
        for guard, reduction in zip(self.guards, reductions, strict=True):
            guard.mark_if_not_finite(reduction)
        mean = torch.stack(gradients).mean(0)
        for guard, reduction in zip(self.guards, reductions, strict=True):
            with Span(*reduction.while_awaited)():
                reduction.tensor.copy_(mean)
            guard.compare_sizes()
        for each in self.extremes:
            each.copy_(torch.stack(self.extremes).amax(0))
        for guard, manager in zip(self.guards, self.managers, strict=True):
            guard.judge(vote := Vote(manager.public.step + 1, True, None))
            manager.public.step += vote.in_favour
            votes.append(vote.in_favour)
        assert len(set(votes)) == 1
        return votes[0]

    def told(self, kind):
        return [group for group, link in enumerate(self.links) if link.of(kind)]


@pytest.mark.parametrize(
    ("rounds", "commits", "named"),
    [
        ([(1, 1e12, 1), (1, 1, 1)], [False, True], [1]),
        ([(1, 1e5, 1e5)], [False], [1, 2]),
        ([(1, 80, 1)], [True], []),
        ([(1, 500, 1)], [True], [1]),
        ([(1e5, 2e5, 9e4)], [True], []),
        ([(1, 1e5, 1)] * 4, [False, True, True, True], [1]),
        ([(1, 90, 1), (1, 8000, 1), (1, 7e5, 1)], [True] * 3, []),
    ],
    ids=["one", "two", "hard", "harder", "shared", "it stays", "within its own history"],
)
def test_a_spike_is_dropped_only_if_it_is_new_and_not_shared(rounds, commits, named):
    groups = Groups()
    assert [groups.commits(*sizes) for sizes in rounds] == commits
    assert groups.told(messages.Spiked) == named


def test_one_groups_infinity_makes_all_vote_against():
    groups = Groups()
    assert not groups.commits(1, math.inf, 1)
    assert groups.links == [[], [messages.GaveBadGradients(11, 5, lasting=False)], []]


def test_a_scalers_overflow_passes_and_is_told_even_if_its_vote_is_skipped():
    groups = Groups(SimpleNamespace(get_scale=lambda: 64.0))
    assert groups.commits(1, math.inf, 1)
    groups.guards[2].mark_if_not_finite(fakes.reduction(torch.full([2], math.nan)))
    groups.guards[2].end_skipped_round()
    assert [[each.scale for each in link] for link in groups.links] == [[], [64], [64]]


def test_a_metric_may_be_infinite():
    guard, vote = Groups().guards[0], fakes.vote()
    guard.mark_if_not_finite(fakes.reduction(torch.full([2], math.inf), ReduceOp.MAX))
    guard.judge(vote)
    assert vote.in_favour


def test_small_gradients_need_another_allreduce_only_in_a_new_quorum_or_after_a_jump():
    groups = Groups()
    assert groups.commits(1, 5, 1) and not groups.extremes
    assert groups.commits(1, 400, 1) and len(groups.extremes) == 3
    for manager in groups.managers:
        manager.quorum_id += 1
    assert groups.commits(1, 1, 1) and len(groups.extremes) == 3


def test_a_scaler_does_not_excuse_the_weights_that_local_sgd_averages():
    groups = Groups(SimpleNamespace(get_scale=lambda: 64.0))
    for guard in groups.guards:
        guard.note_local_step()
    assert not groups.commits(1, math.inf, 1)
