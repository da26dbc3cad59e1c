import pytest

from ftjobs.control import assignments
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import HOLD
from tests.unit.control.driver import Driver, kinds

RESTART = ["attempt_stopping", "attempt_ended", "attempt_started"]


def test_a_crash_restarts_that_group_in_place_at_once():
    run = Driver().train()
    decisions = run.crash(1)
    assert kinds(decisions) == RESTART
    assert {decision.group for decision in decisions} == {1} and decisions[-1].launch == 0


def test_a_group_restarts_only_when_all_its_nodes_are_clear():
    run = Driver(nodes=2).train()
    first, second = run.exits(0)
    assert (
        kinds(run.tell(ev.WorkerFailed(**run.attempt(0), node=0, detail=""), first)) == RESTART[:1]
    )
    assert assignments.assignment_for(run.state, 0, 0, 0).stop.failed
    assert kinds(run.tell(second)) == RESTART[1:]


def test_repeats_back_off_move_away_and_are_given_up():
    run = Driver().train()
    run.crash(1)
    assert "attempt_started" not in kinds(run.crash(1) + run.after(0.9))
    assert kinds(run.after(0.1)) == ["attempt_started"]
    assert run.crash(1)[-1].cause == "bad-node"
    assert run.after(2)[0].exclude == ["host1.0"]
    run.connect(1)
    assert "group_abandoned" in kinds(run.crash(1))
    assert run.state.ending is None and run.after(1000) == []


def test_progress_restores_the_budget():
    run = Driver(max_restarts_without_progress=1).train()
    for _ in range(5):
        assert kinds(run.crash(1)) == RESTART
        run.commit(0, 1)


def test_redoing_steps_after_a_rollback_is_no_progress():
    run = Driver(groups=1, max_restarts_without_progress=2).train(step=10)
    for _ in range(2):
        run.crash(0)
        run.after(60)
        run.offer(0, step=5)
        run.commit(0, step=10)
    run.crash(0)
    assert (run.state.ending.outcome, run.state.ending.log_tail) == ("failed", "trace")


@pytest.mark.parametrize(
    ("cause", "spends_max_restarts", "spends_progress_budget"),
    [
        ("job-failed", True, True),
        ("out-of-memory", True, True),
        ("false-start", True, False),
        ("node-lost", True, False),
        ("cancelled", True, False),
        ("preempted", False, False),
        ("time-limit", False, False),
        ("not-submitted", False, False),
    ],
)
def test_which_budget_the_end_of_a_job_spends(cause, spends_max_restarts, spends_progress_budget):
    budgets = {
        "max_restarts": spends_max_restarts,
        "max_restarts_without_progress": spends_progress_budget,
    }
    for budget, spends in budgets.items():
        run = Driver(**{budget: 0}).train()
        outcome = kinds(run.tell(ev.JobEnded(**run.launch(1), cause=cause)))[-1]
        assert outcome == ("group_abandoned" if spends else "launch_requested"), budget


def test_one_restart_left_goes_to_one_of_two_groups_that_fail_together():
    run = Driver(groups=3, max_restarts=1).train()
    failures = [ev.WorkerFailed(**run.attempt(g), node=0, detail="") for g in (1, 2)]
    decisions = kinds(run.tell(*failures, *run.exits(1), *run.exits(2)))
    assert decisions.count("attempt_started") == decisions.count("group_abandoned") == 1


def test_a_queued_job_is_alive_for_as_long_as_it_waits():
    run = Driver()
    run.tell(ev.LaunchSubmitted(**run.launch(0), job_id="1"))
    run.tell(ev.JobSeen(**run.launch(0), running=False, reason="Priority"))
    assert run.after(10**6) == []


def test_a_running_job_whose_agent_never_calls_is_replaced():
    run = Driver(startup_timeout_secs=100)
    run.tell(ev.JobSeen(**run.launch(0), running=True))
    assert kinds(run.after(101)) == ["launch_retired", "launch_requested"]


def test_a_job_with_some_nodes_still_queued_is_not_timed():
    run = Driver(nodes=2, startup_timeout_secs=100)
    run.tell(ev.AgentConnected(**run.launch(0), node=0, host="first"))
    run.tell(ev.JobSeen(**run.launch(0), running=True, reason="Unschedulable"))
    assert run.after(1000) == run.tell(ev.JobSeen(**run.launch(0), running=True)) == []


def test_a_lost_node_is_avoided_for_a_while_and_its_launch_is_fenced_off():
    run = Driver().train()
    assert run.tell(ev.AgentLost(**run.launch(1), node=0, cause="node-lost"))[-1].exclude == [
        "host1.0"
    ]
    fenced = assignments.assignment_for(run.state, 1, 0, 0)
    assert fenced.leave and fenced.attempt is None
    assert assignments.current_facts(run.state).dead == {1: 0}
    assert run.after(601)[-1].exclude == []


def test_the_first_quorum_waits_for_running_groups_but_not_for_ever():
    run = Driver(groups=3).start()
    assert run.offer(0) == run.offer(1) == [] and assignments.current_facts(run.state).floor == HOLD
    assert (
        kinds(run.after(61)) == ["groups_gathered"]
        and assignments.current_facts(run.state).floor == 0
    )


