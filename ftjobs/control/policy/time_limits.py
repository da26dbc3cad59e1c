"""A job's successor goes through the queue before the job's time is up, and then takes over."""

import math
from collections.abc import Iterator

from ftjobs.control.launches import Launch, Role
from ftjobs.control.policy.budget import may_restart
from ftjobs.control.policy.failures import retire
from ftjobs.control.policy.launching import request
from ftjobs.control.state import RunState
from ftjobs.model import events as ev

_DETAIL = "its time limit is near"
_MAX_SPACING_SECS = 900


def hand_over(state: RunState, now: float) -> Iterator[ev.Event]:
    """Moves one group at a time to a successor that runs."""
    for group in state.groups.values():
        current, successor = group.launch, group.successor
        if not (current and successor and successor.is_ready):
            continue
        if current.first_to_expire.expires_at is None:
            yield retire(current, "requeued", "a later launch has taken its place")
            return
        at_stake = group.holds_state and group.has_attempt_in(current)
        if not at_stake or (state.can_spare(group) and not _one_is_moving(state)):
            yield retire(current, "time-limit", _DETAIL)
            return


def replace_jobs(state: RunState, now: float) -> Iterator[ev.Event]:
    """Queues successors. A group whose successor is still waiting when its turn comes gives up
    its job, because the site's limits may not let both run."""
    for launch, turn_at in _turns(state):
        group = state.groups[launch.group]
        must_go = now >= deadline(state, launch) or (now >= turn_at and state.can_spare(group))
        if must_go and group.role is not Role.LIGHTHOUSE:
            yield retire(launch, "time-limit", _DETAIL)
            return
        lead_secs = _limit_secs(launch) / 4
        if group.role is not Role.LIGHTHOUSE and state.replica_count == 1:
            # It cannot hand over before its deadline, so an early successor would stand idle.
            lead_secs = min(lead_secs, state.plan.recovery.warning_secs)
        is_due = now >= turn_at - lead_secs and not group.successor
        if is_due and may_restart(state, group, now) and not one_has_no_job(state):
            yield request(state, group, now)


def _turns(state: RunState) -> list[tuple[Launch, float]]:
    """When each job must go, the earliest first.

    Groups that would expire together take turns, so that each has time to come back and heal.
    """
    wanted = [group.launch for group in state.groups.values() if state.is_wanted(group)]
    limited = [launch for launch in wanted if launch and launch.first_to_expire.expires_at]
    turns, turn_at = [], math.inf
    for launch in sorted(limited, key=lambda launch: deadline(state, launch), reverse=True):
        if launch.role is Role.LIGHTHOUSE:
            turns.append((launch, deadline(state, launch)))
            continue
        spacing = min(_limit_secs(launch) / (4 * state.replica_count), _MAX_SPACING_SECS)
        turn_at = min(deadline(state, launch), turn_at - spacing)
        turns.append((launch, turn_at))
    return turns[::-1]


def one_has_no_job(state: RunState) -> bool:
    """Then a successor or a spare could take the last job that the site's limit allows."""
    return any(not (group.launch and group.launch.jobs[0].id) for group in state.trainers())


def _one_is_moving(state: RunState) -> bool:
    return any(
        group.launch and group.launch.is_ready and not (group.holds_state or group.setbacks)
        for group in state.trainers()
    )


def deadline(state: RunState, launch: Launch) -> float:
    """A launch that spans jobs moves as a whole, when the first of them must end."""
    expires_at = launch.first_to_expire.expires_at
    assert expires_at is not None
    return expires_at - min(state.plan.recovery.warning_secs, _limit_secs(launch) / 4)


def _limit_secs(launch: Launch) -> float:
    return launch.first_to_expire.time_limit_secs or 0
