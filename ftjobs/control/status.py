"""The state, as `ftjobs status` shows it."""

from collections.abc import Iterator, Sequence
from typing import Any

from ftjobs.control import code_changes, waiting
from ftjobs.control.launches import Launch, Role
from ftjobs.control.policy import failed_rounds, restarts
from ftjobs.control.state import Group, RunState, Sighting
from ftjobs.model.client_messages import (
    GroupStatus,
    IncidentStatus,
    RestartStatus,
    RunStatus,
    SpareStatus,
)
from ftjobs.model.events import LIGHTHOUSE, RunEnding, group_label
from ftjobs.model.lifecycle import Phase
from ftjobs.model.platforms import shares_one_machine


def describe(
    state: RunState, runner_alive: bool, now: float | None = None, seen: Sequence[Sighting] = ()
) -> RunStatus:
    """Without `now`, it is as of the last event."""
    lighthouse = state.groups.get(LIGHTHOUSE)
    groups = [
        _describe_group(state, group)
        for group in state.groups.values()
        if group is not lighthouse and (group.number < state.replica_count or group.launches)
    ]
    name, live = _run_state(state, groups), now is not None and runner_alive
    now = max(now or 0, state.last_event_at)
    if name == "training" and live and waiting.is_overdue(state, seen, now):
        name = "stalled"
    waits = live and name in ("stalled", "recovering")
    awaits_commits, so_far = state.step_at and not state.ended, state.so_far
    return RunStatus(
        run_id=state.plan.run_id,
        name=state.plan.name,
        scheduler=state.plan.scheduler,
        state=name,
        message=_message(state),
        runner_alive=runner_alive,
        created_at=state.plan.at,
        step=state.step,
        replica_count=state.replica_count,
        min_replicas=state.plan.min_replicas,
        nodes=state.plan.nodes,
        groups=groups,
        lighthouse=lighthouse and _describe_group(state, lighthouse),
        lighthouse_address=state.lighthouse()[0],
        release=state.release,
        warnings=[] if state.ending or not runner_alive else list(_warnings(state)),
        secs_since_commit=round(now - state.step_at, 1) if awaits_commits else None,
        waiting_for=waiting.whom_for(state, seen) if waits else "",
        stale_secs=None if runner_alive or state.ended else round(now - state.last_event_at, 1),
        ended_at=state.last_event_at if state.ended else None,
        restart=state.restart and RestartStatus(**vars(state.restart)),
        saved_step=state.saves.step,
        steps_at_risk=max(0, state.step - state.saves.step),
        stop_refused=state.stop_refused,
        curves=so_far.curves,
        losses=so_far.losses,
        step_secs=so_far.step_secs and round(so_far.step_secs, 4),
        goodput=so_far.goodput and round(so_far.goodput, 4),
        incidents=[IncidentStatus(**vars(each)) for each in so_far.troubles],
        spare_nodes=state.plan.spare_nodes,
        spares=[_describe_spare(state, each) for each in state.pool.launches if not each.retired],
    )


def last_words(state: RunState, ending: RunEnding) -> str:
    """How the run ended and, if that leaves the user without a model, how to get one."""
    if ending.outcome != "failed" or not state.saves.step or state.verification.failure:
        return ending.message
    command = f"ftjobs export {state.plan.run_id} --to FILE"
    return f"{ending.message}; `{command}` writes the state of step {state.saves.step}"


def _message(state: RunState) -> str:
    if state.ending:
        return last_words(state, state.ending)
    if state.stopping:
        return "saving the state, before it stops"
    if state.finale:
        return f"running the script's end, which {state.who_saves} had missed, with the final state"
    if state.finished:
        return f"group {min(state.finished)} has finished, and the others get time to"
    if state.restart and not state.restart.is_over and not state.failed_rounds.errors:
        turn, *later = state.restart.groups_left
        return f"restarting group {turn}" + (f", with {len(later)} more to go" if later else "")
    return failed_rounds.summary(state)