def test_losing_every_group_takes_the_best_checkpoint_offered():
    run = Driver().train(step=100)
    run.crash(0)
    run.offer(0, step=40)
    run.crash(1)
    assert assignments.current_facts(run.state).floor == HOLD
    # Group 0 read its checkpoint before group 1 wrote a later one.
    assert run.of(ev.AttemptStopping, group=0)[-1].cause == "rollback"
    run.tell(*run.exits(0))
    assert run.offer(1, step=80) == []
    assert run.offer(0, step=90)[0].step == 90 == assignments.current_facts(run.state).floor


def test_a_group_that_fell_behind_beats_an_older_checkpoint():
    run = Driver().train(step=100)
    run.commit(0)
    run.offer(1, step=100)
    run.crash(0)
    assert run.offer(0, step=50)[0].step == 100
    assert not run.of(ev.AttemptStopping, group=1)


@pytest.mark.parametrize(("allowed", "decision"), [(False, "run_ending"), (True, "rollback_ended")])
def test_going_back_to_step_0_needs_permission(allowed, decision):
    run = Driver(groups=1, allow_restart_from_zero=allowed).train()
    run.crash(0)
    assert kinds(run.offer(0, step=0))[0] == decision


def test_a_resumed_runner_hears_every_agent_before_it_declares_the_state_lost():
    run = Driver().train()
    run.crash(1)
    run.tell(ev.RunnerStarted(generation=2))
    run.connect(ev.LIGHTHOUSE)
    run.connect(0)
    run.crash(0)
    run.commit(1)
    run.connect(1)
    assert not run.of(ev.RollbackStarted)


def limit_jobs(run, *groups):
    limit = {"running": True, "expires_at": run.now + 6000, "time_limit_secs": 6000}
    run.tell(*(ev.JobSeen(**run.launch(group), **limit) for group in groups))


def test_groups_whose_successors_all_run_move_one_at_a_time():
    run = Driver(groups=3, warning_secs=100).train()
    limit_jobs(run, 0, 1, 2)
    assert kinds(run.after(4500)) == ["launch_requested"] * 3
    for group in range(3):
        run.connect(group)
    for count in (1, 2, 3):
        retired = run.of(ev.LaunchRetired)
        assert len(retired) == count
        assert run.tell(*run.exits(retired[-1].group))[-1].launch == 1
        run.commit(0, 1, 2)
    assert run.state.failures == 0


def test_groups_whose_successors_cannot_start_give_up_their_jobs_in_turn():
    run = Driver(groups=3, warning_secs=100).train()
    limit_jobs(run, 0, 1, 2)
    started, replaced_at = run.now, []
    while len(replaced_at) < 3:
        for retired in (each for each in run.after(100) if isinstance(each, ev.LaunchRetired)):
            replaced_at.append(run.now - started)
            run.tell(*run.exits(retired.group))
            run.connect(retired.group)
            run.commit(0, 1, 2)
    assert replaced_at == [4900, 5400, 5900]


def test_the_last_holder_keeps_its_job_until_the_warning_is_due():
    run = Driver(warning_secs=100).train()
    limit_jobs(run, 0, 1)
    run.tell(*run.exits(run.after(5150)[0].group))
    run.after(749)
    assert len(run.of(ev.LaunchRetired)) == 1
    assert run.after(1)[0].cause == "time-limit"


def test_the_lighthouse_is_replaced_only_once_its_successor_runs():
    run = Driver().train()
    run.tell(
        ev.JobSeen(**run.launch(-1), running=True, expires_at=run.now + 4000, time_limit_secs=4000)
    )
    assert kinds(run.after(2900) + run.after(1000)) == ["launch_requested"]
    run.connect(ev.LIGHTHOUSE)
    # The old one is gone before the new one starts.
    assert (
        assignments.current_facts(run.state).lighthouse is None
        and len(run.of(ev.AttemptStarted, group=-1)) == 1
    )
    assert run.tell(*run.exits(ev.LIGHTHOUSE))[-1].launch == 1


def test_scaling_down_waits_until_a_remaining_group_holds_the_state():
    run = Driver().train()
    run.crash(0)
    assert run.tell(ev.Scaled(replica_count=1)) == []
    assert run.commit(0, 1)[0].cause == "scaled-down"


def test_notices_go_on_an_hour_after_a_flood_of_them():
    run = Driver()
    run.tell(*(ev.Notice(message=f"flood {number}") for number in range(1000)))
    run.after(3601)
    run.tell(ev.Notice(message="news"), ev.Notice(message="news"))
    assert len(run.of(ev.Notice)) == 201 and run.of(ev.Notice)[-1].message == "news"


def test_a_new_runner_listens_for_an_unrecorded_guest_before_it_starts_another():
    run = Driver()
    run.tell(ev.RunnerStarted(generation=2))
    run.after(20)  # it was cut off
    hello = ev.AgentConnected(**run.launch(0), node=0, host="host", address="host:1")
    assert run.tell(hello) == []
    assert [each.inside for each in run.after(4)] == [(0, 0)]


def test_nothing_is_recorded_after_the_end():
    run = Driver(groups=1)
    run.tell(ev.RunEnding(outcome="stopped", message=""))
    run.tell(*(ev.JobEnded(**run.launch(group), cause="run-ended") for group in (-1, 0)))
    run.tell(ev.Notice(message="the runner has no successor"))
    assert run.history[-1].type == "run_ended"
