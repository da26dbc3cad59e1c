"""Says whom a run waits for, when it commits no step."""

from collections.abc import Sequence

from ftjobs.control.state import RunState, Sighting
from ftjobs.model.lifecycle import Phase

_MIN_OVERDUE_SECS = 5
_USUAL_GAP_FACTOR = 3
_MAX_NAMED = 3


def is_overdue(state: RunState, seen: Sequence[Sighting], now: float) -> bool:
    """LocalSGD and DiLoCo commit rarely, but their inner steps show that they are working."""
    allowed = max(_MIN_OVERDUE_SECS, _USUAL_GAP_FACTOR * state.longest_recent_gap.secs)
    members = _of_members(seen)
    all_work = all(v.state == "running" and v.idle_secs < allowed for _, v in members)
    return now - state.step_at > allowed and not (members and all_work)


def whom_for(state: RunState, seen: Sequence[Sighting]) -> str:
    address, members = state.lighthouse()[0], _of_members(seen)
    if address is None:
        return "the lighthouse, which is down"
    if state.is_paused:
        return "the state to be saved"
    if (ceiling := state.plan.recovery.pause_at_step) and state.step >= ceiling:
        return "recovery.pause_at_step to be raised"
    if state.rolling_back:
        return "a group that can offer a checkpoint"
    attempts = state.running_attempts()
    if (missing := state.plan.min_replicas - sum(a.has_asked for a in attempts.values())) > 0:
        return f"{missing} more group(s), since min_replicas is {state.plan.min_replicas}"
    if state.failed_rounds.errors:
        return "a round that does not fail"
    if silent := [(attempt, each) for attempt, each in members if each.state == "silent"]:
        return _name(silent, "has been silent")
    if healing := [f"group {a.group}" for a in attempts.values() if a.phase is Phase.HEALING]:
        return f"the heal of {', '.join(healing[:_MAX_NAMED])}"
    busy = [(attempt, each) for attempt, each in members if each.state == "running"]
    if busy and len(busy) == len(members) and not any(each.waiting for _, each in members):
        return "the script, which is busy or stuck outside torchft in every group"
    if busy:
        return _name(busy, "has been busy or stuck in the script")
    if not members or not state.hears_every_attempt():
        return "groups that the runner cannot hear"
    if all(each.state == "queueing" for _, each in members):
        return f"a quorum from the lighthouse at {address}"
    return "an allreduce that does not finish"


def _of_members(seen: Sequence[Sighting]) -> list[Sighting]:
    return [(a, vitals) for a, vitals in seen if a.has_asked and a.phase is not Phase.BEHIND]


def _name(culprits: list[Sighting], what: str) -> str:
    return "; ".join(
        f"group {attempt.group}, whose rank {each.rank} on {attempt.launch.host_of(each.rank)} "
        f"{what} for {each.idle_secs:.0f} s"
        for attempt, each in sorted(culprits, key=lambda each: -each[1].idle_secs)[:_MAX_NAMED]
    )
