"""Rolling restarts: one group at a time, and each trains again before the next goes."""

from collections.abc import Iterator

from ftjobs.control.attempts import Attempt
from ftjobs.control.state import Group, RunState
from ftjobs.model import events as ev
from ftjobs.model.causes import CAUSES
from ftjobs.model.noise import explained

# A healing group's first commit uses little of its own code, so it proves nothing.
_PROVING_STEPS = 2


def take_turns(state: RunState, now: float) -> Iterator[ev.Event]:
    restart = state.restart
    if restart is None or restart.is_over:
        return
    group = state.groups[restart.groups_left[0]]
    attempt, patience = group.attempt, state.plan.recovery.startup_timeout_secs
    is_overdue = now - restart.since > patience
    if group.number >= state.replica_count:
        yield ev.TurnEnded(group=group.number)
    elif restart.first_attempt is None:
        if not is_at_stake(state, group) or state.can_spare(group):
            yield ev.TurnBegan(group=group.number)
        elif is_overdue:
            why_not = f"too few other groups held the state for {patience:g} s"
            yield ev.TurnEnded(group=group.number, error=why_not)
    elif attempt and attempt.number < restart.first_attempt and attempt.running:
        yield attempt.stopping("restarted")
    elif attempt and attempt.number >= restart.first_attempt and _has_proved_itself(state, attempt):
        yield ev.TurnEnded(group=group.number)
    elif why := _why_it_failed(group, restart.first_attempt):
        yield ev.TurnEnded(group=group.number, error=why)
    elif is_overdue and not (group.launch and group.launch.is_ready):
        yield ev.TurnEnded(group=group.number, error=f"it got no job within {patience:g} s")


def spread_the_new_count(state: RunState, now: float) -> Iterator[ev.Event]:
    """After `ftjobs scale`, groups that know different counts would share their data badly."""
    if not (state.has_new_count and state.uses_group_count):
        return
    is_busy = state.restart and not state.restart.is_over
    is_shrinking = any(not state.is_wanted(group) for group in state.holders())
    if is_busy or is_shrinking or not (stale := with_an_old_count(state)):
        return
    if len(state.trainers()) > 1:
        yield ev.RestartRequested(groups=[attempt.group for attempt in stale], for_count=True)
    elif stale[0].can_save and not state.saves.failure:
        yield stale[0].stopping("rescaled")


def with_an_old_count(state: RunState) -> list[Attempt]:
    attempts = (group.attempt for group in state.trainers() if state.uses_group_count)
    return [a for a in attempts if a and a.running and a.replica_count != state.replica_count]


def is_at_stake(state: RunState, group: Group) -> bool:
    """Whether stopping it could lose steps. With no holder, any group may have the best offer."""
    is_running = group.attempt is not None and group.attempt.running
    return is_running and state.step > 0 and (group.holds_state or not state.holders())


def _has_proved_itself(state: RunState, attempt: Attempt) -> bool:
    trains = attempt.running and attempt.has_committed and attempt.holds
    return trains and state.step >= attempt.first_step + _PROVING_STEPS


def _why_it_failed(group: Group, first_attempt: int) -> str | None:
    """Trouble of the cluster's own making only delays the turn."""
    attempt = group.attempt
    stop = attempt.stop if attempt and attempt.number >= first_attempt else None
    if stop and CAUSES[stop.cause].blame == "script":
        return explained(stop.detail, group.log_tail if stop.cause == "crashed" else "")
    return group.abandoned
