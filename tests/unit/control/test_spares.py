"""Who gets a spare, and when a node or a whole job is given up."""

import pytest

from ftjobs.control import adoption
from ftjobs.control.assignments import assignment_for
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Hello
from ftjobs.report.build import build_report
from ftjobs.report.page import render_page
from ftjobs.report.text import render_text
from tests.unit.control.driver import Driver, kinds


def training(nodes=4, spare_nodes=1, ready=True, **options):
    run = Driver(nodes=nodes, spare_nodes=spare_nodes, **options)
    run.header.at = run.now
    run.train()
    if ready:
        start_spares(run)
    return run


def start_spares(run):
    for spare in [each for each in run.state.idle_spares() if not each.hosts]:
        whose = {"group": ev.SPARES, "launch": spare.number}
        connected = ev.AgentConnected(**whose, node=0, host=f"spare{spare.number}")
        run.tell(ev.LaunchSubmitted(**whose, job_id=f"s{spare.number}"), connected)


def lose(run, group, *nodes):
    losses = [ev.AgentLost(**run.launch(group), node=node, cause="node-lost") for node in nodes]
    decisions = run.tell(*losses)
    run.now += 1
    return decisions + run.tell(*run.exits(group))


def arrive(run):
    taken = run.of(ev.SpareTaken)[-1]
    run.tell(ev.AgentConnected(**taken.model_dump(include={"group", "launch", "node", "host"})))
    run.commit(0, 1)


def report(run):
    return build_report(run.header, run.history)


def test_a_spare_takes_a_lost_nodes_rank_and_the_pool_is_refilled():
    run = training()
    run.after(100)
    assert "launch_retired" not in kinds(lose(run, 1, 2))
    assert assignment_for(run.state, ev.SPARES, 0, 0).become == (1, 0, 2)
    assert [each.exclude for each in run.of(ev.LaunchRequested, group=ev.SPARES)] == [
        [],
        ["host1.2"],
    ]
    arrive(run)
    assert run.state.groups[1].attempt.launch.hosts[2] == "spare0"
    run.after(50)
    start_spares(run)
    found = report(run)
    assert (found.spares.idle_node_secs, found.spares.saved_node_secs) == (101, 4 * 51)
    assert [(each.host, each.recovered) for each in found.incidents] == [("host1.2", True)]
    assert render_text(found).endswith("the agent on host1.2 fell silent")
    assert "spare0 took the place of host1.2" in render_page(found)


def test_with_no_spare_the_group_keeps_its_nodes_for_the_stated_time():
    run = training(ready=False, spare_wait_secs=500)
    lose(run, 1, 2)
    assert len(run.state.idle_spares()) == 2
    assert [assignment_for(run.state, 1, 0, node).leave for node in (1, 2)] == [False, True]
    run.after(498)
    assert not run.of(ev.LaunchRetired, group=1)
    run.after(2)
    assert run.of(ev.LaunchRetired, group=1) and run.of(ev.LaunchRequested, group=1, launch=1)
    assert len(run.state.idle_spares()) == 1 and run.state.failures == 1


def test_a_group_that_loses_most_of_its_nodes_is_queued_whole_and_leaves_the_spare_alone():
    run = training()
    lose(run, 1, 0, 1, 2)
    assert [each.cause for each in run.of(ev.LaunchRetired)] == ["node-lost"]
    assert not run.of(ev.SpareTaken)


def test_a_queued_group_runs_on_spares_alone_and_gives_its_own_job_back():
    run = training(nodes=1, ready=False)
    lose(run, 1, 0)
    run.tell(ev.LaunchSubmitted(**run.launch(1), job_id="queued"))
    start_spares(run)
    arrive(run)
    launch = run.state.groups[1].launch
    assert launch.job.released and [job.id for job in launch.jobs] == ["s0"]
    assert run.tell(ev.JobEnded(**run.launch(1), cause="requeued")) == []
    assert "attempt_stopping" in kinds(run.tell(ev.JobEnded(group=-2, launch=0, cause="preempted")))
    assert [each.cause for each in report(run).incidents] == ["node-lost", "preempted"]


def test_a_spare_that_took_a_queued_groups_node_gives_it_back():
    run = training(ready=False)
    run.tell(ev.JobEnded(**run.launch(1), cause="preempted"))
    run.tell(ev.LaunchSubmitted(**run.launch(1), job_id="queued"))
    start_spares(run)
    run.after(61)
    assert not run.state.idle_spares()
    run.connect(1)
    assert len(run.state.idle_spares()) == 1


