"""Applies events to the state. It only notes facts; every decision is the policy's."""

from collections.abc import Iterable

from ftjobs.control.fold.blame import charge, excuse_failed_rounds, forgive
from ftjobs.control.fold.launches import apply_to_launch
from ftjobs.control.state import (
    Attempt,
    FailedRounds,
    Gap,
    Group,
    Reason,
    Restart,
    RunState,
)
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import from_ranges
from ftjobs.model.causes import CAUSES

_POISONINGS_KEPT = 4
_MAX_ERRORS_KEPT = 3
# A long gap between commits is forgotten once both of these have passed.
_GAP_MEMORY_SECS = 3600
_GAP_MEMORY_STEPS = 100


def replay(header: ev.RunCreated, events: Iterable[ev.Event]) -> RunState:
    state = RunState.new(header)
    for event in events:
        apply(state, event)
    return state


def apply(state: RunState, event: ev.Event) -> bool:
    """Returns False, and changes nothing, if the event's launch or attempt is already over."""
    if type(event) is ev.StepCommitted:
        _apply_step(state, event)
    elif isinstance(event, ev.LaunchEvent):
        if not apply_to_launch(state, event):
            return False
    elif isinstance(event, ev.AttemptEvent):
        if not (event.group in state.groups and _apply_to_attempt(state, event)):
            return False
    else:
        _apply_to_run(state, event)
    state.last_event_at = max(state.last_event_at, event.at)
    return True


def _apply_step(state: RunState, event: ev.StepCommitted) -> None:
    if event.step <= state.step and event.quorum_id < state.quorum_id:
        # An older quorum committed this step too. The report shows that, and the state ignores it.
        return
    is_next = event.quorum_id == state.quorum_id and event.step == state.step + 1
    if is_next and state.left_behind_at <= state.step_at:
        secs, longest = event.at - state.step_at, state.longest_recent_gap
        if secs >= longest.secs or (
            event.at > longest.at + _GAP_MEMORY_SECS
            and event.step > longest.step + _GAP_MEMORY_STEPS
        ):
            state.longest_recent_gap = Gap(secs, event.step, event.at)
    state.step, state.step_at, state.quorum_id = event.step, event.at, event.quorum_id
    state.high_water = max(state.high_water, event.step)
    if state.failed_rounds.rounds or state.failed_rounds.errors:
        state.failed_rounds = FailedRounds()
    if event.members is not None:
        state.members, state.gathered = event.members, True
        inside = from_ranges(event.members)
        for number in state.groups.keys() - inside:
            if (attempt := state.groups[number].attempt) and attempt.holds:
                attempt.holds, attempt.last_step = False, event.step - 1


def _apply_to_run(state: RunState, event: ev.Event) -> None:
    match event:
        case ev.RunnerStarted():
            state.generation, state.release = event.generation, event.release
            for launch in state.launches():
                launch.connected.clear()
                launch.contact_changed_at = event.at
                launch.unconfirmed = launch.job_id is None
        case ev.Scaled():
            for number in range(state.replica_count, event.replica_count):
                forgive(state.groups.setdefault(number, Group(number)))
            state.replica_count = event.replica_count
        case ev.SettingsChanged():
            state.changed_recovery |= event.recovery
            recovery = state.plan.recovery.model_copy(update=event.recovery)
            state.plan = state.plan.model_copy(update={"recovery": recovery})
        case ev.RestartRequested():
            number = state.restart.number + 1 if state.restart else 1
            state.restart = Restart(number, list(event.groups), event.snapshot, event.at)
        case ev.TurnBegan() if state.restart:
            forgive(group := state.groups[event.group])
            state.restart.first_attempt, state.restart.since = group.attempt_count, event.at
        case ev.TurnEnded() if state.restart:
            _end_turn(state, state.restart, event)
        case ev.GroupAbandoned():
            state.groups[event.group].abandoned = event.reason
        case ev.LeftEarly():
            state.groups[event.group].abandoned = event.detail
            state.finished.pop(event.group, None)
        case ev.StepFailed() if event.step > state.step:
            failed = state.failed_rounds
            failed.since = failed.since if failed.rounds else event.at
            failed.rounds = failed.rounds + 1 if event.unexplained else 0
        case ev.GroupsGathered():
            state.gathered = True
            if event.step:
                _go_on_from(state, event.step)
        case ev.RollbackStarted():
            state.rolling_back = True
            state.rollbacks += 1
            offered = any(g.live_attempt and g.live_attempt.offer for g in state.groups.values())
            state.first_offer_at = event.at if offered else None
        case ev.RollbackEnded():
            state.rolling_back = False
            _go_on_from(state, event.step)
        case ev.RunEnding():
            state.killing = state.grace_over
            state.grace_over = state.ending is not None or event.outcome != "succeeded"
            state.ending = state.ending or event
        case ev.RunEnded():
            state.ended = True
        case ev.StateCompared():
            state.diverged.update((event.rank, entry) for entry in event.diverged)
        case ev.FaultInjected():
            state.fault_count = event.fault + 1


