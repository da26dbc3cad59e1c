"""Applies the events that are about attempts."""

from ftjobs.control.attempts import Attempt
from ftjobs.control.fold import saves
from ftjobs.control.fold.blame import charge, excuse_failed_rounds
from ftjobs.control.launches import Role
from ftjobs.control.state import Group, RunState
from ftjobs.model import events as ev
from ftjobs.model.causes import CAUSES, Reason
from ftjobs.model.lifecycle import Phase

_POISONINGS_KEPT = 4
_OVERFLOWS_KEPT = 64
_MAX_ERRORS_KEPT = 3


def apply_to_attempt(state: RunState, group: Group, event: ev.AttemptEvent) -> bool:
    if isinstance(event, ev.AttemptStarted):
        return _start(state, group, event)
    attempt = group.live_attempt
    if attempt is None or attempt.number != event.attempt:
        return False
    if isinstance(event, saves.SaveEvent):
        return saves.apply_to_saves(state, attempt, event)
    if attempt.phase is Phase.BEHIND and isinstance(event, ev.HealStarted | ev.StateHeld):
        attempt.lags.back_at_step = event.step
    attempt.follow(event)
    heals, lags = attempt.heals, attempt.lags
    match event:
        case ev.ServiceReady():
            attempt.address = event.address
        case ev.HooksInstalled():
            attempt.min_groups, attempt.lost_guarantees = event.min_replica_size, event.losses
            attempt.can_save, state.uses_torchft = "saves" in event.hooks, True
            attempt.has_hooks, state.uses_the_loop = "traps" in event.hooks, "loop" in event.hooks
        case ev.LeadChanged():
            attempt.leads = event.leads
        case ev.NoTorchftSeen():
            state.lacks_torchft = True
        case ev.GroupCountUsed():
            if state.uses_group_count:
                return False
            state.uses_group_count = True
        case ev.OwnCountSeen():
            return _note_own_count(state, attempt, event)
        case ev.EndReached():
            attempt.end_step = event.step
        case ev.StateNotFinite():
            state.saves.in_doubt = True
        case ev.CodeSeen():
            state.code |= event.files
            if event.changed:
                state.code_change = (event, attempt.started_at)
        case ev.CheckpointLoaded():
            attempt.checkpoint = event.name
        case ev.StepOffered():
            attempt.offer, attempt.holds = event.step, 0 < state.step <= event.step
            state.uses_torchft = True
            if state.first_offer_at is None:
                state.first_offer_at = event.at
        case ev.QuorumJoined():
            attempt.offer = None
        case ev.HealStarted():
            attempt.holds, attempt.offer = False, None
            heals.count, heals.started_at, heals.fetched = heals.count + 1, event.at, False
            heals.step = event.step
        case ev.StateFetched():
            heals.fetched, state.heal_secs = True, event.at - (heals.started_at or event.at)
        case ev.StateHeld():
            attempt.holds, attempt.offer = True, None
            attempt.first_step = attempt.first_step or event.step
            heals.count, heals.error = 0, ""
            saves.note_difference(state, attempt)
        case ev.LeftBehind():
            lags.latest, lags.count = event, lags.recent(state.step) + 1
            state.left_behind_at = event.at
            excuse_failed_rounds(state)
        case ev.BadGradients(scale=float(scale)):
            if (event.step, scale) in [(each.step, each.scale) for each in attempt.overflows]:
                return False  # from another rank
            attempt.overflows = [*attempt.overflows[1 - _OVERFLOWS_KEPT :], event]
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
        case ev.HangDetected():
            hang = Reason(event.cause, event.detail, event.at, event.rank)
            attempt.trouble = attempt.trouble or hang
        case ev.WorkerFailed():
            if attempt.trouble or attempt.stop:
                return False  # a consequence of the first failure
            attempt.trouble = Reason("crashed", event.detail, event.at, event.rank)
            attempt.suspect_node = event.node
            group.log_tail = state.last_log_tail = event.log_tail
        case ev.WorkersExited():
            attempt.exited.add(event.node)
            if event.completed:
                attempt.completed.add(event.node)
            else:  # any known reason was noted before this
                attempt.trouble = attempt.trouble or Reason("unrecorded", "", event.at)
            if event.log_tail:
                group.log_tail = state.last_log_tail = event.log_tail
        case ev.AttemptStopping() if attempt.stop:
            _stop(state, group, attempt, attempt.stop, event)
        case ev.AttemptEnded():
            excuse_failed_rounds(state)
            if attempt.stop and attempt.stop.cause != "completed":
                _note_dead(state, group, event)
    return True


def _start(state: RunState, group: Group, event: ev.AttemptStarted) -> bool:
    if launch := group.find_launch(event.launch):
        attempt = group.attempt = Attempt(
            event.attempt, launch, event.at, state.high_water, state.rollbacks, event.snapshot or 0
        )
        attempt.is_finale, attempt.replica_count = bool(event.finale), state.replica_count
        attempt.will_heal = not (state.chooses_a_step or attempt.is_finale)
        state.finale = attempt if attempt.is_finale else state.finale
        group.attempt_count = max(group.attempt_count, event.attempt + 1)
        group.setback, launch.charged = None, False
    return launch is not None


def _stop(
    state: RunState, group: Group, attempt: Attempt, why: Reason, event: ev.AttemptStopping
) -> None:
    traits = CAUSES[event.cause]
    if event.cause == "completed":
        state.finished[group.number] = (state.step, event.at)
        if (attempt.saves_the_model and not attempt.differs) or attempt.is_finale:
            state.end_run_at = state.step if attempt.end_step is None else attempt.end_step
    elif event.cause == "bad-gradients" and event.rank is not None:
        attempt.suspect_node = event.rank // attempt.launch.workers_per_node
    state.failed_finales += attempt.is_finale and traits.blame == "script"
    # A request to stop has had its own try at saving, and so has a script that finished.
    has_tried = state.stopping or state.finished
    is_sound = attempt.can_save and attempt.has_committed and not (traits.fatal or has_tried)
    is_last = attempt.holds and not state.holders()
    may_be_the_best = event.cause == "rollback" and attempt.offer is not None
    attempt.must_save = is_sound and (is_last or may_be_the_best)
    saves.note_stop(state, attempt, event)
    charge(state, group, attempt.launch, why)
    excuse_failed_rounds(state)
    if traits.fatal:
        _note_dead(state, group, event)


def _note_own_count(state: RunState, attempt: Attempt, event: ev.OwnCountSeen) -> bool:
    """False if it is no news. A loop of another length may be what is left of the first."""
    if event.signature is not None and event.step == 0:
        is_news = event.signature not in state.counted_loops
        state.counted_loops.add(event.signature)
        return is_news
    is_false = event.signature is None or event.signature in state.counted_loops
    if attempt.false_count or attempt.is_finale or not is_false:
        return False
    attempt.false_count = event
    return True


def _note_error(state: RunState, attempt: Attempt, event: ev.RoundsFailing) -> bool:
    """False if it is not worth a record. A thousand groups would all report the same failure."""
    errors = state.failed_rounds.errors
    is_among_first = event.group not in errors and len(errors) < _MAX_ERRORS_KEPT
    if is_among_first:
        errors[event.group] = event.error
    elif attempt.holds or attempt.heals.error:
        return False
    if not attempt.holds:
        attempt.heals.error = event.error
    return True


def _note_dead(state: RunState, group: Group, event: ev.AttemptEvent) -> None:
    if group.role is Role.TRAINER:
        state.dead[group.number] = (event.attempt, event.at)