def test_a_group_that_spans_jobs_moves_before_the_first_of_them_ends():
    run = training()
    limit = {"running": True, "time_limit_secs": 4000}
    run.tell(ev.JobSeen(group=ev.SPARES, launch=0, expires_at=run.now + 3000, **limit))
    run.tell(ev.JobSeen(**run.launch(1), expires_at=run.now + 4000, **limit))
    lose(run, 1, 2)
    arrive(run)
    run.after(1900)
    assert run.state.groups[1].successor
    run.connect(1)
    assert not run.of(ev.LaunchRetired, group=ev.SPARES, launch=0)  # its workers may yet save
    run.tell(*run.exits(1))
    assert run.of(ev.LaunchRetired, group=ev.SPARES, launch=0, cause="time-limit")


def test_an_idle_spare_is_renewed_before_its_time_limit():
    run = training()
    expiry = {"expires_at": run.now + 3000, "time_limit_secs": 3000}
    run.tell(ev.JobSeen(group=ev.SPARES, launch=0, running=True, **expiry))
    assert kinds(run.after(2001)) == ["launch_requested"]
    start_spares(run)
    assert [spare.number for spare in run.state.ready_spares()] == [1]


def straggle(run):
    run.tell(ev.Straggling(**run.attempt(1), rank=3, slowdown=2, excess_secs=1, since_secs=10))
    return kinds(run.after(45)), kinds(run.after(10))


def test_a_lasting_straggler_is_swapped_once_and_only_for_a_ready_spare():
    run = training(ready=False)
    assert straggle(run) == ([], [])
    start_spares(run)
    run.tell(*run.exits(1))
    arrive(run)
    start_spares(run)
    assert straggle(run) == ([], [])  # so it is the script
    assert [(each.node, each.cause) for each in run.of(ev.NodeDropped)] == [(3, "straggler")]
    assert report(run).incidents[0].planned and run.state.failures == 0


def test_a_spare_on_a_bad_host_is_forgiven_after_ten_minutes():
    run = training()
    run.state.bad_hosts["spare0"] = run.now
    assert straggle(run) == ([], [])
    assert "node_dropped" in kinds(run.after(550))


def test_a_straggler_gets_a_minute_and_is_then_handed_to_the_administrators():
    run = training()
    early, late = straggle(run)
    assert early == [] and late[:2] == ["node_dropped", "attempt_stopping"]
    (suspect,) = report(run).suspect_hosts
    assert suspect.host == "host1.3" and "2.0 times slower" in suspect.evidence[0].detail


def test_the_only_holder_of_the_state_is_not_swapped_for_speed():
    run = training()
    run.crash(0)
    straggle(run)
    assert not run.of(ev.NodeDropped)


@pytest.mark.parametrize("ready", [True, False])
def test_a_node_that_keeps_giving_bad_gradients_is_swapped_if_a_spare_is_ready(ready):
    run = training(ready=ready)
    for _ in range(3):
        step, quorum_id = run.state.step + 1, run.state.quorum_id
        run.tell(ev.BadGradients(**run.attempt(1), step=step, quorum_id=quorum_id, rank=1))
        run.now += 0.1
        run.commit(0, 1)
    run.after(2)
    run.tell(*run.exits(1))
    assert [each.avoid_host for each in run.of(ev.NodeDropped)] == ["host1.1"] * ready
    assert len(run.of(ev.AttemptStarted, group=1)) == 2 - ready
    assert [each.host for each in report(run).suspect_hosts] == ["host1.1"]


@pytest.mark.parametrize(("nodes", "dropped"), [((1, 1, 1), [1]), ((1, 2, 1), [])])
def test_three_crashes_cost_one_node_only_if_they_began_on_the_same(nodes, dropped):
    run = training()
    for node in nodes:
        run.after(10)
        run.tell(ev.WorkerFailed(**run.attempt(1), node=node, detail="boom"), *run.exits(1))
    assert [each.node for each in run.of(ev.NodeDropped)] == dropped
    assert len(run.of(ev.LaunchRetired, cause="bad-node")) == 1 - len(dropped)


def checked(run, group, node, problem=None, check="command"):
    where = {"node": node, "host": f"host{group}.{node}"}
    return ev.NodeChecked(**run.launch(group), **where, check=check, problem=problem)


