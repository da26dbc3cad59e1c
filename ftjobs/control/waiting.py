"""Says whom a run waits for, when it commits no step."""

from collections.abc import Sequence

from ftjobs.control.state import RunState
from ftjobs.model.agent_messages import Vitals
from ftjobs.model.lifecycle import Phase

_MIN_OVERDUE_SECS = 5
_USUAL_GAP_FACTOR = 3
_MAX_NAMED = 3


def is_overdue(state: RunState, vitals: Sequence[tuple[int, Vitals]], now: float) -> bool:
    """LocalSGD and DiLoCo commit rarely, but their inner steps show that they are working."""
    allowed = max(_MIN_OVERDUE_SECS, _USUAL_GAP_FACTOR * state.longest_recent_gap.secs)
    members = _of_members(state, vitals)
    all_work = all(v.state == "running" and v.idle_secs < allowed for _, v in members)
    return now - state.step_at > allowed and not (members and all_work)


def whom_for(state: RunState, vitals: Sequence[tuple[int, Vitals]]) -> str:
    address, members = state.lighthouse()[0], _of_members(state, vitals)
    if address is None:
        return "the lighthouse, which is down"
    if state.rolling_back:
        return "a group that can offer a checkpoint"
    attempts = state.running_attempts()
    if (missing := state.plan.min_replicas - sum(a.has_asked for a in attempts.values())) > 0:
        return f"{missing} more group(s), since min_replicas is {state.plan.min_replicas}"
    if state.failed_rounds.errors:
        return "a round that does not fail"
    if silent := [(group, each) for group, each in members if each.state == "silent"]:
        return _name(state, silent, "has been silent")
    if healing := [
        f"group {group}" for group, attempt in attempts.items() if attempt.phase is Phase.HEALING
    ]:
        return f"the heal of {', '.join(healing[:_MAX_NAMED])}"
    busy = [(group, each) for group, each in members if each.state == "running"]
    if busy and len(busy) == len(members) and not any(each.waiting for _, each in members):
        return "the script, which is busy or stuck outside torchft in every group"
    if busy:
        return _name(state, busy, "has been busy or stuck in the script")
    if not members or not state.hears_every_attempt():
        return "groups that the runner cannot hear"
    if all(each.state == "queueing" for _, each in members):
        return f"a quorum from the lighthouse at {address}"
    return "an allreduce that does not finish"


def _of_members(state: RunState, vitals: Sequence[tuple[int, Vitals]]) -> list[tuple[int, Vitals]]:
    return [
        (group, each)
        for group, each in vitals
        if (attempt := state.groups[group].attempt) and attempt.number == each.attempt
        if attempt.has_asked and attempt.phase is not Phase.BEHIND
    ]


def _name(state: RunState, culprits: list[tuple[int, Vitals]], what: str) -> str:
    named = []
    for group, each in sorted(culprits, key=lambda culprit: -culprit[1].idle_secs)[:_MAX_NAMED]:
        attempt = state.groups[group].attempt
        host = attempt and attempt.launch.host_of(each.rank)
        named.append(
            f"group {group}, whose rank {each.rank} on {host} {what} for {each.idle_secs:.0f} s"
        )
    return "; ".join(named)
