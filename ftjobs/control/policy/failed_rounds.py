"""Heals and rounds that keep failing although no member has died. The cheapest cure comes first.

Nothing is done while an agent cannot be heard, because its node is then the likely cause.
"""

from collections.abc import Iterator

from ftjobs.control.state import RunState
from ftjobs.model import events as ev
from ftjobs.model.causes import Cause
from ftjobs.model.lifecycle import Phase

_CAUSE: Cause = "cannot-commit"
_MAX_HEALS = 3
_MAX_ROUNDS = 5
# Before the first commit there is no state to lose, and the script is the likely cause.
_PATIENCE_BEFORE_TRAINING_SECS = 10


def summary(state: RunState) -> str:
    if not state.failed_rounds.errors:
        return ""
    return f"step {state.step + 1} keeps failing{_errors(state)}"


def stop_groups_that_cannot_join(state: RunState, now: float) -> Iterator[ev.Event]:
    """Restarts a group that heals and never commits. Its restart budget then ends the loop."""
    for attempt in state.running_attempts().values():
        if not (attempt.phase is Phase.HEALING and state.holders()):
            continue
        if attempt.heals.count > _MAX_HEALS and state.hears_every_attempt():
            why = _errors(state) or (attempt.heals.error and f": {attempt.heals.error}")
            yield attempt.stopping(_CAUSE, f"{_MAX_HEALS} heals in a row led to no commit{why}")
        elif state.failed_rounds.rounds >= _MAX_ROUNDS and state.hears_every_attempt():
            yield attempt.stopping(_CAUSE, f"it healed, but {summary(state) or 'no round commits'}")


def break_the_loop(state: RunState, now: float) -> Iterator[ev.Event]:
    """Restarts the suspect, or ends the run. It waits first, because network trouble can pass."""
    failed, patience = state.failed_rounds, state.plan.recovery.hang_timeout_secs
    if state.high_water == 0:
        patience = min(patience, _PATIENCE_BEFORE_TRAINING_SECS)
    if failed.rounds < _MAX_ROUNDS or now - failed.since < patience:
        return
    if not state.hears_every_attempt():
        return
    detail = f"{failed.rounds} rounds in a row failed in {now - failed.since:.0f} s{_errors(state)}"
    suspect = state.groups[next(iter(failed.errors))].attempt if failed.errors else None
    if suspect and suspect.running and suspect.holds and len(state.holders()) > 1:
        yield suspect.stopping(_CAUSE, detail)
    else:
        yield ev.RunEnding(outcome="failed", message=f"no step can be committed: {detail}")


def _errors(state: RunState) -> str:
    first_with = {error: group for group, error in reversed(state.failed_rounds.errors.items())}
    return "".join(f"; group {group}: {error}" for error, group in reversed(first_with.items()))
