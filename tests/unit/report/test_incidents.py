from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ftjobs.model import events as ev
from ftjobs.report.build import build_report
from ftjobs.report.text import render_text
from tests.unit.report.histories import History, eventful, steady


def only_incident(history):
    (incident,) = history.report().incidents
    return incident


def phases(incident):
    return tuple(secs for _, secs in incident.phases)


def injected_kill():
    history = steady().inject("sigkill", 1, 0.5).crash(1, 0.25, detect=0.25, teardown=1)
    return history.restart(1, schedule=2, start=3, join=4, heal=5)


def natural_crash():
    return steady().crash(1, 0.5, detect=0.25).restart(1)


def hang():
    history = steady().attempt(ev.HangDetected, 1, 30, cause="hung", detail="")
    return history.stop(1, "hung").restart(1)


def lost_node_while_the_others_train():
    history = steady()
    history.members = {0}
    history.train(8).launch(ev.AgentLost, 1, 0.5, node=0, cause="node-lost")
    history.launch(ev.LaunchRetired, 1, cause="node-lost").stop(1, "node-lost")
    return history.request(1).restart(1, schedule=7)


def hang_after_falling_behind_once():
    history = steady(3)
    history.members = {0, 2}
    history.train(3).rejoin(1).train(3).members = {0, 2}
    history.train(2).members = {0}
    return history.train(2).stop(1, "hung", 1).restart(1)


def second_failure_while_starting():
    history = steady().inject("sigkill", 1).crash(1, 1, teardown=1).start(1, 1)
    history.inject("segfault", 1, 2).crash(1, 0.5, teardown=1)
    return history.restart(1, schedule=4, start=3)


def queued_job_cancelled():
    history = steady().launch(ev.LaunchRetired, 1, cause="preempted").stop(1, "preempted")
    history.request(1).add(ev.FaultInjected, 5, fault=1, kind="cancel", group=1)
    history.launch(ev.LaunchRetired, 1, 2, cause="cancelled")
    return history.request(1).restart(1, schedule=3)


def bad_node_given_up():
    history = steady().crash(1).launch(ev.LaunchRetired, 1, 1, cause="bad-node")
    return history.request(1).restart(1, schedule=3)


def stopped_for_the_rollback():
    history = steady(1).crash(0).start(0).stop(0, "rollback", 2, teardown=1)
    return history.roll_back(10).restart(0, start=2)


def lighthouse():
    history = steady().inject("lighthouse", -1, 0.5).stop(-1, "crashed", 1).start(-1, 2)
    return history.attempt(ev.ServiceReady, -1, 3, address="a:2").train(2, 0.5)


def runner():
    history = steady().inject("runner", None, delivered=False).train(7)
    return history.add(ev.RunnerStarted, generation=1)


def survived():
    return steady().inject("pause", 1).train(1, 6).answer(ev.FaultSurvived)


def slow_then_killed():
    return steady().inject("slow", 1).train(2, 2).inject("sigkill", 1).crash(1, 1).restart(1)


def missed_fault_is_not_blamed():
    history = steady().inject("oom", 1, delivered=False).crash(1, 2)
    return history.answer(ev.FaultMissed, reason="no worker").restart(1)


def unconfirmed_kill():
    return steady().inject("kill-node", 1, delivered=False).stop(1, "agent-died", 2).restart(1)


def jitter():
    history = steady().crash(1, detect=-0.002, teardown=1)
    return history.restart(1, schedule=-0.003, start=1.003, join=-0.001, heal=1.001)


def crash_at_first_start():
    return History(1).request(0).start(0).crash(0, 3).restart(0, start=2)


def time_limit():
    return steady().stop(1, "time-limit", teardown=2).restart(1)


