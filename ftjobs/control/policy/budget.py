"""When to stop trying: for one group, and for the run."""

from collections.abc import Iterator

from ftjobs.control.launches import Role
from ftjobs.control.state import Group, RunState
from ftjobs.model import events as ev
from ftjobs.model.config import Recovery

_MAX_BACKOFF_SECS = 60
# The run cannot go on without a lighthouse, so a strict budget for the groups does not bind it.
_MIN_LIGHTHOUSE_RESTARTS = 5


def may_restart(state: RunState, group: Group, now: float) -> bool:
    """The first restart is immediate. Repeats wait 1, 2, 4... seconds."""
    if group.setback is None:
        return True
    # A cancellation spends the budget and a preemption does not. Both begin with the same signal,
    # so wait for the scheduler to say which it was.
    has_budget = state.plan.recovery.max_restarts is not None and group.role is Role.TRAINER
    if has_budget and any(job.was_signalled for job in state.jobs_of(group)):
        return False
    backoff = min(2 ** min(group.setbacks - 2, 10), _MAX_BACKOFF_SECS) if group.setbacks > 1 else 0
    return now >= group.setback.at + backoff


def abandon_spent_groups(state: RunState, now: float) -> Iterator[ev.Event]:
    for group in state.groups.values():
        if group.setback and not group.live_attempt and state.is_wanted(group):
            if group.rejection and state.high_water == 0:
                message = f"the scheduler refused {ev.group_label(group.number)}: {group.rejection}"
                yield ev.RunEnding(outcome="failed", message=message)
                return
            if spent := spent_budget(state.plan.recovery, group):
                last = group.setback.detail or group.setback.cause
                yield ev.GroupAbandoned(group=group.number, reason=f"{last}, and {spent}")


def fail_hopeless_run(state: RunState, now: float) -> Iterator[ev.Event]:
    given_up = [g for g in state.groups.values() if g.abandoned and g.number < state.replica_count]
    if not given_up:
        return
    left = len(state.trainers())
    if given_up[0].role is Role.LIGHTHOUSE:
        culprit, consequence = given_up[0], "no quorum can form"
    elif left < state.plan.min_replicas:
        culprit = given_up[-1]
        consequence = f"{left} group(s) are left and min_replicas is {state.plan.min_replicas}"
    else:
        return
    message = f"{ev.group_label(culprit.number)}: {culprit.abandoned}; {consequence}"
    yield ev.RunEnding(outcome="failed", message=message, log_tail=culprit.log_tail)


def spent_budget(recovery: Recovery, group: Group) -> str | None:
    if recovery.max_restarts is not None and group.failure_number > recovery.max_restarts:
        return f"max_restarts ({recovery.max_restarts}) is used up"
    allowed = recovery.max_restarts_without_progress
    if group.role is Role.LIGHTHOUSE:
        allowed = max(allowed, _MIN_LIGHTHOUSE_RESTARTS)
    if group.strikes > allowed:
        return f"{allowed} restart(s) in a row made no progress"
    return None
