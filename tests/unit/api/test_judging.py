"""What a check concludes from a script's batches and curves."""

import contextlib
import math

import pytest

from ftjobs.api._checking import judging
from ftjobs.model.testimony import Batch, as_line, records_in


def start_at(step, position, period=10**6, scheduled=None):
    scheduled = step if scheduled is None else scheduled
    return [Batch(step + n, (position + n) % period, scheduled + n) for n in range(4)]


def clean(period):
    return [Batch(step, step % period, step) for step in range(100)]


@pytest.mark.parametrize(
    ("period", "restarts", "found"),
    [
        (10**6, [start_at(20, 20)], None),
        (10**6, [start_at(20, 0)], "first batches"),
        (10**6, [start_at(20, 20, scheduled=0)], "schedule"),
        (1, [start_at(20, 0, 1)], None),
        # These restarts are right, and happen to fall on the start of an epoch.
        (5, [start_at(step, step, 5) for step in (10, 15, 20, 25)], None),
        (5, [start_at(step, 0, 5) for step in (10, 16, 22)], None),
        (5, [start_at(step, 0, 5) for step in (10, 16, 22, 28)], "first batches"),
    ],
)
def test_only_a_true_new_beginning_is_found(period, restarts, found):
    with pytest.raises(judging.FailedError, match=found) if found else contextlib.nullcontext():
        judging.require_that_nothing_begins_again(clean(period), restarts)


@pytest.mark.parametrize(
    ("name", "offset", "fails"),
    [
        ("loss", 0.2, False),
        ("loss", -0.9, False),
        ("loss", 1, True),
        ("loss", None, True),
        ("norm", 9, False),
    ],
)
def test_only_a_clearly_higher_loss_fails(name, offset, fails):
    ours = [(step, 1 + 3 * math.exp(-step / 10)) for step in range(1, 101)]
    theirs = [(step, offset and value + offset) for step, value in ours]
    with pytest.raises(judging.FailedError) if fails else contextlib.nullcontext():
        assert "in the clean run" in judging.compare_curves(name, ours, theirs)


def test_a_record_is_read_from_among_other_lines():
    assert records_in(["loss=1", as_line(Batch(3, 77, -1))], Batch) == [Batch(3, 77, -1)]
