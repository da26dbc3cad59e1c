import pytest

from ftjobs.control import laggards
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Pace, Vitals
from tests.unit.control.driver import Driver

LONG_SECS = 500


def first_left(run, busy, silent=False, pause_secs=0.0, positions=None):
    """`busy` has each group's ranks that do not wait in torchft. Returns who goes, and when."""
    for secs in range(LONG_SECS):
        vitals = []
        for group in range(run.state.replica_count):
            ranks = busy.get(group, [])
            pace = Pace(
                lags=dict.fromkeys(ranks, secs), silent=ranks * silent, pause_secs=pause_secs
            )
            pace.positions = {0: positions[group]} if positions else {}
            attempt = run.attempt(group)["attempt"]
            each = Vitals(attempt=attempt, rank=0, idle_secs=0, state="running", waiting=False)
            vitals.append((run.state.groups[group].attempt, each.model_copy(update={"pace": pace})))
        if found := laggards.find(run.state, vitals):
            run.tell(*found)
            return [left.group for left in found], secs
    return None


@pytest.mark.parametrize(
    ("recovery", "options", "secs"),
    [
        ({}, {}, 6),
        ({}, {"silent": True}, 3),
        ({}, {"pause_secs": 10}, 41),
        ({"leave_behind_secs": 100}, {}, 101),
    ],
)
def test_how_long_the_others_wait(recovery, options, secs):
    assert first_left(Driver(groups=3, **recovery).train(), {1: [0]}, **options) == ([1], secs)


@pytest.mark.parametrize(
    ("settings", "busy"),
    [
        ({}, {0: [0], 1: [0], 2: [0]}),  # a pause that all take together
        ({}, {0: [0], 1: [0]}),  # one that is merely ahead
        ({"min_replicas": 3}, {1: [0]}),
        ({"assist": False}, {1: [0]}),
    ],
)
def test_nobody_is_left_behind(settings, busy):
    assert first_left(Driver(groups=3, **settings).train(), busy) is None


@pytest.mark.parametrize(
    ("positions", "left"),
    [
        ([(10, 4), (10, 0), (10, 4)], ([1], 6)),
        ([(11, 1), (10, 4), (11, 1)], ([1], 6)),  # they reduce their loss after the commit
        ([(10, 4), (10, 4), (10, 4)], None),
        ([(11, 0), (10, 4), (11, 0)], None),
    ],
)
def test_ranks_that_the_gpu_blocks_outside_torchft_count_as_waiting(positions, left):
    all_look_busy = {0: [0], 1: [0], 2: [0]}
    assert first_left(Driver(groups=3).train(), all_look_busy, positions=positions) == left


def test_the_scripts_own_minimum_holds():
    run = Driver(groups=3).train()
    run.tell(ev.HooksInstalled(**run.attempt(0), hooks=[], versions={}, min_replica_size=3))
    assert first_left(run, {1: [0]}) is None


def test_a_slow_first_step_is_waited_for():
    run = Driver(groups=3).start()
    for group in range(3):
        run.offer(group)
        run.tell(ev.QuorumJoined(**run.attempt(group)))
    assert first_left(run, {1: [0]}) is None


def test_the_last_holder_is_waited_for():
    run = Driver().train()
    run.tell(ev.HealStarted(**run.attempt(1), step=10, source=0))
    assert first_left(run, {0: [0]}) is None


def test_ranks_that_wait_inside_their_own_group_do_not_hide_the_laggard():
    assert first_left(Driver(groups=3).train(), {0: [0], 1: [0, 1], 2: [0]}) == ([1], 6)


def test_the_wait_is_as_long_as_a_heal_takes():
    run = Driver(groups=3).train()
    run.tell(ev.HealStarted(**run.attempt(2), step=10, source=0))
    run.after(40)
    run.tell(ev.StateFetched(**run.attempt(2), rank=0, step=10, quorum_id=1, size_bytes=1, secs=40))
    run.commit(0, 1, 2)
    assert first_left(run, {1: [0]}) == ([1], 41)


def test_a_group_that_lags_again_and_again_gets_twice_as_long_each_time():
    run, waits = Driver(groups=3).train(), []
    for steps_kept_up in (1, 1, 1, 30, 1):
        waits.append(first_left(run, {1: [0]})[1])
        for _ in range(steps_kept_up):
            run.commit(0, 1, 2)
    assert waits == [6, 11, 21, 41, 6]


def test_a_laggard_ends_what_it_is_doing_when_the_others_finish():
    run = Driver(groups=3).train()
    first_left(run, {2: [0]})
    run.commit(0, 1)
    run.tell(*run.exits(0, completed=True), *run.exits(1, completed=True))
    assert not run.of(ev.LaunchRetired, group=2)
    run.offer(2, step=10)
    assert "group 2 was left behind" in run.state.ending.message
    assert run.of(ev.LaunchRetired, group=2)
