"""A group whose state differs heals where it stands: the relays see to that. These are the rest."""

from collections.abc import Iterator

from ftjobs.control.state import Group, RunState
from ftjobs.model import events as ev
from ftjobs.model.guides import PORTING

_MAX_REPAIRS = 2
_PATIENCE_STEPS, _PATIENCE_SECS = 20, 10


def stop_what_no_heal_cures(state: RunState, now: float) -> Iterator[ev.Event]:
    for group in state.trainers():
        if not (group.differences and (attempt := group.attempt)):
            continue
        found = group.differences[-1]
        if len(group.differences) > _MAX_REPAIRS:
            yield from _give_up(group, found)
        elif attempt.running and attempt.differs:
            has_source = any(each.attempt and not each.attempt.differs for each in state.holders())
            is_late = state.step > found.step + _PATIENCE_STEPS and now > found.at + _PATIENCE_SECS
            if is_late or not has_source:
                yield attempt.stopping("diverged", found.detail, found.rank)


def doubt_the_last_save(state: RunState) -> Iterator[ev.ModelFailed]:
    """For a run that would otherwise succeed."""
    writer, step = None if state.verification.failure else state.saves.writer, state.saves.step
    if writer and (found := writer.difference) and writer.differs and step > found.since:
        message = f"the final state was saved by group {writer.group}, whose {found.detail}"
        yield ev.ModelFailed(message=message, step=found.step, suspects=[writer.group])


def _give_up(group: Group, found: ev.StateDiffered) -> Iterator[ev.Event]:
    first = group.differences[0]
    reason = f"it differs again after each of {_MAX_REPAIRS} heals, first in {first.entries[0]}"
    advice = (
        "the script must average every gradient, and register and load all that its steps depend "
        f"on, such as the optimizer and the schedule; see {PORTING}"
    )
    yield ev.ModelFailed(
        message=f"group {group.number} was given up, because {reason}; {advice}",
        step=first.step,
        entries=first.entries,
        suspects=first.suspects,
        weights_agree=found.weights_agree,
    )
    if group.attempt and group.attempt.running:
        yield group.attempt.stopping("diverged", found.detail, found.rank)
    yield ev.GroupAbandoned(group=group.number, reason=reason)
