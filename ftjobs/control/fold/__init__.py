"""Applies events to the state. It only notes facts; every decision is the policy's."""

from collections.abc import Iterable

from ftjobs.control.fold import saves
from ftjobs.control.fold.attempts import apply_to_attempt
from ftjobs.control.fold.blame import forgive
from ftjobs.control.fold.launches import apply_to_launch
from ftjobs.control.fold.verification import apply_to_verification
from ftjobs.control.saves import Stopping
from ftjobs.control.state import FailedRounds, Gap, Group, Restart, RunState
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import from_ranges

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
        group = state.groups.get(event.group)
        if not (group and apply_to_attempt(state, group, event)):
            return False
    else:
        _apply_to_run(state, event)
    if type(event) is not ev.StepCommitted:
        state.so_far.note(event)
    state.last_event_at = max(state.last_event_at, event.at)
    return True


def _apply_step(state: RunState, event: ev.StepCommitted) -> None:
    if event.step <= state.step and event.quorum_id < state.quorum_id:
        # An older quorum committed this step too. The report shows that, and the state ignores it.
        return
    share = 1 if state.uses_the_loop else event.contributors / state.replica_count
    state.so_far.note_commit(event, share)
    is_next = event.quorum_id == state.quorum_id and event.step == state.step + 1
    if is_next and state.left_behind_at <= state.step_at:
        secs, longest = event.at - state.step_at, state.longest_recent_gap
        is_old = event.at > longest.at + _GAP_MEMORY_SECS
        if secs >= longest.secs or (is_old and event.step > longest.step + _GAP_MEMORY_STEPS):
            state.longest_recent_gap = Gap(secs, event.step, event.at)
    state.step, state.step_at, state.quorum_id = event.step, event.at, event.quorum_id
    state.high_water = max(state.high_water, event.step)
    if state.failed_rounds.rounds or state.failed_rounds.errors:
        state.failed_rounds = FailedRounds()
    if event.members is not None:
        state.members, state.gathered = event.members, True
        inside = from_ranges(event.members)
        saves.note_new_quorum(state, event.step, inside)
        for number in state.groups.keys() - inside:
            if (attempt := state.groups[number].attempt) and attempt.holds:
                attempt.holds, attempt.last_step = False, event.step - 1
    if state.first_offer_at is not None:  # the run may have passed a step that is on offer
        state.first_offer_at = None
        _weigh_offers(state)


def _apply_to_run(state: RunState, event: ev.Event) -> None:
    match event:
        case ev.RunnerStarted():
            state.generation, state.release = event.generation, event.release
            for launch in state.launches():
                launch.contact_changed_at, launch.job.unconfirmed = event.at, launch.job.id is None
                if launch.job.running_since is None:
                    launch.job.waiting_reason = ""  # until the scheduler says so again
                for slot in launch.slots:
                    slot.connected = False
        case ev.Scaled():
            for number in range(state.replica_count, event.replica_count):
                forgive(state.groups.setdefault(number, Group(number)))
            state.replica_count, state.has_new_count = event.replica_count, True
        case ev.SettingsChanged():
            state.changed_recovery |= event.recovery
            recovery = state.plan.recovery.model_copy(update=event.recovery)
            state.plan = state.plan.model_copy(update={"recovery": recovery})
        case ev.RestartRequested():
            state.has_new_count &= not event.for_count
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
            state.saves.verified_step = min(state.saves.verified_step, event.step)
            known = state.verification
            known.agreed_at = min(known.agreed_at, event.step)
            known.identical_at = min(known.identical_at, event.step)
            _go_on_from(state, event.step)
        case ev.StopRequested():
            state.stop_requests += 1
            state.stopping, state.stop_refused = Stopping(state.stop_requests, event), None
        case ev.StopRefused():
            state.stopping, state.stop_refused = None, event.reason
        case ev.RunEnding():
            state.killing = state.grace_over
            state.grace_over = state.ending is not None or event.outcome != "succeeded"
            state.ending = state.ending or event
        case ev.RunEnded():
            state.ended = True
        case ev.StateCompared() | ev.StateDiffered() | ev.ModelFailed():
            apply_to_verification(state, event)
        case ev.FaultInjected():
            state.fault_count = event.fault + 1


def _go_on_from(state: RunState, step: int) -> None:
    state.step = step
    _weigh_offers(state)


def _weigh_offers(state: RunState) -> None:
    for group in state.groups.values():
        if (attempt := group.attempt) and attempt.offer is not None:
            attempt.holds = 0 < state.step <= attempt.offer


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
