"""Applies the events that say whether the groups are one model."""

from ftjobs.control.fold import saves
from ftjobs.control.state import RunState
from ftjobs.model import events as ev

# A group that has agreed with the others for this long starts with a clean record.
_STEPS_TO_FORGET = 100

VerificationEvent = ev.StateCompared | ev.StateDiffered | ev.ModelFailed


def apply_to_verification(state: RunState, event: VerificationEvent) -> None:
    verification = state.verification
    match event:
        case ev.StateCompared():
            verification.untrained_differences.update((event.rank, e) for e in event.diverged)
            verification.note_agreement(event.step, bool(event.last_bits))
            saves.note_comparison(state, event)
        case ev.StateDiffered():
            for number in event.suspects:
                _note_suspect(state, number, event)
        case ev.ModelFailed():
            verification.failure, state.saves.in_doubt = verification.failure or event, True


def _note_suspect(state: RunState, number: int, event: ev.StateDiffered) -> None:
    group = state.groups[number]
    if group.differences and event.since - group.differences[-1].step >= _STEPS_TO_FORGET:
        group.differences = []
    group.differences = [*group.differences, event]
    if attempt := group.attempt:
        attempt.difference = event
        saves.note_difference(state, attempt)
        if attempt.saves_the_model and attempt.differs:
            state.end_run_at = None
