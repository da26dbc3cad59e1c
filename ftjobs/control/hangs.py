"""Tells a rank that hangs from those that only wait for it."""

from typing import NamedTuple

from ftjobs.control.attempts import Attempt
from ftjobs.control.state import RunState, Sighting
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Vitals
from ftjobs.model.lifecycle import Phase

_HEALTHY_GAP_FACTOR = 3


class Hang(NamedTuple):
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

    def check(self, state: RunState, seen: list[Sighting], now: float) -> Hang | None:
        """Returns at most one hang, so that the next call sees what was done about it."""
        elapsed, self._checked_at = now - (self._checked_at or now), now
        someone_waits = any(
            vitals.waiting and (attempt.holds or (state.step == 0 and attempt.has_joined))
            for attempt, vitals in seen
        )
        before, self._blamed_secs, hangs = self._blamed_secs, {}, []
        for attempt, vitals in seen:
            key = (attempt.group, attempt.number, vitals.rank)
            secs = before.get(key, 0) + elapsed * _is_to_blame(attempt, vitals, someone_waits)
            secs = self._blamed_secs[key] = min(secs, vitals.idle_secs)
            if event := _verdict(state, attempt, vitals, secs):
                hangs.append(Hang(event, [g.number for g in state.holders()] == [attempt.group]))
        return min(hangs, key=lambda hang: hang.spared, default=None)


def _is_to_blame(attempt: Attempt, vitals: Vitals, someone_waits: bool) -> bool:
    left_behind = attempt.phase is Phase.BEHIND or (attempt.has_committed and not attempt.holds)
    if vitals.state == "running":
        return someone_waits or left_behind
    return vitals.state == "silent" or (vitals.state == "blocked" and left_behind)


def _verdict(
    state: RunState, attempt: Attempt, vitals: Vitals, blamed_secs: float
) -> ev.HangDetected | None:
    recovery, rank = state.plan.recovery, vitals.rank
    if not attempt.has_asked:
        # One group may be a plain torchrun script, which never asks for a quorum.
        may_be_training = state.replica_count == 1 and not state.uses_torchft
        is_early = vitals.idle_secs <= recovery.startup_timeout_secs
        if vitals.state == "queueing" or is_early or may_be_training:
            return None
        detail = f"rank {rank} did not start within {recovery.startup_timeout_secs:g} s"
        if not state.uses_torchft:
            detail += ": it made no torchft Manager, without which a run needs --replica-count 1"
        return ev.HangDetected(**attempt.whose, cause="startup-timeout", detail=detail, rank=rank)
    allowed = max(recovery.hang_timeout_secs, _HEALTHY_GAP_FACTOR * state.longest_recent_gap.secs)
    if blamed_secs <= allowed:
        return None
    how = "was silent" if vitals.state == "silent" else "made no progress"
    detail = f"rank {rank} {how} for {allowed:.3g} s"
    return ev.HangDetected(**attempt.whose, cause="hung", detail=detail, rank=rank)
