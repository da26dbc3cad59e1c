"""A stop waits for the state to be saved, and a run ends only once group 0 has."""

import pytest

from ftjobs.control import assignments
from ftjobs.control.policy import ending
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Vitals
from tests.unit.control.driver import Driver


def saving_run(**options):
    run = Driver(**options).train(step=10)
    for group in range(run.state.replica_count):
        run.tell(ev.HooksInstalled(**run.attempt(group), hooks=["saves"], versions={}))
    run.tell(ev.StateSaved(**run.attempt(0), step=4, size_bytes=1, stall_secs=0, secs=0))
    return run


def answer(run, group=0, **fields):
    run.tell(ev.SaveSettled(**run.attempt(group), **{"number": 1, "step": 10} | fields))


def test_a_stop_holds_the_quorums_until_the_last_step_is_saved():
    run = saving_run()
    run.tell(ev.StopRequested(message="stop", may_refuse=True))
    assert assignments.current_facts(run.state).paused
    answer(run, step=9)
    run.tell(ev.SaveBegan(**run.attempt(1), step=10))
    assert run.after(500) == []
    answer(run, group=1)
    assert (run.state.ending.outcome, run.state.saves.step) == ("stopped", 10)


@pytest.mark.parametrize("error", ["disk full", None])
@pytest.mark.parametrize("may_refuse", [True, False])
def test_a_stop_that_would_lose_steps_is_refused_unless_it_is_forced(may_refuse, error):
    run = saving_run()
    run.tell(ev.StopRequested(message="stop", may_refuse=may_refuse))
    answer(run, error=error) if error else run.after(31)
    words = run.state.stop_refused if may_refuse else run.state.ending.message
    assert "6 step(s)" in words and (error or "the end of its step") in words
    assert bool(run.state.ending) != may_refuse
    assert not (may_refuse and assignments.current_facts(run.state).paused)


def test_a_run_with_no_registered_state_always_stops():
    run = saving_run()
    run.tell(ev.StopRequested(message="stop", may_refuse=True))
    answer(run, error="no state", has_state=False)
    assert run.state.ending.outcome == "stopped"


def test_a_time_limit_has_only_the_last_holder_save():
    run, orders = saving_run(), []
    for group in (0, 1):
        run.tell(run.state.groups[group].attempt.stopping("time-limit"))
        orders.append(assignments.assignment_for(run.state, group, 0, 0).stop.save)
    assert orders == [False, True]


def test_a_group_that_fell_behind_looks_at_the_disk_before_the_run_goes_on_from_it():
    run = saving_run()
    run.commit(1, step=50)
    run.offer(0, step=10)
    run.crash(1)
    run.after(100)
    assert not run.of(ev.RollbackEnded)
    assert run.of(ev.AttemptStopping, group=0)[0].cause == "rollback"


def test_a_group_0_whose_job_is_queued_ends_on_a_finished_groups_nodes():
    run = saving_run()
    run.tell(ev.JobEnded(**run.launch(0), cause="preempted"))
    run.tell(*run.exits(1, completed=True))
    assert [each.group for each in run.of(ev.AttemptStarted, finale=True)] == [1]
    assert not run.state.ending
    run.tell(ev.EndReached(**run.attempt(1), step=10), *run.exits(1, completed=True))
    assert run.state.ending.outcome == "succeeded"


def test_a_finale_takes_no_finished_group_that_lacks_a_node():
    run = saving_run(groups=3, nodes=2, spare_nodes=1)
    run.tell(*run.exits(1, completed=True))
    for group in (0, 1):
        run.tell(ev.AgentLost(**run.launch(group), node=0, cause="node-lost"))
    run.tell(*run.exits(0))
    run.tell(*run.exits(2, completed=True))
    assert [each.group for each in run.of(ev.AttemptStarted, finale=True)] == [2]


def test_a_finales_job_does_not_wait_for_ever_to_avoid_a_node():
    run = saving_run()
    run.tell(*run.exits(1, completed=True))
    for group in (0, 1):
        run.tell(ev.AgentLost(**run.launch(group), node=0, cause="node-lost"))
    run.after(5)
    assert run.of(ev.LaunchRequested, group=0)[-1].exclude
    run.after(61)
    assert not run.of(ev.LaunchRequested, group=0)[-1].exclude


def test_a_finale_that_lacks_the_final_state_is_no_success():
    run = saving_run()
    run.crash(0)
    run.tell(*run.exits(1, completed=True))
    run.tell(*run.exits(0))
    run.offer(0, step=4)
    assert "the script came back at step 4" in run.state.ending.message
    assert run.state.ending.outcome == "failed"


@pytest.mark.parametrize("is_a_new_runner", [False, True])
def test_a_long_save_does_not_fail_the_run_when_its_writer_is_out_of_sight(is_a_new_runner):
    run = Driver(finish_grace_secs=50).train()
    run.tell(*run.exits(1, completed=True))
    grace = ending.Grace(run.now + 60) if is_a_new_runner else ending.Grace()
    if not is_a_new_runner:  # its last sight of that rank, which then exits
        writer = Vitals(
            attempt=0, rank=0, idle_secs=0, state="running", waiting=False, written_secs_ago=0
        )
        assert not list(
            grace.check(run.state, [(run.state.groups[0].attempt, writer)], run.now + 60)
        )
    assert not list(grace.check(run.state, [], run.now + 89))
    (failure,) = grace.check(run.state, [], run.now + 90)
    assert "and wrote nothing" in failure.message


def test_once_group_0_has_finished_the_rest_get_a_grace_period():
    run = Driver(groups=3, finish_grace_secs=50).train()
    run.crash(2)
    run.tell(*run.exits(0, completed=True))
    assert [event.group for event in run.of(ev.LaunchRetired)] == [0]
    assert not list(ending.Grace().check(run.state, [], run.now + 49))
    run.tell(*list(ending.Grace().check(run.state, [], run.now + 50)))
    assert [event.group for event in run.of(ev.LaunchRetired)] == [0, 1, 2]
    assert run.state.ending.outcome == "succeeded"
    run.tell(*run.exits(2))
    assert run.tell(*run.exits(1))[1].group == ev.LIGHTHOUSE
