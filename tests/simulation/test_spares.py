"""Spare nodes and unfit ones, under the troubles that come between the parts."""

import pytest

from ftjobs.control.state import Launch
from ftjobs.model import events as ev
from tests.simulation.checkers import Violation
from tests.simulation.test_scenarios import restarted, status
from tests.simulation.world import LOGIN


@pytest.fixture
def full(start):
    """Two-node groups and a spare, on a cluster where no other job will start."""

    def full(**site):
        world, faults = start(**{"nodes": 2, "spare_nodes": 1, "hosts": 10, **site})
        world.wait_until(lambda: world.runner.state.ready_spares(), "a spare")
        faults.upset_scheduler("busy", 10**6)
        return world, faults

    return full


def spare_jobs(world):
    return [job for job in world.scheduler.live_jobs() if "-spare-" in job.name]


@pytest.mark.parametrize("node", [0, 1])
def test_a_lost_node_that_returns_finds_its_place_taken(full, node):
    world, faults = full(node_timeout_secs=300)
    old = world.team(1).job.processes[node]
    faults.pull_cable(old.host, 60)
    world.wait(10)
    world.wait_training(secs=20)
    world.wait(70)
    assert not old.alive and world.team(1).attempt == 1 and restarted(world) == [1]
    assert old.host not in world.team(1).hosts
    world.stop()


def test_without_the_fence_the_checker_sees_it_rejoin(full, monkeypatch):
    monkeypatch.setattr(Launch, "expects", lambda *_: True)
    world, faults = full(node_timeout_secs=300)
    faults.pull_cable(world.team(1).job.hosts[1], 60)
    with pytest.raises(Violation, match="a lost node cannot rejoin"):
        world.wait(100)


def test_a_spare_that_dies_as_it_is_taken_is_replaced_in_turn(full):
    world, faults = full(spare_nodes=2)
    first = spare_jobs(world)[0]

    def kill_it(event):
        if isinstance(event, ev.SpareTaken) and event.spare == 0:
            world.loop.later(0, faults.power_off, first.hosts[0], 1000)

    world.runner.journal.listeners.append(kill_it)
    faults.power_off(world.team(1).job.hosts[1], 1000)
    world.wait(5)
    world.wait_training(secs=60)
    assert len(world.recorded(ev.SpareTaken)) == 2


def test_a_new_runner_learns_of_a_swap_that_never_reached_the_disk(start):
    """With the refill it finds one spare too many, and must not cancel the one that trains."""
    world, faults = start(nodes=2, spare_nodes=1, hosts=10)
    faults.fill_disk(100)
    faults.end_job(spare_jobs(world)[0], "preempted")
    world.wait(15)
    faults.kill_agent(world.team(1))
    world.wait(5)
    world.wait_training(secs=30)
    team = world.team(1)
    faults.kill_runner()
    world.wait(150)
    world.wait_training()
    assert world.team(1) is team
    assert [spare.group for spare in status(world).spares if spare.state == "in use"] == [1]
    world.stop()


def test_a_runner_that_is_cut_off_spends_no_spare(full):
    world, faults = full()
    faults.pull_cable(LOGIN, 100)
    world.wait(140)
    assert restarted(world) == [] and len(world.runner.state.ready_spares()) == 1


def test_scaling_down_ends_the_spare_that_the_group_had_and_scaling_up_can_use_the_pool(full):
    world, faults = full(spare_nodes=3)
    faults.kill_agent(world.team(2))
    world.wait(5)
    world.wait_training()
    used = next(job for job in world.team(2).jobs if "-spare-" in job.name)
    faults.scale(2)
    world.wait_until(lambda: used.ended_at, "the spare's job to end", secs=60)
    faults.scale(3)
    world.wait(1)
    world.wait_training(secs=60)
    assert all("-spare-" in job.name for job in world.team(2).jobs)
    world.stop()


def test_a_run_with_spares_outlives_many_time_limits_and_loses_no_step(start):
    world, faults = start(nodes=2, spare_nodes=1, hosts=16, time_limit_secs=600)
    for _ in range(6):
        world.wait(300)
        world.wait_training()
        faults.kill_agent(world.team(1))
        world.wait(5)
    world.wait_training()
    assert len(world.recorded(ev.SpareTaken)) == 6 and not world.recorded(ev.RollbackStarted)
    world.stop()


def test_an_unfit_node_never_trains(start):
    world, faults = start(nodes=2, hosts=10, check_secs=5)
    bad = world.team(1).job.hosts[1]
    faults.make_unfit(bad, 10**6)
    faults.crash(world.team(1))
    world.wait(5)
    world.wait_training()
    assert world.team(1).attempt == 1 and bad not in world.team(1).hosts


def test_a_check_that_breaks_everywhere_does_not_empty_the_cluster(start):
    world, faults = start(spare_nodes=1, check_secs=5)
    world.wait(100)
    for host in world.scheduler.hosts:
        faults.make_unfit(host, 10**6)
    for group in (0, 1, 2, 0):
        faults.crash(world.team(group))
        world.wait(5)
        world.wait_training(secs=120)
    assert len(world.runner.state.bad_hosts) <= 2
    assert any("fails on every node" in warning for warning in status(world).warnings)


@pytest.fixture
def queued(start):
    """Group 1's job and a spare's are queued, and the disk has no room to record their start."""
    world, faults = start(spare_nodes=1, hosts=10)
    faults.upset_scheduler("busy", 15)
    for _ in ("its own job", "the spare that it took"):
        faults.end_job(world.team(1).job, "preempted")
        world.wait(5)
    faults.fill_disk(40)
    return world, faults, world.job_of(1, 1)


def test_a_new_runner_gives_no_spare_to_a_group_that_started_unrecorded(queued):
    world, faults, job = queued
    world.wait(30)
    assert world.team(1).job is job
    faults.kill_runner()
    faults.cut(LOGIN, job.hosts[0], 60)
    faults.upset_scheduler("controller down", 60)
    world.wait(120)
    assert world.team(1).job is job


def test_a_new_runner_gives_a_spare_to_a_group_that_is_still_queued(queued):
    world, faults, job = queued
    job.exclude = world.scheduler.hosts
    faults.kill_runner()
    world.wait_training()
    assert "-spare-" in world.team(1).job.name
