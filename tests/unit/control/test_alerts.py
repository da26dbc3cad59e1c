from ftjobs.control.alerts import Alerts
from ftjobs.control.status import describe
from ftjobs.model import events as ev
from tests.unit.control.driver import Driver


def watched(**options):
    run = Driver(**options).train()
    alerts = Alerts(run.state)
    run.journal.listeners.append(alerts.note)
    return run, alerts


def test_a_storm_is_summed_up_and_holds_back_no_other_kind():
    run, alerts = watched(groups=50, max_restarts=0)
    sent = []
    for group in range(49):
        run.crash(group)
        run.now += 1
        sent += alerts.take_due(run.now)
    (first,) = sent
    assert (first.event, first.count, first.error) == ("given-up", 1, "trace")
    assert "group 0 was given up: boom" in first.message
    alerts.note_end(ev.RunEnding(outcome="stopped", message="by request"))
    assert [each.event for each in alerts.take_due(run.now)] == ["ended"]
    (summary,) = alerts.take_due(run.now + 600)
    assert summary.count == 48 and "(the latest of 48)" in summary.body
    assert alerts.take_due(run.now + 10_000, everything=True) == []


def test_a_stall_is_told_once_until_a_step_is_committed():
    run, alerts = watched(min_replicas=2)
    for _ in range(2):
        run.crash(1)
        assert not alerts.may_be_stalled(run.now + 599) and alerts.may_be_stalled(run.now + 601)
        run.after(601)
        alerts.note_status(describe(run.state, True, run.now))
        assert not alerts.may_be_stalled(run.now + 10_000)
        assert "no step for 601 s; it waits for 1 more" in alerts.take_due(run.now)[0].message
        run.commit(0, 1)
