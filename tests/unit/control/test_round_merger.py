"""From every group's reports to one record a round."""

from ftjobs.agent.outbox import MAX_BUFFERED_ROUNDS, Outbox
from ftjobs.control.round_merger import RoundMerger
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Fingerprint, Round, to_ranges
from tests.unit.control.driver import Driver


def round_of(group, step, quorum_id=1, members=((0, 49),), committed=True):
    return Round(
        group=group,
        attempt=0,
        step=step,
        committed=committed,
        quorum_id=quorum_id,
        contributors=50,
        members=members,
    )


def merge(run, merger, *reports):
    seen = len(run.history)
    for report in reports:
        for event in merger.merge(run.state, report):
            run.journal.record(event)
    return run.history[seen:]


def test_a_history_grows_with_steps_and_not_with_groups():
    run, merger = Driver(groups=50).start(), RoundMerger()
    merge(run, merger, *(round_of(group, 1) for group in range(50)))
    assert len(run.state.holders()) == 50
    steady = merge(run, merger, *(round_of(g, step) for step in range(2, 12) for g in range(50)))
    assert [(event.step, event.members) for event in steady] == [(s, None) for s in range(2, 12)]
    lost = merge(run, merger, *(round_of(group, 12, committed=False) for group in range(50)))
    assert [type(event) for event in lost] == [ev.StepFailed]


def test_a_step_with_two_quorums_is_kept_as_evidence_but_a_backlog_is_not():
    run, merger = Driver().start(), RoundMerger()
    merge(run, merger, round_of(0, 1, 2, [(0, 0)]), round_of(0, 2, 2, [(0, 0)]))
    (fork,) = merge(run, merger, round_of(1, 1, 1, [(1, 1)]))
    assert (fork.step, fork.quorum_id, run.state.step) == (1, 1, 2)
    assert merge(run, RoundMerger(), round_of(0, 1, 2), round_of(0, 2, 2)) == []


def test_an_agents_buffer_is_bounded_and_steps_cannot_push_out_a_failure():
    outbox = Outbox()
    failure = ev.WorkerFailed(group=0, attempt=0, node=0, detail="boom")
    outbox.add(failure)
    for step in range(MAX_BUFFERED_ROUNDS + 500):
        outbox.add(round_of(0, step))
    waiting = [report for _, report in outbox.after(0)]
    assert len(waiting) == MAX_BUFFERED_ROUNDS + 1
    assert (waiting[0], waiting[1].step) == (failure, 500)
    outbox.acknowledge(outbox.last_number - 1)
    assert len(outbox) == 1


def test_groups_become_ranges():
    assert to_ranges([5, 0, 2, 1, 7, 8, 8]) == [(0, 2), (5, 5), (7, 8)]


def test_large_fingerprints_do_not_outgrow_one_message():
    whose = {"group": 0, "attempt": 0, "rank": 0}
    outbox = Outbox()
    for step in range(30):
        outbox.add(Fingerprint(**whose, step=step, members=2, trained="x" * 10**6))
    assert [report.step for _, report in outbox.after(0)] == list(range(22, 30))