CASES = [
    (injected_kill, "crashed", "sigkill", (0.5, 1, 2, 3, 4, 5), []),
    (natural_crash, "crashed", None, (0.25, 0, 0, 0, 0, 1), []),
    (hang, "hung", None, (30, 0, 0, 0, 0, 1), []),
    (lost_node_while_the_others_train, "node-lost", None, (8.5, 0, 7, 0, 0, 1), []),
    (hang_after_falling_behind_once, "hung", None, (5, 0, 0, 0, 0, 1), []),
    (second_failure_while_starting, "crashed", "sigkill", (1.5, 2, 5, 5, 0, 1), ["segfault"]),
    (queued_job_cancelled, "preempted", None, (2, 0, 8, 0, 0, 1), ["cancel"]),
    (bad_node_given_up, "crashed", None, (0, 0, 4, 0, 0, 1), []),
    (stopped_for_the_rollback, "crashed", None, (0, 1, 0, 4, 0, 1), []),
    (lighthouse, "crashed", "lighthouse", (1, 0, 2, 3, 0.5, 0), []),
    (runner, "fault", "runner", (0, 0, 0, 7, 0, 0), []),
    (survived, "fault", "pause", (0, 0, 0, 0, 0, 6), []),
    (slow_then_killed, "crashed", "sigkill", (1, 0, 0, 0, 0, 1), ["slow"]),
    (missed_fault_is_not_blamed, "crashed", None, (0, 0, 0, 0, 0, 1), []),
    (unconfirmed_kill, "agent-died", "kill-node", (2, 0, 0, 0, 0, 1), []),
    (jitter, "crashed", None, (0, 1, 0, 1, 0, 1), []),
    (crash_at_first_start, "crashed", None, (0, 0, 0, 2, 0, 1), []),
    (time_limit, "time-limit", None, (0, 2, 0, 0, 0, 1), []),
]


@pytest.mark.parametrize(("make", "cause", "fault", "secs", "setbacks"), CASES)
def test_recoveries(make, cause, fault, secs, setbacks):
    incident = only_incident(make().end())
    assert (incident.cause, incident.fault, phases(incident)) == (cause, fault, secs)
    assert (incident.recovered, incident.unfinished) == (True, False)
    assert incident.total_secs == sum(secs)
    assert incident.planned == (make is time_limit)
    assert [setback.fault for setback in incident.setbacks] == setbacks


@pytest.mark.parametrize(
    ("make", "stall"),
    [(injected_kill, 15), (survived, 5), (runner, 0), (slow_then_killed, 3), (lighthouse, 6)],
)
def test_stalls(make, stall):
    assert only_incident(make().train(1, 9)).stall_secs == stall


@pytest.mark.parametrize(
    "history",
    [
        steady().stop(0, "completed").end(),
        steady().add(ev.Scaled, replica_count=3).request(2).restart(2, schedule=9),
        steady().add(ev.Scaled, replica_count=1).stop(1, "scaled-down"),
        steady().request(2).start(2).stop(2, "rollback").restart(2),
        steady().request(2).launch(ev.LaunchRetired, 2, cause="run-ended"),
        steady().add(ev.RunEnding, outcome="succeeded", message="").crash(1, 1),
        steady().add(ev.RunnerStarted, generation=1),
    ],
)
def test_routine_starts_and_stops_are_no_incidents(history):
    assert history.report().incidents == []


@pytest.mark.parametrize(
    ("finish", "unfinished"),
    [
        (lambda h: h, True),
        (lambda h: h.end("succeeded"), True),
        (lambda h: h.end("stopped"), True),
        (lambda h: h.stop(1, "scaled-down").end("failed"), True),
        (lambda h: h.end("failed"), False),
        (lambda h: h.add(ev.GroupAbandoned, group=1, reason="").stop(1, "abandoned"), False),
    ],
)
def test_a_recovery_that_never_finished_has_no_figures(finish, unfinished):
    history = steady().inject("sigkill", 1).crash(1, 1, teardown=2).start(1, 3).train(4)
    incident = only_incident(finish(history))
    assert (incident.recovered, incident.unfinished) == (False, unfinished)
    assert phases(incident) == (1, 2, 3, None, None, None)
    assert (incident.total_secs, incident.stall_secs) == (None, None)


def test_the_stall_for_an_abandoned_group_is_known_once_the_others_go_on():
    history = steady().crash(1).add(ev.GroupAbandoned, 1, group=1, reason="").train(2, 2)
    assert only_incident(history).stall_secs == 2


def test_a_later_scale_up_does_not_finish_an_old_recovery():
    history = steady().crash(1).add(ev.Scaled, replica_count=1).train(9)
    history.add(ev.Scaled, replica_count=2).request(1).restart(1)
    assert only_incident(history).unfinished


