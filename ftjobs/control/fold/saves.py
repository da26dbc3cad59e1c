"""Applies the events that say what is saved, and which saves lead nowhere."""

from ftjobs.control.attempts import Attempt
from ftjobs.control.state import RunState
from ftjobs.model import events as ev
from ftjobs.model.dead_ends import DeadEnd

_MAX_DEAD_ENDS = 5000

SaveEvent = ev.SaveFound | ev.SaveBegan | ev.StateSaved | ev.SaveFailed | ev.SaveSettled


def apply_to_saves(state: RunState, attempt: Attempt, event: SaveEvent) -> bool:
    saves = state.saves
    match event:
        case ev.SaveFound():
            if event.step == saves.step or not state.chooses_a_step:
                return False  # every group finds the same, and a late one's may be outdated
            saves.step = event.step
        case ev.SaveBegan():
            attempt.is_saving = True
        case ev.StateSaved():
            _note_whole(state, event.step)
            saves.writer = attempt
        case ev.SaveFailed():
            if saves.failure and saves.failure.step == event.step:
                return False  # each rank would say so
            saves.failure = event
        case ev.SaveSettled():
            was_saving, attempt.is_saving = attempt.is_saving, False
            if not (state.stopping and state.stopping.number == event.number):
                return was_saving
            state.stopping.answers[event.group] = event
            if event.step and not event.error:  # its writer may be stopped before it can tell
                _note_whole(state, event.step)
    return True


def _note_whole(state: RunState, step: int) -> None:
    saves = state.saves
    saves.step, saves.has_own, saves.failure = max(saves.step, step), True, None


def note_stop(state: RunState, attempt: Attempt, event: ev.AttemptStopping) -> None:
    if event.cause != "completed":
        state.saves.strays[event.group] = attempt.number, event.cause == "node-lost"


def note_new_quorum(state: RunState, step: int, members: set[int]) -> None:
    """Reports can come late, so a quorum that has a stray's group may be one that it was in."""
    saves = state.saves
    lost_the_lighthouse = saves.strays.pop(ev.LIGHTHOUSE, (0, False))[1]
    for group, (number, fell_silent) in list(saves.strays.items()):
        latest = state.groups[group].attempt
        if group not in members or (latest and latest.number > number and latest.has_joined):
            del saves.strays[group]
            saves.dead_ends = [*saves.dead_ends[1 - _MAX_DEAD_ENDS :], DeadEnd(group, number, step)]
            saves.doubts_checkpoints |= fell_silent and lost_the_lighthouse


def note_difference(state: RunState, attempt: Attempt) -> None:
    """What it saved while its state differed is another model."""
    if found := attempt.difference:
        saves, first = state.saves, (attempt.group, attempt.number, found.since + 1)
        known = next((each for each in saves.dead_ends if each[:3] == first), None)
        if known is None or known.until is None:
            others = [each for each in saves.dead_ends if each is not known]
            end = DeadEnd(*first, until=None if attempt.differs else attempt.heals.step)
            saves.dead_ends = [*others[1 - _MAX_DEAD_ENDS :], end]


def note_comparison(state: RunState, event: ev.StateCompared) -> None:
    """An entry that is not trained, and differs before the first failure, is local by design."""
    saves = state.saves
    is_held_to_it = state.plan.verify is True or not event.trained
    saves.in_doubt |= bool(event.diverged and state.dead and is_held_to_it)
    if not saves.in_doubt:
        saves.verified_step = event.step