def _warnings(state: RunState) -> Iterator[str]:
    hosts = [set(group.launch.hosts.values() if group.launch else ()) for group in state.trainers()]
    shared = len(hosts) > 1 and set.intersection(*hosts)
    if shared and not shares_one_machine(state.plan.scheduler):
        yield f"every group runs on {min(shared)}, so losing that node would lose the state"
    if failure := state.saves.failure:
        yield f"the state cannot be saved: {failure.error}"
    unheard = [
        launch
        for launch in state.launches()
        if not (launch.retired or launch.serves)
        if any(slot.host and not (slot.connected or slot.dropped) for slot in launch.slots)
    ]
    if unheard:
        more = f" and {len(unheard) - 1} more" if unheard[1:] else ""
        yield f"the runner cannot hear {group_label(unheard[0].group)}{more}"
    for group in state.holders():
        if (attempt := group.attempt) and (slow := attempt.straggling):
            host = attempt.launch.host_of(slow.rank)
            yield f"group {group.number} on {host} is a straggler: {slow.detail}"
    yield from (record.overruled for record in state.checks.values() if record.overruled)
    if (setback := state.pool.setback) and state.pool.setbacks > 1 and not state.ready_spares():
        yield f"spares keep failing: {setback.detail or setback.cause}"
    attempts = [group.attempt for group in state.trainers() if group.attempt]
    yield from dict.fromkeys(loss for attempt in attempts for loss in attempt.lost_guarantees)
    yield from code_changes.warnings(state)
    if stale := restarts.with_an_old_count(state):
        yield f"group {stale[0].group} still has {stale[0].replica_count} as the number of groups"
    if wrong := state.verification.failure:
        yield f"the verdict is a fail: {wrong.message}"


def _run_state(state: RunState, groups: list[GroupStatus]) -> Any:
    if state.ending:
        return state.ending.outcome if state.ended else "ending"
    if state.finished or state.stopping:
        return "ending"
    if state.high_water == 0:
        return "starting"
    training = sum(group.state == "training" for group in groups)
    commits = training >= state.plan.min_replicas and not state.failed_rounds.errors
    return "training" if commits and state.lighthouse()[0] else "recovering"


def _describe_group(state: RunState, group: Group) -> GroupStatus:
    launch = group.launch
    name, detail = _group_state(state, group)
    return GroupStatus(
        group=group.number,
        state=name,
        holds_state=group.holds_state,
        restarts=group.attempt.number if group.attempt else 0,
        job_id=launch.jobs[0].id if launch else None,
        hosts=list(launch.hosts.values()) if launch else [],
        detail=detail,
    )


def _describe_spare(state: RunState, spare: Launch) -> SpareStatus:
    name: Any = "queued" if spare.job.running_since is None else "starting"
    detail = spare.job.waiting_reason
    if spare.serves:
        name, detail = "in use", f"as node {spare.serves[2]} of group {spare.serves[0]}"
    elif spare.is_ready:
        name = "ready"
    return SpareStatus(
        spare=spare.number,
        state=name,
        job_id=spare.job.id,
        host=spare.hosts.get(0),
        group=spare.serves[0] if spare.serves else None,
        detail=detail,
    )


def _group_state(state: RunState, group: Group) -> tuple[Any, str]:
    attempt, launch = group.attempt, group.launch
    if attempt and attempt.running:
        if group.role is Role.LIGHTHOUSE:
            return ("ready" if attempt.address else "starting"), ""
        if attempt.phase is Phase.BEHIND and (left := attempt.lags.latest):
            secs = max(0, state.step_at - left.at)
            return "behind", f"left behind at step {left.step}, for {secs:.0f} s now: {left.detail}"
        if attempt.holds and attempt.has_committed:
            return "training", attempt.straggling.detail if attempt.straggling else ""
        if attempt.phase is Phase.HEALING and attempt.offer is None:
            return "healing", attempt.heals.error
        return ("joining" if attempt.has_asked else "starting"), attempt.heals.error
    if attempt and attempt.stop and attempt.stop.cause == "completed":
        return "completed", group.abandoned or ""
    if attempt and attempt.stop and attempt.phase is not Phase.ENDED:
        return "stopping", attempt.stop.detail
    if group.abandoned:
        return "abandoned", group.abandoned
    if state.ending or state.finished or not state.is_wanted(group):
        return "stopped", ""
    last_failure = group.setback.detail if group.setback else ""
    if launch and launch.job.running_since is None:
        return "queued", launch.job.waiting_reason or last_failure
    if not launch and group.setback and group.setback.cause == "not-submitted":
        return "queued", last_failure
    if launch and launch.vacant:
        why = next(iter(launch.vacant.values()))
        return "queued", f"keeps its other nodes, and waits for a spare: {why.detail or why.cause}"
    if launch and not launch.is_ready:
        return "starting", launch.job.waiting_reason or "waiting for its agents"
    return ("restarting" if group.setback else "starting"), last_failure