@pytest.mark.parametrize(("spare_nodes", "kind"), [(0, ev.LaunchRetired), (1, ev.NodeDropped)])
def test_an_unfit_node_goes_after_one_crash_and_the_incident_says_why(spare_nodes, kind):
    run = training(spare_nodes=spare_nodes)
    failure = ev.WorkerFailed(**run.attempt(1), node=0, detail="boom")
    assert kinds(run.tell(failure, checked(run, 1, 3, "<b>too hot"))) == ["attempt_stopping"]
    run.tell(checked(run, 1, 0), *run.exits(1))
    assert [each.avoid_host for each in run.of(kind)] == ["host1.3"]
    assert len(run.of(ev.AttemptStarted, group=1)) == 1
    found = report(run)
    assert [(each.cause, each.host) for each in found.incidents[0].setbacks] == [
        ("unfit", "host1.3")
    ]
    assert "host1.3 is unfit: <b>too hot" in render_text(found) and "<b>too" not in render_page(
        found
    )


def test_a_check_that_breaks_during_the_run_costs_no_node_and_hides_no_bad_gpu():
    run = training()
    run.tell(checked(run, 0, 0), checked(run, 0, 0, check="gpus"))
    run.after(3600)
    failure = ev.WorkerFailed(**run.attempt(1), node=0, detail="boom")
    broken = [checked(run, 1, node, "no licence") for node in range(4)]
    assert kinds(run.tell(failure, *broken, *run.exits(1)))[2:] == [
        "check_overruled",
        "attempt_started",
    ]
    failure = ev.WorkerFailed(**run.attempt(1), node=0, detail="boom")
    gpus = [checked(run, 1, 1, check="gpus"), checked(run, 1, 2, "GPU 0 is lost", "gpus")]
    run.tell(failure, *gpus, *(each.model_copy(update={"at": 0}) for each in broken), *run.exits(1))
    assert [each.node for each in run.of(ev.NodeDropped)] == [2]
    assert [each.host for each in report(run).suspect_hosts] == ["host1.2"]


@pytest.mark.parametrize(("second", "retired"), [(None, [0]), ("not found", [])])
def test_the_first_node_to_fail_waits_for_a_second_opinion(second, retired):
    run = Driver()
    run.tell(checked(run, 0, 0, "not found"))
    assert run.connect(0) == []
    run.tell(checked(run, 1, 0, second))
    run.connect(1)
    assert [each.group for each in run.of(ev.LaunchRetired)] == retired


def test_a_node_stays_out_even_if_the_record_of_its_swap_and_the_spare_are_both_gone():
    run = training()
    run.tell(ev.JobEnded(group=ev.SPARES, launch=0, cause="preempted"))
    hello = Hello(group=1, launch=0, node=0, host="host1.0", attempt=1, stand_ins={2: 0})
    for adopt in (adoption.adopt_spares, adoption.adopt_attempt):
        for event in adopt(run.state, hello):
            run.journal.record(event)
    run.tell()
    order = assignment_for(run.state, 1, 0, 2)
    assert order.leave and order.stop


def spanning_two_jobs(**options):
    run = training(nodes=2, spare_nodes=2, **options)
    lose(run, 1, 1)
    arrive(run)
    start_spares(run)
    assert run.state.failures == 1
    return run


def signal_and_end(run, cause):
    """Returns the number of attempts that began before the scheduler gave the cause."""
    before = len(run.of(ev.AttemptStarted))
    run.tell(*(ev.AgentLeaving(group=1, launch=0, node=node) for node in (0, 1)))
    run.tell(*run.exits(1))
    for taken in run.of(ev.SpareTaken)[1:]:
        run.tell(ev.AgentConnected(**taken.model_dump(include={"group", "launch", "node", "host"})))
    early = len(run.of(ev.AttemptStarted)) - before
    run.tell(*(ev.JobEnded(group=group, launch=0, cause=cause) for group in (1, ev.SPARES)))
    return early


def test_cancelling_a_group_that_spans_jobs_is_one_failure():
    run = spanning_two_jobs(max_restarts=2)
    signal_and_end(run, "cancelled")
    assert run.state.failures == 2 and run.state.groups[1].live_attempt


@pytest.mark.parametrize(("cause", "restarts"), [("cancelled", False), ("preempted", True)])
def test_spares_do_not_start_a_group_that_may_have_spent_max_restarts(cause, restarts):
    run = spanning_two_jobs(max_restarts=1)
    assert signal_and_end(run, cause) == 0
    assert bool(run.state.groups[1].live_attempt) == restarts
    assert bool(run.of(ev.GroupAbandoned)) != restarts
