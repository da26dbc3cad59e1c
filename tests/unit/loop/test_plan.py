"""The order of the samples, and the deal."""

import collections

from hypothesis import given
from hypothesis import strategies as st

from ftjobs.loop._plan import Plan, Position, Seat, shuffled


@given(st.integers(1, 300), st.integers(-5, 5), st.integers(0, 5))
def test_an_epoch_has_each_sample_once(samples, seed, epoch):
    order = [shuffled(place, samples, seed, epoch) for place in range(samples)]
    assert sorted(order) == list(range(samples))


def test_the_order_is_fixed_and_needs_no_list():
    """A saved state goes on in the middle of an epoch, so these numbers may never change."""
    assert [shuffled(place, 10**9, 0, 1) for place in (0, 1, 10**9 - 1)] == [
        148853434,
        487950773,
        584686338,
    ]


def test_any_pair_of_samples_is_as_likely_to_come_first():
    pairs = collections.Counter((shuffled(0, 5, 0, e), shuffled(1, 5, 0, e)) for e in range(4000))
    assert len(pairs) == 20 and 150 < min(pairs.values()) <= max(pairs.values()) < 250


@given(st.integers(1, 60), st.integers(1, 20), st.integers(1, 7), st.booleans())
def test_the_steps_cover_each_epoch(samples, batch_size, micro_batch_size, drop_last):
    drop_last &= samples >= batch_size
    plan, at, seen = (
        Plan(samples, batch_size, micro_batch_size, 2, drop_last=drop_last),
        Position(),
        [],
    )
    while plan.has_a_step_at(at):
        seen += [(each.epoch, n) for each in plan.micro_batches_at(at) for n in each.samples]
        at = plan.after(at)
    kept = samples - samples % batch_size * drop_last
    assert seen == [(epoch, place) for epoch in (0, 1) for place in range(kept)]


@given(st.integers(1, 30), st.integers(1, 5), st.integers(1, 4), st.booleans(), st.integers(0, 9))
def test_each_micro_batch_is_dealt_once_and_evenly(count, groups, ranks, is_sharded, step):
    wanted = Plan(count, count, 1).micro_batches_at(Position(steps_done=step))
    seats = [[Seat(g, groups, r, ranks, is_sharded) for r in range(ranks)] for g in range(groups)]
    shares = [[seat.share_of(wanted) for seat in group] for group in seats]
    dealt = [each for group in shares for share in group for each in share if not each.is_filler]
    assert sorted(dealt, key=lambda each: each.place) == wanted
    longest = -(-count // (groups * ranks))
    for group, own in zip(seats, shares, strict=True):
        assert not is_sharded or len(set(map(len, own))) == 1
        assert max(map(len, own)) <= longest
        assert group[-1].has_the_longest_share(wanted) == (max(map(len, own)) == longest)
