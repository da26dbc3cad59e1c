"""When nobody holds the run's latest step, go on from the best one that anybody can offer.

That is the saved state, the script's own checkpoint, or a group that had fallen behind. Meanwhile
relays hold back every quorum, so nothing trains from an older step unnoticed.
"""

from collections.abc import Iterator

from ftjobs.control.attempts import Attempt
from ftjobs.control.state import RunState
from ftjobs.model import events as ev


def begin(state: RunState, now: float) -> Iterator[ev.Event]:
    if state.step == 0 or state.rolling_back or any(g.holds_state for g in state.groups.values()):
        return
    # Or else one may have news of a commit.
    if state.hears_every_attempt() and not state.last_holder_is_leaving():
        yield ev.RollbackStarted(step=state.step)


def restart_stale_attempts(state: RunState, now: float) -> Iterator[ev.Event]:
    """Restarts attempts from before the rollback, because a newer checkpoint may exist by now."""
    if not state.rolling_back or state.holders():
        return
    for group in state.trainers():
        attempt = group.live_attempt
        if not attempt or not attempt.running or attempt.rollbacks_at_start == state.rollbacks:
            continue
        may_have_healed = attempt.has_joined and attempt.offer is None
        if not attempt.has_committed and not may_have_healed:
            yield attempt.stopping("rollback")


def accept_best_offer(state: RunState, now: float) -> Iterator[ev.Event]:
    if not state.rolling_back:
        return
    if holders := [group.attempt for group in state.holders() if group.attempt]:
        # The disk can have a step that this runner never heard of.
        yield ev.RollbackEnded(step=max(state.step, *(each.offer or 0 for each in holders)))
        return
    offering, awaited_with_state, awaited = [], [], False
    for group in state.trainers():
        attempt = group.live_attempt
        if attempt and attempt.running and attempt.offer is not None:
            offering.append(attempt)
        elif attempt and attempt.running and attempt.has_joined:
            awaited_with_state.append(attempt)
        elif group.launch and group.launch.job.running_since is not None:
            awaited = True  # a queued group could take hours
    if not (offers := [attempt.offer or 0 for attempt in offering]):
        return
    waited = now - (state.first_offer_at or now)
    if (awaited or awaited_with_state) and waited < state.plan.join_timeout_secs:
        return
    if _disk_may_be_ahead(state, offering):
        # It saves what it has, and then goes on from the newest that it finds.
        if not any(each.must_save for g in state.trainers() if (each := g.live_attempt)):
            yield min(offering, key=lambda attempt: attempt.offer or 0).stopping("rollback")
        return
    if max(offers) > 0 or state.plan.recovery.allow_restart_from_zero:
        # One that woke up later would have a step that the others have since trained anew.
        ahead = [a for a in awaited_with_state if max(a.last_step, a.heals.step) > max(offers)]
        yield from (attempt.stopping("rollback") for attempt in ahead)
        yield ev.RollbackEnded(step=max(offers))
    elif not awaited_with_state:
        message = f"every group was lost at step {state.step}, and {_why_from_zero(state)}"
        yield ev.RunEnding(outcome="failed", message=message, log_tail=state.last_log_tail)


def _disk_may_be_ahead(state: RunState, offering: list[Attempt]) -> bool:
    """Whether all offers are those of groups that fell behind, and have not looked at the disk."""
    if any(each.rollbacks_at_start == state.rollbacks or not each.can_save for each in offering):
        return False
    best = max(each.offer or 0 for each in offering)
    # Being one step behind is what any failure can cause, and a restart would cost more.
    return state.saves.step > best or (state.step > best + 1 and not state.saves.failure)


def _why_from_zero(state: RunState) -> str:
    attempts = [group.live_attempt for group in state.trainers()]
    if name := next((each.checkpoint for each in attempts if each and each.checkpoint), None):
        return (
            f"the script loaded {name} but came back at step 0: its checkpoint lacks "
            "`manager.state_dict()`, or it does not give that to `manager.load_state_dict`"
        )
    if state.saves.failure:
        return f"its state could not be saved: {state.saves.failure.error}"
    if any(each and each.can_save for each in attempts):
        return "no whole save of its state was found; see recovery.allow_restart_from_zero"
    return (
        "the script came back with no checkpoint of its Manager; have it save and load one with "
        "`manager.state_dict()` in it, or set recovery.allow_restart_from_zero"
    )
