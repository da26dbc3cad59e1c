"""Applies events to the state. It only notes facts; every decision is the policy's."""

from collections.abc import Iterable

from ftjobs.control.state import (
    Attempt,
    FailedRounds,
    Gap,
    Group,
    Launch,
    Reason,
    Restart,
    RunState,
)
from ftjobs.model import events as ev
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
        if not (event.group in state.groups and _apply_to_launch(state, event)):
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
        inside = {number for first, last in event.members for number in range(first, last + 1)}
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
                _forgive(state.groups.setdefault(number, Group(number)))
            state.replica_count = event.replica_count
        case ev.SettingsChanged():
            state.changed_recovery |= event.recovery
            recovery = state.plan.recovery.model_copy(update=event.recovery)
            state.plan = state.plan.model_copy(update={"recovery": recovery})
        case ev.RestartRequested():
            number = state.restart.number + 1 if state.restart else 1
            state.restart = Restart(number, list(event.groups), event.snapshot, event.at)
        case ev.TurnBegan() if state.restart:
            _forgive(group := state.groups[event.group])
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


def _apply_to_launch(state: RunState, event: ev.LaunchEvent) -> bool:
    group = state.groups[event.group]
    if isinstance(event, ev.LaunchRequested):
        new = Launch(group.number, event.launch, event.at, event.exclude, event.inside)
        new.unconfirmed, new.starved, group.starved = bool(event.adopted), group.starved, False
        group.launches.append(new)
        group.launch_count = event.launch + 1
        return True
    launch = group.find_launch(event.launch)
    if launch is None:
        return False
    match event:
        case ev.LaunchSubmitted():
            launch.looked_up |= launch.unconfirmed
            launch.job_id, launch.unconfirmed = event.job_id, False
            launch.exclude = launch.exclude + (event.apart_from or [])
            group.rejection = None
        case ev.SubmitFailed():
            launch.unconfirmed, launch.gone = not event.rejected, event.rejected
            launch.waiting_reason = event.message
            is_final = event.rejected and not event.for_now
            if is_final and launch.exclude:  # perhaps too few nodes were left
                _note_trouble(launch, Reason("requeued", event.message, event.at))
            elif event.rejected:
                group.rejection = event.message if is_final else None
                _note_trouble(launch, Reason("not-submitted", event.message, event.at))
        case ev.JobSeen():
            if launch.waiting_reason and not event.reason:
                launch.running_since = None  # its last node starts only now
            launch.waiting_reason = event.reason
            launch.expires_at, launch.time_limit_secs = event.expires_at, event.time_limit_secs
            launch.running_since = (launch.running_since or event.at) if event.running else None
        case ev.JobEnded():
            if launch.gone:
                return False
            launch.gone = True
            if _note_trouble(launch, Reason(event.cause, event.detail, event.at)):
                launch.suspect_host = event.suspect_host
            if (
                event.cause == "cancelled"
                and launch.retired
                and launch.retired.cause == "terminated"
            ):
                _count_failure(state, group)
        case ev.AgentConnected():
            _note_agent(state, launch, event)
        case ev.AgentSilent():
            launch.connected.discard(event.node)
            launch.contact_changed_at = event.at
        case ev.AgentLeaving():
            detail = f"the agent on {launch.hosts.get(event.node, 'its node')} was told to leave"
            return _note_trouble(launch, Reason("terminated", detail, event.at))
        case ev.AgentLost():
            launch.lost.add(event.node)
            launch.connected.discard(event.node)
            host = launch.hosts.get(event.node)
            silent = event.cause == "node-lost"
            detail = f"the agent on {host} {'fell silent' if silent else 'died'}"
            if _note_trouble(launch, Reason(event.cause, detail, event.at)) and silent:
                launch.suspect_host = None if event.never_heard else host
        case ev.LaunchRetired():
            launch.retired = Reason(event.cause, event.detail, event.at)
            group.starved |= event.cause == "requeued" and launch.may_exclude_hosts
            if event.avoid_host:
                state.bad_hosts[event.avoid_host] = event.at
            _charge(state, group, launch, launch.retired)
    if launch.gone and launch.retired:
        group.launches.remove(launch)
    return True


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
            attempt.min_groups = event.min_replica_size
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
            _excuse_failed_rounds(state)
        case ev.BadGradients():
            # Inside a group, one rank's NaN reaches the others. The first to report stands for all.
            if attempt.poisonings and attempt.poisonings[-1].quorum_id == event.quorum_id:
                return False
            attempt.poisonings = [*attempt.poisonings[1 - _POISONINGS_KEPT :], event]
            _excuse_failed_rounds(state)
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
            attempt.trouble = attempt.trouble or Reason(event.cause, event.detail, event.at)
        case ev.WorkerFailed():
            if attempt.trouble or attempt.stopping:
                return False  # a consequence of the first failure
            attempt.trouble = Reason("crashed", event.detail, event.at)
            attempt.launch.suspect_host = attempt.launch.hosts.get(event.node)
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
                attempt.launch.suspect_host = attempt.launch.host_of(attempt.poisonings[-1].rank)
            _charge(state, group, attempt.launch, attempt.stopping)
            _excuse_failed_rounds(state)
            if CAUSES[event.cause].fatal:
                _note_dead(state, group, attempt, event.at)
        case ev.AttemptEnded():
            attempt.ended = True
            _excuse_failed_rounds(state)
            if attempt.stopping and attempt.stopping.cause != "completed":
                _note_dead(state, group, attempt, event.at)
    return True


