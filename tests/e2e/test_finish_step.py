"""The survivors commit the step in which a member died, with the average that they should have."""

import json
import math

import pytest

from ftjobs.model import events as ev
from tests.harness import SCRIPTS, Orders

# Of the first weight's gradient, which is 6, 12 and 24 in groups 0, 1 and 2.
ALL_THREE, WITHOUT_2, WITHOUT_0 = 14, 9, 18


class KnownRun:
    def __init__(self, site, *args, flags=()):
        self.orders = Orders(site)
        script = SCRIPTS / "known_gradients.py"
        self.run = site.start(script, "--replica-count=3", *flags, "--", self.orders.flag, *args)
        self.run.wait_training(steps=3)

    def strike(self, trap, group=2, rank=0):
        """Returns the step in which that rank sprang the trap, once its group is back."""
        attempt = self.run.restarts()[group]
        self.orders.give(f"{group}-{rank}", trap)
        self.run.wait_rejoined(group, attempt + 1)
        said = [line for line in self.run.lines(group, attempt, rank) if "obeying" in line]
        return int(said[-1].split()[-1])

    def states(self, group, rank=0):
        lines = [json.loads(line) for line in self.run.lines(group, rank=rank) if line[:1] == "{"]
        return {line["step"]: line for line in lines}

    def moves(self, step, group=0, rank=0):
        """How far each weight moved in that step, as a gradient of the first weight."""
        states = self.states(group, rank)
        moves = []
        for number, (old, new) in enumerate(
            zip(states[step - 1]["weights"], states[step]["weights"], strict=True)
        ):
            assert new[0] == new[1], "the elements of a weight differ"
            moves.append((old[0] - new[0]) / (number + 1))
        return moves

    def batches(self, step):
        states = self.states(0)
        return states[step]["batches"] - states[step - 1]["batches"]

    def failed_rounds(self):
        return len(self.run.events(ev.StepFailed))

    def assert_all_agree(self, rank=0):
        """On the weights, and on the count of batches."""
        self.run.assert_equal_weights(rank)
        logs = [self.states(group, rank) for group in range(3)]
        for step in set().union(*logs):
            assert len({log[step]["batches"] for log in logs if step in log}) == 1, f"step {step}"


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
    assert known.failed_rounds() == 0
    known.assert_all_agree()


def test_a_step_is_dropped_in_any_doubt(local):
    known = KnownRun(local, "ddp", flags=["--set=recovery.max_restarts_without_progress=20"])
    run, orders = known.run, known.orders

    def assert_dropped(strike):
        failed = known.failed_rounds()
        # Done again from its start, the step has nothing of the dead group's first bucket.
        assert len(set(known.moves(strike()))) == 1
        assert known.failed_rounds() > failed

    def second_death():
        # Group 1 answers the roll call, and dies as the survivors reduce again.
        orders.give(
            "1-0",
            "from ftjobs.worker.hooks.survivors import SurvivorsGroup\n"
            "SurvivorsGroup.allreduce = die",
        )
        orders.wait_taken("1-0")
        step = known.strike("traps[1] = before(die)")
        assert run.restarts() == [0, 1, 1]
        return step

    assert_dropped(second_death)

    orders.give(
        "0-0",
        "from ftjobs.worker.hooks.reductions import Reductions\n"
        "make_copy, Reductions.make_copy = Reductions.make_copy, lambda *_: torch.empty(1 << 60)",
    )
    orders.wait_taken("0-0")
    assert_dropped(lambda: known.strike("traps[1] = before(die)"))
    orders.give("0-0", "Reductions.make_copy = make_copy")
    orders.wait_taken("0-0")

    # One survivor's sum is enough: a script may scale it by the groups that began the step.
    orders.give("0-0", "reduce_options['reduce_op'] = dist.ReduceOp.SUM")
    orders.wait_taken("0-0")
    failed = known.failed_rounds()
    known.strike("traps[1] = before(die)")
    assert known.failed_rounds() > failed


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


def test_sharded_groups_finish_a_clipped_step_whichever_rank_dies(local):
    known = KnownRun(local, "hsdp", "--clip=100", flags=["--nproc-per-node=2"])
    for rank, bucket in ((0, 0), (1, 1), (0, 2)):
        step = known.strike(f"traps[{bucket}] = before(die)", rank=rank)
        averages = ([ALL_THREE] * bucket + [WITHOUT_2] * (3 - bucket))[::-1]
        # The dead rank's neighbour lives a moment longer, and may finish that bucket too.
        candidates = [averages, ([ALL_THREE] * (bucket + 1) + [WITHOUT_2] * (2 - bucket))[::-1]]
        moves = [known.moves(step, rank=each) for each in (rank, 1 - rank)]
        assert any(
            moves[0] + moves[1] == pytest.approx(clipped(averages, other, 100))
            for other in candidates
        ), moves
    assert known.failed_rounds() == 0
    known.assert_all_agree(rank=0)
    known.assert_all_agree(rank=1)


def clipped(one_shard, other_shard, limit):
    averages = one_shard + other_shard
    norm = math.sqrt((1 << 15) * sum((x * (w % 3 + 1)) ** 2 for w, x in enumerate(averages)))
    return [average * limit / norm for average in averages]


@pytest.mark.parametrize("method", ["local-sgd", "diloco"])
def test_a_sync_is_not_lost(local, method):
    known = KnownRun(local, method)
    for weight in range(3):
        step = known.strike(f"traps[{weight}] = before(die)")
        assert known.moves(step) == [ALL_THREE] * weight + [WITHOUT_2] * (3 - weight)
    step = known.strike("traps[1] = inside(die)")
    assert set(known.moves(step)) <= {ALL_THREE, WITHOUT_2} and known.moves(step)[2] == WITHOUT_2
    assert known.failed_rounds() == 0
    known.assert_all_agree()
