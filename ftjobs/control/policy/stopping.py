"""A request to stop pauses the run, and ends it once its last step is on disk."""

from collections.abc import Iterator

from ftjobs.control.attempts import Attempt
from ftjobs.control.saves import Stopping
from ftjobs.control.state import RunState
from ftjobs.model import events as ev

_USUAL_GAP_FACTOR = 3


def savers(state: RunState) -> list[Attempt]:
    """Those whose state exists only in memory. One that has not trained has it from a file."""
    attempts = (group.attempt for group in state.holders())
    return [each for each in attempts if each and each.can_save and each.has_committed]


def end_once_saved(state: RunState, now: float) -> Iterator[ev.Event]:
    if state.ending or not (stopping := state.stopping):
        return
    request, answers = stopping.request, stopping.answers.values()
    outcome: ev.Outcome = "failed" if request.fails else "stopped"
    is_saved = any(each.error is None and each.step >= state.step for each in answers)
    if is_saved or not savers(state) or not all(each.has_state for each in answers):
        yield ev.RunEnding(outcome=outcome, message=request.message)
    elif obstacle := _obstacle(state, stopping, now):
        lost = state.step - state.saves.step
        if lost > 0 and request.may_refuse:
            yield ev.StopRefused(reason=f"stopping would lose {lost} step(s), because {obstacle}")
        else:
            loss = f"; the last {lost} step(s) were not saved, because {obstacle}" * (lost > 0)
            yield ev.RunEnding(outcome=outcome, message=request.message + loss)


def _obstacle(state: RunState, stopping: Stopping, now: float) -> str | None:
    """None while the state may yet be saved."""
    attempts, answers = savers(state), stopping.answers
    if any(each.is_saving for each in attempts):
        return None  # it has a deadline of its own
    errors = [answer.error for answer in answers.values() if answer.error]
    if errors:
        return f"the state cannot be saved: {errors[0]}"
    usual_secs = _USUAL_GAP_FACTOR * state.longest_recent_gap.secs
    patience = max(state.plan.recovery.stop_grace_secs, usual_secs)
    if now - stopping.request.at > patience:
        return f"no group came to the end of its step within {patience:.0f} s"
    return None
