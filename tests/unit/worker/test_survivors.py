"""Which of a step's results the survivors keep, and what a rank then does with the others."""

import pytest
import torch

from ftjobs.worker.step.kept_results import Answer, results_to_keep
from ftjobs.worker.step.reductions import Reductions
from tests.unit.worker.fakes import Adding


def at(results, delivered=None, has_voted=False):
    return Answer(results, results if delivered is None else delivered, True, has_voted)


@pytest.mark.parametrize(
    ("by_rank", "kept"),
    [
        ([[at(2), at(1)]], 2),
        ([[at(2), at(1)], [at(1), at(2)]], 2),
        # Rank 1 can never get the result that rank 0 has used.
        ([[at(2), at(2)], [at(1), at(1)]], None),
        ([[at(1), at(0)], [at(0), at(0)]], None),
        # Rank 0 has not used its extra results, so it can still reduce them again.
        ([[at(3, delivered=1), at(2, delivered=0)], [at(1), at(1)]], 1),
        ([[at(3, has_voted=True), at(3)], [at(3), at(2)]], 3),
        ([[at(3, has_voted=True), at(3)], [at(3, has_voted=True), at(3)]], None),
    ],
)
def test_all_ranks_keep_the_same_results_or_the_step_is_dropped(by_rank, kept):
    assert results_to_keep(by_rank) == kept


def test_a_result_that_is_not_kept_is_reduced_again_from_its_input():
    reductions = Reductions(Adding(36), 3, on_gpu=False, spares=[], on_error=None)
    tensors = [torch.full([2], 6.0) for _ in range(3)]
    works = [reductions.start(each, torch.empty(2), True, None, None) for each in tensors]
    works[0].wait()
    assert (len(reductions.results()), reductions.delivered()) == (3, 1)
    reductions.move_to(Adding(12), contributors=2, kept=2, received=[])
    for work in works[1:]:
        work.wait()
    assert [each.tolist() for each in tensors] == [[14, 14], [14, 14], [9, 9]]
