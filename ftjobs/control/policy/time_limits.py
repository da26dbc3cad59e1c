"""Jobs are replaced before their time limit, and never all at once."""

import math
from collections.abc import Iterator

from ftjobs.control.policy.budget import may_restart
from ftjobs.control.policy.failures import retire
from ftjobs.control.policy.launching import request
from ftjobs.control.state import Launch, RunState
from ftjobs.model import events as ev

_DETAIL = "its time limit is near"


def rotate_groups(state: RunState, now: float) -> Iterator[ev.Event]:
    """Groups that would expire together are spread over the second half of their time.

    That leaves each replacement as long as possible to get through the queue and heal.
    """
    trainers = state.trainers()
    limited = [g.launch for g in trainers if g.launch and g.launch.expires_at is not None]
    limited.sort(key=lambda launch: _deadline(state, launch), reverse=True)
    due_at, first_due = math.inf, None
    for launch in limited:
        if now >= _deadline(state, launch):
            yield retire(launch, "time-limit", _DETAIL)
            return
        spacing = (launch.time_limit_secs or 0) / (2 * len(trainers))
        due_at = min(_deadline(state, launch), due_at - spacing)
        first_due = launch
    if first_due and now >= due_at:
        others = [g for g in trainers if g.number != first_due.group]
        holding = sum(group.holds_state for group in others)
        if holding > 0 and holding >= min(state.plan.min_replicas, len(others)):
            yield retire(first_due, "time-limit", _DETAIL)


def replace_lighthouse(state: RunState, now: float) -> Iterator[ev.Event]:
    """Training stops without one, so its successor goes through the queue first."""
    group = state.groups.get(ev.LIGHTHOUSE)
    if group is None or group.launch is None or group.launch.expires_at is None:
        return
    current, *successors = (launch for launch in group.launches if launch.retired is None)
    if successors:
        if state.is_ready(successors[0]):
            yield retire(current, "time-limit", _DETAIL)
        return
    due_at = _deadline(state, current) - (current.time_limit_secs or 0) / 4
    if now >= due_at and may_restart(state, group, now):
        yield request(state, group, now)


def _deadline(state: RunState, launch: Launch) -> float:
    assert launch.expires_at is not None
    warning_secs = state.plan.recovery.warning_secs
    return launch.expires_at - min(warning_secs, (launch.time_limit_secs or 0) / 4)
