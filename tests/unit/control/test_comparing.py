"""From fingerprints to a repair, or to the reason why there is none."""

import pytest

from ftjobs.control import assignments
from ftjobs.control.comparing import Comparer
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Fingerprint
from ftjobs.model.dead_ends import DeadEnd
from ftjobs.model.packing import pack
from tests.unit.control.driver import Driver, kinds


def entry(value, is_weight=True):
    return [hash(value), value, abs(value), 8, 4, 4, is_weight, True, 0]


class Compared(Driver):
    def __init__(self, groups=3):
        super().__init__(groups=groups)
        self.comparer, self.healed_at = Comparer(), {}
        self.train(100).compare(100, *[5] * groups)

    def send(self, step, group, weight, name="w", members=None, **fields):
        trained = {"a": entry(1), "b": entry(2), name: entry(weight, name == "w")}
        fingerprint = Fingerprint(
            **self.attempt(group),
            **{"rank": 0, "trained": pack(trained), "at": self.now} | fields,
            step=step,
            members=members or len(self.state.trainers()),
            healed_at=self.healed_at.get(group, 0),
        )
        self.journal.record_all(self.comparer.add(self.state, fingerprint))

    def compare(self, step, *weights, **fields):
        """Returns the latest difference."""
        self.commit(*range(len(weights)), step=step)
        for group, weight in enumerate(weights):
            self.send(step, group, weight, **fields)
        self.tell()
        return next(iter(self.of(ev.StateDiffered, step=step)), None)

    def heal(self, *groups, step):
        self.healed_at |= dict.fromkeys(groups, step)
        self.tell(*(ev.HealStarted(**self.attempt(group), step=step) for group in groups))


def test_the_minority_heals_and_what_it_saved_meanwhile_is_never_loaded():
    run = Compared()
    found = run.compare(150, 5, 6, 5)
    assert (found.suspects, found.why, found.since, found.entries) == ([1], "outvoted", 100, ["w"])
    assert assignments.current_facts(run.state).suspects == {1: 150}
    assert run.state.saves.dead_ends == [DeadEnd(1, 0, 101)]
    assert not run.compare(151, 5, 6, 5)  # it had yet to heal
    run.heal(1, step=151)
    assert not run.compare(153, 5, 5, 5) and not assignments.current_facts(run.state).suspects
    assert run.state.saves.dead_ends == [DeadEnd(1, 0, 101, until=151)]
    assert not run.state.verification.failure and not run.of(ev.AttemptStopping)


@pytest.mark.parametrize(
    ("agreed_at", "name", "weights", "suspects", "why"),
    [
        (None, "w", (5, 6, 6), [1, 2], "healed"),
        (102, "w", (5, 6, 6), [1, 2], "healed"),
        (140, "w", (6, 5, 5), [0], "outvoted"),
        (140, "opt.lr", (5, 6, 6), [1, 2], "healed"),
        (140, "w", (5, 6, 7), [1, 2], "undecided"),
    ],
)
def test_groups_that_have_just_healed_lose_even_as_a_majority(
    agreed_at, name, weights, suspects, why
):
    run = Compared()
    run.heal(1, 2, step=100)
    if agreed_at:
        run.compare(agreed_at, 5, 5, 5)
    found = run.compare(150, *weights, name=name)
    assert (found.suspects, found.why) == (suspects, why)
    assert bool(run.state.verification.failure) == (why == "undecided")


def test_a_tie_waits_for_a_third_group_that_was_not_heard():
    run = Compared()
    run.send(100, 0, 5)
    run.send(100, 1, 6)
    run.journal.record_all(run.comparer.flush(run.state, run.now + 60))
    assert not run.of(ev.StateDiffered)


@pytest.mark.parametrize(("steps_between", "is_given_up"), [(1, True), (200, False)])
def test_a_group_is_given_up_only_if_it_differs_soon_after_each_heal(steps_between, is_given_up):
    run, step = Compared(), 100
    for _ in range(3):
        run.compare(step := step + steps_between, 5, 5, 5)
        run.compare(step := step + 1, 5, 5, 6)
        run.heal(2, step=step)
    assert bool(run.state.groups[2].abandoned) == bool(run.of(ev.ModelFailed)) == is_given_up
    assert [each.cause for each in run.of(ev.AttemptStopping)] == ["diverged"] * is_given_up
    assert not run.state.ending


def test_a_group_that_differs_does_not_outlive_those_that_are_right():
    run = Compared()
    run.compare(150, 5, 6, 5)
    run.crash(0)
    assert not run.of(ev.AttemptStopping, group=1)
    assert "rollback_started" in kinds(run.crash(2)) and run.of(ev.AttemptStopping, group=1)


def test_a_final_state_that_the_wrong_group_saved_fails_the_verdict():
    run = Compared()
    run.tell(ev.StateSaved(**run.attempt(1), step=105, size_bytes=1, stall_secs=0, secs=0))
    run.compare(105, 5, 6, 5, is_final=True)
    for group in range(3):
        run.tell(*run.exits(group, completed=True))
    assert "final state was saved by group 1" in run.state.verification.failure.message


@pytest.mark.parametrize(
    ("before", "fields", "words"),
    [
        (1, {}, "they were equal before"),
        (2, {"is_isolated": True}, "each trains a model of its own"),
        (2, {"optimizer_digest": 9}, "the same first weights"),
        (2, {}, None),
    ],
)
def test_the_ranks_of_a_group_must_agree_unless_they_may_hold_shards(before, fields, words):
    run = Driver(groups=1).train()
    comparer = Comparer()
    for step, second, more in ((1, 1 * before, {}), (2, 2 * before, {}), (3, 9, fields)):
        for rank, weight in enumerate((step, second)):
            whose = {**run.attempt(0), "step": step, "rank": rank, "ranks": 2, "members": 1}
            trained = pack({"w": entry(weight)})
            own = Fingerprint(**whose, trained=trained, weights_digest=weight, **more)
            run.journal.record_all(comparer.add(run.state, own))
    assert words in run.state.ending.message if words else not run.state.ending


def test_an_entry_that_is_not_trained_is_recorded_when_it_first_differs():
    run = Compared()
    for step in (101, 102):
        for group in range(3):
            untrained = pack({"position": group, "average": 7})
            run.send(step, group, 5, untrained=untrained, changed=pack(["position", "average"]))
    first, second = run.of(ev.StateCompared)[-2:]
    assert (list(first.diverged), first.shared, second.diverged) == (["position"], 1, {})
