"""The lighthouse grants a quorum to whoever it hears, so two groups can each get one of their own.

The checkers would see both commit the same step.
"""

import pytest

from ftjobs.model import events as ev
from tests.simulation.world import LOGIN


def host(world, group):
    return world.team(group).hosts[0]


@pytest.fixture
def apart(start):
    """Group 0 has begun a long step alone, and has then lost the lighthouse. Group 1 comes back."""
    world, faults = start(groups=2, step_secs=60)
    lighthouse, step = host(world, ev.LIGHTHOUSE), world.checkers.step
    world.wait_until(lambda: world.checkers.step > step, "the start of a step")
    world.wait(50)
    faults.cut(lighthouse, host(world, 1), 25)
    world.wait(20)
    assert [world.team(group).waiting for group in (0, 1)] == [False, True]
    faults.cut(lighthouse, host(world, 0), 100)
    return world, faults


def test_two_groups_lose_the_lighthouse_in_turn(apart):
    world, _ = apart
    world.wait_training()
    assert not world.recorded(ev.AttemptStopping)


def test_a_new_lighthouse_does_not_know_of_the_quorum_that_the_old_one_granted(apart):
    world, faults = apart
    faults.cut(LOGIN, host(world, 0), 100)
    faults.crash(world.team(ev.LIGHTHOUSE))
    world.wait_training()
    assert [event.group for event in world.recorded(ev.AttemptStopping)] == [ev.LIGHTHOUSE]


def test_a_new_attempt_loads_a_checkpoint_of_the_step_that_the_other_group_trains_on(apart):
    world, faults = apart
    world.training.checkpoint = world.team(0).step
    faults.crash(world.team(1))
    world.wait_training()
    assert not world.recorded(ev.RollbackStarted)


def test_a_group_waits_for_one_that_may_be_ahead_only_until_that_is_dead(apart):
    world, faults = apart
    survivor, step = world.team(1), world.checkers.step
    faults.upset_scheduler("drained", 1000)
    faults.power_off(host(world, 0), 1000)
    world.wait_until(lambda: survivor.step > step, "the survivor's next step", secs=100)


@pytest.fixture
def healing(start):
    """With no runner, group 0 has gone ahead, and group 1 has begun to heal from it."""
    world, faults = start(groups=2, step_secs=10, node_timeout_secs=300)
    ahead, behind = world.team(0), world.team(1)
    faults.freeze(LOGIN, 200)
    faults.cut(host(world, ev.LIGHTHOUSE), host(world, 1), 25)
    world.wait_until(lambda: behind.round.sources == [ahead], "the heal to begin")
    assert ahead.step > behind.step
    return world, faults


def test_a_group_whose_heal_fails_does_not_train_on_from_its_old_step(healing):
    world, faults = healing
    faults.pull_cable(host(world, 0), 100)
    world.wait(100)
    world.wait_training()
    assert not world.recorded(ev.AttemptStopping)


def test_it_waits_only_until_the_group_that_was_ahead_is_dead(healing):
    world, faults = healing
    survivor, step = world.team(1), world.team(1).step
    faults.upset_scheduler("drained", 1000)
    faults.power_off(host(world, 0), 1000)
    world.wait_until(lambda: survivor.step > step, "the survivor's next step", secs=400)


def test_a_rollback_stops_a_hung_group_that_has_a_later_step(start):
    world, faults = start(groups=2, step_secs=1)
    world.wait_until(lambda: world.checkers.step % 10 == 1, "a step beyond a checkpoint")
    sleeper = world.team(0)
    faults.hang(sleeper)
    world.wait_until(lambda: world.checkers.step > sleeper.step + 1, "steps without it")
    faults.crash(world.team(1))
    world.wait_until(lambda: world.recorded(ev.RollbackEnded), "the rollback")
    assert world.recorded(ev.RollbackEnded)[0].step < sleeper.step
    assert world.recorded(ev.AttemptStopping, group=0, cause="rollback")
    world.wait_training()


@pytest.mark.parametrize("lost", ["heal", "attempt"])
def test_nobody_trains_from_a_checkpoint_while_a_holder_that_the_history_lost_is_unheard(
    start, lost
):
    world, faults = start(groups=2, step_secs=1)
    faults.crash(world.team(0))
    if lost == "attempt":  # after a second failure, the restart waits
        world.wait(0.5)
        faults.crash(world.team(0))
    world.wait(0.5)
    assert len(world.recorded(ev.AttemptStarted, group=0)) == 2
    faults.fill_disk(100)
    world.wait_training()
    holder = world.team(0)
    faults.kill_runner()
    faults.crash(world.team(1))
    world.wait(world.disk.full_until - world.loop.now - 5)
    faults.freeze(holder.hosts[0], 50)
    world.wait(50)
    world.wait_training()
    (given_up,) = world.recorded(ev.AgentLost, group=0)
    assert world.recorded(ev.AttemptStarted, group=1, attempt=1)[0].at >= given_up.at