def _forgive(group: Group) -> None:
    group.abandoned = group.setback = group.rejection = None
    group.setbacks = group.strikes = group.failure_number = 0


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
            _forgive(group)
        return
    del restart.groups_left[0]
    if tried_new_code and state.is_wanted(group):
        group.snapshot = restart.snapshot
    if restart.snapshot and all(each.snapshot == restart.snapshot for each in state.trainers()):
        state.snapshot = restart.snapshot
        for each in state.groups.values():
            each.snapshot = None


def _note_back(attempt: Attempt, step: int) -> None:
    if attempt.is_away:
        attempt.is_away, attempt.back_at_step = False, step


def _note_agent(state: RunState, launch: Launch, event: ev.AgentConnected) -> None:
    launch.hosts[event.node] = event.host
    if event.address:
        launch.addresses[event.node] = event.address
    launch.workers_per_node, launch.release = event.workers, event.release
    launch.connected.add(event.node)
    launch.contact_changed_at = event.at
    launch.running_since = launch.running_since or event.at
    if state.groups[launch.group].has_attempt_in(launch):  # it was out of touch
        _excuse_failed_rounds(state)
    for number, attempt in (event.attempts_used or {}).items():
        group = state.groups.setdefault(number, Group(number))
        group.attempt_count = max(group.attempt_count, attempt + 1)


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


def _excuse_failed_rounds(state: RunState) -> None:
    """Rounds and heals fail whenever a member goes, so the count starts again."""
    state.failed_rounds.rounds = 0
    for group in state.groups.values():
        if group.attempt:
            group.attempt.heals = 0


def _note_trouble(launch: Launch, reason: Reason) -> bool:
    is_first = launch.trouble is None and launch.retired is None
    if is_first:
        launch.trouble = reason
    return is_first


def _note_dead(state: RunState, group: Group, attempt: Attempt, at: float) -> None:
    if group.number != ev.LIGHTHOUSE:
        state.dead[group.number] = (attempt.number, at)


def _charge(state: RunState, group: Group, launch: Launch, reason: Reason) -> None:
    attempt = group.attempt
    if attempt and attempt.launch is launch and not launch.charged:
        worked = attempt.committed or group.number == ev.LIGHTHOUSE
        new_steps = state.high_water - attempt.high_water_at_start
        if worked and new_steps >= CAUSES[reason.cause].progress_steps:
            group.setbacks = group.strikes = launch.failures = 0
    blame = CAUSES[reason.cause].blame
    if launch.charged or blame == "plan":
        return
    launch.charged = True
    group.setback = reason
    group.setbacks += 1
    if blame == "script":
        group.strikes += 1
        launch.failures += 1
    if blame != "nobody":
        _count_failure(state, group)


def _count_failure(state: RunState, group: Group) -> None:
    if group.number != ev.LIGHTHOUSE:
        state.failures += 1
        group.failure_number = state.failures