def test_a_fault_that_has_had_no_effect_yet_is_unfinished():
    incident = only_incident(steady().inject("deadlock", 1))
    assert (incident.cause, incident.fault, incident.unfinished) == ("fault", "deadlock", True)


def test_a_lighthouse_that_fails_again_before_a_commit_is_one_incident():
    history = steady().stop(-1, "crashed").start(-1).attempt(ev.ServiceReady, -1, 1, address="")
    history.stop(-1, "crashed", 1).start(-1).attempt(ev.ServiceReady, -1, 1, address="").train(1)
    assert phases(only_incident(history)) == (0, 0, 0, 2, 2, 0)


@pytest.mark.parametrize(
    ("seen", "told", "cause", "detail"),
    [
        ("terminated", "preempted", "preempted", "theirs"),
        ("agent-died", "out-of-memory", "out-of-memory", "theirs"),
        ("node-lost", "node-lost", "node-lost", "ours"),
        ("terminated", "completed", "terminated", "ours"),
        ("crashed", "job-failed", "crashed", "ours"),
    ],
)
def test_the_scheduler_explains_a_failure_later(seen, told, cause, detail):
    history = steady().launch(ev.LaunchRetired, 1, cause=seen).stop(1, seen, detail="ours")
    history.request(1).restart(1).train(60)
    history.add(ev.JobEnded, group=1, launch=0, cause=told, detail="theirs")
    incident = only_incident(history)
    assert (incident.cause, incident.detail, incident.total_secs) == (cause, detail, 1)


def test_log_lines_come_from_the_failure_or_else_from_the_exit():
    failed = steady().attempt(ev.WorkerFailed, 1, node=0, detail="", log_tail="boom\n")
    assert only_incident(failed.stop(1, "crashed", log="bye")).log_tail == "boom"
    flood = "".join(f"{number}\n" for number in range(10_000))
    lines = only_incident(steady().stop(1, "hung", log=flood)).log_tail.split("\n")
    assert (len(lines), lines[-1]) == (60, "9999")


def test_undelivered_faults_are_no_incidents():
    history = steady().inject("oom", 0, delivered=False).answer(ev.FaultMissed, reason="gone")
    report = history.inject("pause", 1, delivered=False).train(3).end().report()
    assert report.incidents == []
    assert [(f.fault, f.group, f.reason) for f in report.undelivered_faults] == [
        ("oom", 0, "gone"),
        ("pause", 1, "its delivery was not confirmed"),
    ]


HISTORIES = [eventful(), *(make().end("failed") for make, *_ in CASES)]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(range(len(HISTORIES))), st.integers(0, 120), st.integers(), st.booleans())
def test_any_prefix_reports_and_adds_up(index, cut, seed, lossy):
    random = Random(seed)
    history = HISTORIES[index]
    events = [
        event.model_copy(update={"at": event.at + random.uniform(-0.005, 0.005)})
        for event in history.events[: max(0, len(history.events) - cut)]
        if not (lossy and random.random() > 0.9)
    ]
    report = build_report(history.header, events)

    assert report.verdict.reason in render_text(report)
    for incident in report.incidents:
        secs = phases(incident)
        assert all(phase is None or phase >= 0 for phase in secs)
        if incident.recovered:
            assert sum(secs) == pytest.approx(incident.total_secs, abs=1e-9)
        else:
            assert incident.total_secs is None
            assert None in secs
    answered = sum(figures.delivered for figures in report.faults.values())
    injected = sum(event.type == "fault_injected" for event in events)
    assert answered + len(report.undelivered_faults) == injected


def test_every_prefix_of_a_sound_run_keeps_its_finished_incidents_and_never_fails():
    history = eventful()
    totals = [incident.total_secs for incident in history.report().incidents]
    finished = set()
    for length in range(len(history.events)):
        report = build_report(history.header, history.events[:length])
        assert report.verdict.result != "fail"
        now = {(i.number, i.total_secs) for i in report.incidents if i.recovered}
        assert finished <= now <= set(enumerate(totals, 1))
        finished = now
    assert len(finished) == 6
