"""The survivors commit the step in which a member died, with the average that they should have."""

import math

import pytest

from ftjobs.model import events as ev
from tests.known_run import ALL_THREE, WITHOUT_0, WITHOUT_2, KnownRun

NO_MEMORY = """
from ftjobs.worker.step.reductions import Reductions
make_copy, Reductions.make_copy = Reductions.make_copy, lambda *_: torch.empty(1 << 60)
"""
# Without Triton torchft sends it as it is, so this runs on a CPU.
QUANTIZE = "torchft.manager.IS_TRITON_AVAILABLE, reduce_options = False, {'should_quantize': True}"
SLOW_TO_TAKE_ITS_LAST_RESULT = """
quick = plain_allreduce
plain_allreduce = lambda *a, **k: (quick(*a, **k), time.sleep(calls == 3))[0]
"""


@pytest.mark.smoke
def test_ddp_loses_no_step_to_a_kill_before_inside_or_after_any_bucket(local):
    known = KnownRun(local, "ddp")
    for bucket in range(3):
        for moment in ("before", "inside", "after"):
            step = known.strike(f"traps[{bucket}] = {moment}(die)")
            moves = known.moves(step)[::-1]  # backward reaches the last weight first
            assert moves[:bucket] == [ALL_THREE] * bucket
            assert moves[bucket] in ([WITHOUT_2] if moment == "before" else [WITHOUT_2, ALL_THREE])
            assert moves[bucket + 1 :] == [WITHOUT_2] * (2 - bucket)
            assert known.batches(step) == 2 or moves == [ALL_THREE] * 3
    # The survivors meet in the store of the first of them, and that is now another group's.
    step = known.strike("traps[0] = before(die)", group=0)
    assert known.moves(step, group=1) == [WITHOUT_0] * 3

    # Group 0 has committed when the news comes, so group 1 must commit the same.
    known.tell(1, SLOW_TO_TAKE_ITS_LAST_RESULT)
    step = known.strike("traps[2] = after(lambda: (time.sleep(0.3), die()))")
    assert known.moves(step, group=1) == [ALL_THREE] * 3
    assert known.failed_rounds() == 0
    known.assert_all_agree()


def test_a_step_is_dropped_in_any_doubt(local):
    known = KnownRun(local, "ddp", flags=["--no-verify"])  # at its end, one group alone sums

    def assert_dropped():
        failed = known.failed_rounds()
        step = known.strike("traps[1] = before(die)")
        assert known.failed_rounds() > failed
        # Done again from its start, the step has nothing of the dead group's first bucket.
        assert len(set(known.moves(step))) == 1

    # An error with no death, after a bucket that went well. The others must hear of it.
    known.tell(1, "traps[1] = before(lambda: manager.report_error(OSError()))")
    known.run.wait_event(ev.StepFailed)
    known.run.wait_training()

    # A second death: group 1 answers the roll call, and dies as the survivors reduce again.
    known.tell(1, "from ftjobs.worker.step.survivors import *; SurvivorsGroup.allreduce = die")
    assert_dropped()
    assert known.run.restarts() == [0, 1, 1]

    known.tell(0, NO_MEMORY)
    assert_dropped()
    known.tell(0, "Reductions.make_copy = make_copy")

    known.tell(0, QUANTIZE)
    assert_dropped()
    known.assert_all_agree()

    # A script may scale a sum by the number of groups that began the step.
    known.tell(0, "reduce_options = {'reduce_op': dist.ReduceOp.SUM}")
    assert_dropped()


@pytest.mark.parametrize(
    ("args", "flags", "redone"),
    # The lighthouse counts a healing group, whose gradient is not used. The script does not.
    [(["--min-replica-size=3"], [], ALL_THREE), ([], ["--min-replicas=3"], WITHOUT_2)],
)
def test_too_few_survivors_commit_nothing(local, args, flags, redone):
    known = KnownRun(local, "ddp", *args, flags=flags)
    step = known.strike("traps[1] = before(die)")
    assert known.failed_rounds() >= 1 and known.moves(step) == [redone] * 3
    assert known.run.restarts() == [0, 0, 1]


@pytest.mark.parametrize("method", ["ddp", "local-sgd", "diloco"])
def test_all_ranks_average_over_the_same_groups(local, method):
    known = KnownRun(local, method, "--init-sync", flags=["--nproc-per-node=2"])
    known.assert_ranks_agree()

    # The victim's other rank has reduced this tensor by the time of the death.
    for rank, trap in [(1, "traps[0] = before(die)"), (0, "traps[2] = before(die)")]:
        known.strike(trap, rank=rank)
        known.assert_ranks_agree()
    known.strike("traps[1] = inside(die)", rank=1)

    # Both ranks stop at the same allreduce, so this step can be finished.
    failed = known.failed_rounds()
    step = known.kill_both_ranks_before(1)
    in_order = known.moves(step)[:: -1 if method == "ddp" else 1]
    assert in_order == [ALL_THREE, WITHOUT_2, WITHOUT_2] and known.failed_rounds() == failed
    known.assert_ranks_agree()
    known.assert_all_agree()


def test_sharded_groups_finish_a_clipped_step_or_drop_it_on_all_ranks(local):
    known = KnownRun(local, "hsdp", "--clip=100", flags=["--nproc-per-node=2"])
    step = known.kill_both_ranks_before(1)
    expected = clipped([WITHOUT_2, WITHOUT_2, ALL_THREE], 100)
    assert known.moves(step) == pytest.approx(expected) and known.failed_rounds() == 0
    known.strike("traps[2] = before(die)", rank=1)
    assert known.failed_rounds() > 0
    known.assert_ranks_agree()
    known.assert_all_agree()


def clipped(averages, limit):
    norm = math.sqrt((1 << 16) * sum((x * (w + 1)) ** 2 for w, x in enumerate(averages)))
    return [average * limit / norm for average in averages]


@pytest.mark.parametrize("method", ["local-sgd", "diloco"])
def test_a_sync_is_not_lost_and_a_group_whose_own_weights_went_bad_starts_again(local, method):
    known = KnownRun(local, method, flags=["--verify"])
    for weight in range(3):
        step = known.strike(f"traps[{weight}] = before(die)")
        assert known.moves(step) == [ALL_THREE] * weight + [WITHOUT_2] * (3 - weight)
    step = known.strike("traps[1] = inside(die)")
    assert set(known.moves(step)) <= {ALL_THREE, WITHOUT_2} and known.moves(step)[2] == WITHOUT_2
    assert known.failed_rounds() == 0

    known.strike("model[1].gradient = float('nan')")
    assert known.run.events(ev.AttemptStopping)[-1].cause == "bad-gradients"
    assert known.run.restarts() == [0, 0, 5]
    assert "NaN" not in "".join(known.run.lines(0))
    known.assert_all_agree()
