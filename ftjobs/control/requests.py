"""Turns a client's request into the event that grants it, or refuses it and says why."""

from ftjobs.control.policy import budget, restarts
from ftjobs.control.state import RunState
from ftjobs.model import events as ev
from ftjobs.model.client_messages import ChangeSettings, RestartGroups, ScaleRun
from ftjobs.model.config import MAX_GROUPS
from ftjobs.model.errors import UsageError, require_group


def grant(state: RunState, request: ScaleRun | RestartGroups | ChangeSettings) -> ev.Event:
    if isinstance(request, ChangeSettings):
        return _change(state, request)
    if state.ending or state.finished or state.stopping:
        verb = "scaled" if isinstance(request, ScaleRun) else "restarted"
        raise UsageError(f"the run is ending, so it cannot be {verb}")
    if isinstance(request, ScaleRun):
        return _scale(state, request.replica_count)
    return _restart(state, request)


def _scale(state: RunState, count: int) -> ev.Scaled:
    least = state.plan.min_replicas
    if not least <= count <= MAX_GROUPS:
        raise UsageError(f"replica_count must be from min_replicas ({least}) to {MAX_GROUPS}")
    if count > 1 and state.lacks_torchft and not state.uses_torchft:
        raise UsageError("the script does not use torchft, so more groups would train apart")
    given_up = [n for n in range(min(count, state.replica_count)) if state.groups[n].abandoned]
    if count - len(given_up) < least:
        raise UsageError(
            f"that would end the run and lose its state, because group {given_up[0]} was given "
            f"up; revive it first with `ftjobs restart {state.plan.run_id} --group {given_up[0]}`"
        )
    return ev.Scaled(replica_count=count)


def _restart(state: RunState, request: RestartGroups) -> ev.RestartRequested:
    if state.restart and not state.restart.is_over:
        raise UsageError(f"a restart is under way, at group {state.restart.groups_left[0]}")
    for number in request.groups:
        require_group(number, state.replica_count)
    groups = [state.groups[n] for n in sorted(set(request.groups or range(state.replica_count)))]
    # Those with nothing to lose go first, since they then hold the state for the others.
    groups.sort(key=lambda group: group.holds_state)
    if restarts.is_at_stake(state, groups[0]) and state.trainers() == [groups[0]]:
        raise UsageError(
            f"that would lose the state, which only group {groups[0].number} holds; add a group "
            "with `ftjobs scale`, or use `ftjobs stop` and `ftjobs continue`"
        )
    return ev.RestartRequested(groups=[g.number for g in groups], snapshot=request.snapshot)


def _change(state: RunState, request: ChangeSettings) -> ev.SettingsChanged:
    values = request.changes.get("recovery", {})
    recovery = state.plan.recovery.model_copy(update=values)
    for group in state.trainers():
        if group.setback and (spent := budget.spent_budget(recovery, group)):
            raise UsageError(f"that would give up group {group.number}, which is down: {spent}")
    return ev.SettingsChanged(recovery=values, notify=list(request.changes.get("notify", {})))
