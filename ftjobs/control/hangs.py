"""Tells a rank that hangs from those that only wait for it."""

from collections.abc import Iterable
from dataclasses import dataclass

from ftjobs.control.attempts import Attempt
from ftjobs.control.state import RunState
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Vitals
from ftjobs.model.lifecycle import Phase

_HEALTHY_GAP_FACTOR = 3


@dataclass(frozen=True)
class Hang:
    event: ev.HangDetected
    # The last holder of the state is reported, and never killed.
    spared: bool


class HangWatchdog:
    """Finds the rank that holds the others up. Heartbeats cannot: blocked groups send them too.

    Idle time counts against a rank only while it is silent, or left behind, or someone with the
    state waits. So a long checkpoint or evaluation that all groups take together is no hang.
    """

    def __init__(self) -> None:
        self._blamed_secs: dict[tuple[int, int, int], float] = {}
        self._checked_at: float | None = None

    def check(
        self, state: RunState, vitals: Iterable[tuple[int, Vitals]], now: float
    ) -> Hang | None:
        """Returns at most one hang, so that the next call sees what was done about it."""
        elapsed, self._checked_at = now - (self._checked_at or now), now
        current = [
            (group, attempt, each)
            for group, each in vitals
            if (attempt := state.groups[group].attempt)
            and attempt.number == each.attempt
            and attempt.running
        ]
        someone_waits = any(
            each.waiting and (attempt.holds or (state.step == 0 and attempt.has_joined))
            for _, attempt, each in current
        )
        blamed = {}
        hangs = []
        for group, attempt, each in current:
            key = (group, attempt.number, each.rank)
            secs = self._blamed_secs.get(key, 0) + elapsed * _is_to_blame(
                attempt, each, someone_waits
            )
            blamed[key] = min(secs, each.idle_secs)
            if event := _verdict(state, group, attempt, each, blamed[key]):
                hangs.append(Hang(event, [g.number for g in state.holders()] == [group]))
        self._blamed_secs = blamed
        return min(hangs, key=lambda hang: hang.spared, default=None)


def _is_to_blame(attempt: Attempt, vitals: Vitals, someone_waits: bool) -> bool:
    left_behind = attempt.phase is Phase.BEHIND or (attempt.has_committed and not attempt.holds)
    if vitals.state == "running":
        return someone_waits or left_behind
    return vitals.state == "silent" or (vitals.state == "blocked" and left_behind)


def _verdict(
    state: RunState, group: int, attempt: Attempt, vitals: Vitals, blamed_secs: float
) -> ev.HangDetected | None:
    recovery = state.plan.recovery
    if not attempt.has_asked:
        if vitals.state == "queueing" or vitals.idle_secs <= recovery.startup_timeout_secs:
            return None
        detail = f"rank {vitals.rank} did not start within {recovery.startup_timeout_secs:g} s"
        return ev.HangDetected(
            group=group,
            attempt=attempt.number,
            cause="startup-timeout",
            detail=detail,
            rank=vitals.rank,
        )
    allowed = max(recovery.hang_timeout_secs, _HEALTHY_GAP_FACTOR * state.longest_recent_gap.secs)
    if blamed_secs <= allowed:
        return None
    how = "was silent" if vitals.state == "silent" else "made no progress"
    detail = f"rank {vitals.rank} {how} for {allowed:.3g} s"
    return ev.HangDetected(
        group=group, attempt=attempt.number, cause="hung", detail=detail, rank=vitals.rank
    )
