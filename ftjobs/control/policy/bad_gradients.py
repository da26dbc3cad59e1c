"""Gradients that are not finite. No step with them is committed, so this only finds the cause.

A group is at fault if it gives them again and again while another does not. Its restarts then lead
it off its node. If every group gives them, the model is at fault.
"""

import math
from collections.abc import Iterator

from ftjobs.control.attempts import Attempt
from ftjobs.control.state import RunState
from ftjobs.model import events as ev
from ftjobs.model.causes import CAUSES
from ftjobs.model.lifecycle import Phase

_REPEATS = 3
_RECENT_STEPS = CAUSES["bad-gradients"].progress_steps
# By then the other groups have said whether they gave some in the same round.
_SETTLE_SECS = 1
# A GradScaler halves its scale at each overflow. No difference between batches is this large.
_FALL_OF_THE_SCALE = 256
# By default, it doubles the scale after this many steps without one.
_GROWTH_STEPS = 2000
_HOPELESS_SCALE = 2**-16


def find_the_cause(state: RunState, now: float) -> Iterator[ev.Event]:
    if not any(attempt.poisonings for attempt in state.running_attempts().values()):
        return
    members = _comparable(state)
    stuck = [a for a in members if _in_a_row(state, a.poisonings) >= _REPEATS]
    if stuck and len(stuck) == len(members):
        yield from _blame_the_model(state, stuck, now)
        return
    one_is_clean = any(not _recent(state, attempt) for attempt in members)
    for attempt in members:
        settled = _recent(state, attempt)
        if settled and now - settled[-1].at < _SETTLE_SECS:
            settled.pop()
        repeats = len(settled) >= _REPEATS or any(each.lasting for each in settled)
        if (repeats and one_is_clean) or _in_a_row(state, settled) >= _REPEATS:
            last = settled[-1]
            why = "into its own weights too" if last.lasting else "not for the first time"
            yield attempt.stopping("bad-gradients", f"{last.detail}, {why}", last.rank)
            return


def judge_overflows(state: RunState, now: float) -> Iterator[ev.Event]:
    """Under a GradScaler, a group is at fault if it alone drives the scale down and down."""
    if not any(attempt.overflows for attempt in state.running_attempts().values()):
        return
    members = _comparable(state)
    lowest = [min(_scales(state, each.overflows), default=math.inf) for each in members]
    if members and max(lowest) < _HOPELESS_SCALE:
        message = (
            "every group's gradients are not finite, however far the GradScaler lowers its scale, "
            f"at step {state.step + 1}, so the model or its data is at fault"
        )
        yield ev.RunEnding(outcome="failed", message=message)
    elif members:
        floor, witness = max(zip(lowest, members, strict=True), key=lambda pair: pair[0])
        since = witness.reached.get(Phase.JOINED, now)
        for attempt in members:
            seen = [each for each in attempt.overflows if since < each.at < now - _SETTLE_SECS]
            alone = [scale for scale in _scales(state, seen) if scale < floor]
            if alone and min(alone) * _FALL_OF_THE_SCALE <= max(alone):
                why = f"alone, while the GradScaler's scale fell to {min(alone):g}"
                yield attempt.stopping("bad-gradients", f"{seen[-1].detail}, {why}", seen[-1].rank)
                return


def _scales(state: RunState, overflows: list[ev.BadGradients]) -> list[float]:
    return [each.scale or 0 for each in overflows if each.step > state.step - _GROWTH_STEPS]


def _comparable(state: RunState) -> list[Attempt]:
    """These have the state, so their gradients can be compared."""
    return [
        each
        for each in state.running_attempts().values()
        if each.is_member
        if each.holds or (each.phase is Phase.HEALING and each.heals.fetched) or state.step == 0
    ]


def _blame_the_model(state: RunState, stuck: list[Attempt], now: float) -> Iterator[ev.Event]:
    """One group alone may just have a bad GPU, so the others get time to heal and show that."""
    overdue = now - (state.step_at or stuck[0].started_at) > state.plan.recovery.hang_timeout_secs
    if len(stuck) > 1 or len(state.trainers()) == 1 or overdue:
        message = (
            f"every group that has the state gave gradients that are not finite, {_REPEATS} times "
            f"in a row at step {state.step + 1}, so the model or its data is at fault"
        )
        yield ev.RunEnding(outcome="failed", message=message)


def _recent(state: RunState, attempt: Attempt) -> list[ev.BadGradients]:
    return [each for each in attempt.poisonings if each.step > state.step - _RECENT_STEPS]


def _in_a_row(state: RunState, poisonings: list[ev.BadGradients]) -> int:
    return sum(each.step > state.step for each in poisonings)