def _apply_to_attempt(state: RunState, event: ev.AttemptEvent) -> bool:
    group = state.groups[event.group]
    if isinstance(event, ev.AttemptStarted):
        launch = group.find_launch(event.launch)
        if launch is None:
            return False
        group.attempt = Attempt(event.attempt, launch, event.at, state.high_water, state.rollbacks)
        group.attempt.snapshot = event.snapshot or 0
        group.attempt_count = max(group.attempt_count, event.attempt + 1)
        group.setback, launch.charged = None, False
        return True
    attempt = group.live_attempt
    if attempt is None or attempt.number != event.attempt:
        return False
    match event:
        case ev.ServiceReady():
            attempt.address = event.address
        case ev.HooksInstalled():
            attempt.min_groups, attempt.lost_guarantees = event.min_replica_size, event.losses
        case ev.CodeSeen():
            state.code |= event.files
            if event.changed:
                state.code_change = (event, attempt.started_at)
        case ev.CheckpointLoaded():
            attempt.checkpoint = event.name
        case ev.StepOffered():
            attempt.offer, attempt.has_asked = event.step, True
            attempt.holds = 0 < state.step <= event.step
            if state.first_offer_at is None:
                state.first_offer_at = event.at
        case ev.QuorumJoined():
            attempt.joined, attempt.offer = True, None
        case ev.HealStarted():
            attempt.healing, attempt.holds, attempt.offer = True, False, None
            attempt.heals, attempt.heal_started_at = attempt.heals + 1, event.at
            attempt.fetched = False
            _note_back(attempt, event.step)
        case ev.StateFetched():
            attempt.fetched = True
            state.heal_secs = event.at - (attempt.heal_started_at or event.at)
        case ev.LeftBehind():
            attempt.left_behind, attempt.is_away, attempt.healing = event, True, False
            attempt.lags, state.left_behind_at = attempt.recent_lags(state.step) + 1, event.at
            excuse_failed_rounds(state)
        case ev.BadGradients():
            # Inside a group, one rank's NaN reaches the others. The first to report stands for all.
            if attempt.poisonings and attempt.poisonings[-1].quorum_id == event.quorum_id:
                return False
            attempt.poisonings = [*attempt.poisonings[1 - _POISONINGS_KEPT :], event]
            excuse_failed_rounds(state)
        case ev.Straggling():
            attempt.straggling = event
        case ev.StragglingEnded():
            attempt.straggling = None
        case ev.RoundsFailing():
            return _note_error(state, attempt, event)
        case ev.StateHeld():
            attempt.committed = attempt.holds = True
            attempt.first_step = attempt.first_step or event.step
            attempt.healing, attempt.offer = False, None
            attempt.heals, attempt.error = 0, ""
            _note_back(attempt, event.step)
        case ev.HangDetected():
            attempt.trouble = attempt.trouble or Reason(
                event.cause, event.detail, event.at, event.rank
            )
        case ev.WorkerFailed():
            if attempt.trouble or attempt.stopping:
                return False  # a consequence of the first failure
            attempt.trouble = Reason("crashed", event.detail, event.at, event.rank)
            _suspect(attempt, event.node)
            group.log_tail = state.last_log_tail = event.log_tail
        case ev.WorkersExited():
            attempt.exited.add(event.node)
            if event.completed:
                attempt.completed.add(event.node)
            else:  # any known reason was noted before this
                attempt.trouble = attempt.trouble or Reason("unrecorded", "", event.at)
            if event.log_tail:
                group.log_tail = state.last_log_tail = event.log_tail
        case ev.AttemptStopping():
            attempt.stopping = Reason(event.cause, event.detail, event.at)
            if event.cause == "completed":
                state.finished[group.number] = (state.step, event.at)
            elif event.cause == "bad-gradients" and attempt.poisonings:
                _suspect(attempt, attempt.poisonings[-1].rank // attempt.launch.workers_per_node)
            charge(state, group, attempt.launch, attempt.stopping)
            excuse_failed_rounds(state)
            if CAUSES[event.cause].fatal:
                _note_dead(state, group, attempt, event.at)
        case ev.AttemptEnded():
            attempt.ended = True
            excuse_failed_rounds(state)
            if attempt.stopping and attempt.stopping.cause != "completed":
                _note_dead(state, group, attempt, event.at)
    return True


def _go_on_from(state: RunState, step: int) -> None:
    state.step = step
    for group in state.groups.values():
        if (attempt := group.attempt) and attempt.offer is not None:
            attempt.holds = 0 < step <= attempt.offer


def _end_turn(state: RunState, restart: Restart, event: ev.TurnEnded) -> None:
    group = state.groups[event.group]
    tried_new_code = restart.snapshot is not None and restart.first_attempt is not None
    restart.error, restart.first_attempt, restart.since = event.error, None, event.at
    if event.error:
        if tried_new_code:  # its old code has done nothing wrong
            forgive(group)
        return
    del restart.groups_left[0]
    if tried_new_code and state.is_wanted(group):
        group.snapshot = restart.snapshot
    if restart.snapshot and all(each.snapshot == restart.snapshot for each in state.trainers()):
        state.snapshot = restart.snapshot
        for each in state.groups.values():
            each.snapshot = None


def _suspect(attempt: Attempt, node: int) -> None:
    attempt.suspect_node, attempt.launch.suspect_host = node, attempt.launch.hosts.get(node)


def _note_back(attempt: Attempt, step: int) -> None:
    if attempt.is_away:
        attempt.is_away, attempt.back_at_step = False, step


def _note_error(state: RunState, attempt: Attempt, event: ev.RoundsFailing) -> bool:
    """False if it is not worth a record. A thousand groups would all report the same failure."""
    errors = state.failed_rounds.errors
    is_among_first = event.group not in errors and len(errors) < _MAX_ERRORS_KEPT
    if is_among_first:
        errors[event.group] = event.error
    elif attempt.holds or attempt.error:
        return False
    if not attempt.holds:
        attempt.error = event.error
    return True


def _note_dead(state: RunState, group: Group, attempt: Attempt, at: float) -> None:
    if group.number != ev.LIGHTHOUSE:
        state.dead[group.number] = (attempt.number, at)
