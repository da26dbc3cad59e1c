"""What the state asks of each agent."""

from ftjobs.control.policy.failures import stop_order
from ftjobs.control.state import RunState
from ftjobs.model.agent_messages import HOLD, Assignment, Facts, Stop, to_ranges
from ftjobs.model.lifecycle import Phase

# Relays remember dead attempts, so after one full list they are told only of recent ones.
_RECENT_SECS = 10


def assignment_for(state: RunState, group_number: int, launch_number: int, node: int) -> Assignment:
    """A dropped node, or one of a superseded launch, gets no more attempts. That fences it off."""
    launch = state.find_launch(group_number, launch_number)
    if launch is None:
        return Assignment(leave=True)
    assignment = Assignment(replica_count=state.replica_count)
    assignment.leave = launch.retired is not None or node in launch.vacant
    assignment.become = launch.serves
    assignment.recovery = dict(state.changed_recovery)
    for guest in state.guests_in(launch):
        if guest.lacks_agents:
            assignment.guest = guest.number
    attempt = state.owner(group_number).live_attempt
    if attempt and attempt.launch is launch:
        assignment.attempt, assignment.snapshot = attempt.number, attempt.snapshot
        assignment.will_heal = attempt.will_heal
        assignment.has_history = bool(state.high_water or state.plan.continues)
        assignment.doubts_checkpoints = state.saves.doubts_checkpoints and not state.saves.failure
        assignment.final_step = state.step if attempt.is_finale else None
        if state.stopping and attempt.holds and attempt.has_committed and not attempt.differs:
            assignment.save_for = state.stopping.number
        assignment.store_address = attempt.address
        assignment.stand_ins = launch.stand_ins
        if attempt.stop:
            assignment.stop = stop_order(attempt, state.plan.recovery)
        if state.killing:
            assignment.stop = Stop.at_once()
    return assignment


def floor(state: RunState) -> int:
    return HOLD if state.chooses_a_step or state.finale else state.step


def current_facts(state: RunState, now: float | None = None) -> Facts:
    """What relays need to know. With `now`, attempts that died long ago are left out."""
    address, generation = state.lighthouse()
    return Facts(
        lighthouse=address,
        generation=generation,
        floor=floor(state),
        paused=state.is_paused,
        ceiling=state.plan.recovery.pause_at_step,
        dead={
            group: attempt
            for group, (attempt, at) in state.dead.items()
            if now is None or now - at < _RECENT_SECS
        },
        left_behind={
            number: left.quorum_id
            for number, group in state.groups.items()
            if group.attempt and (left := group.attempt.lags.latest)
            if not group.attempt.is_member or (now and now - left.at < _RECENT_SECS)
        },
        suspects={
            number: attempt.difference.step
            for number, attempt in state.running_attempts().items()
            if attempt.difference and attempt.differs
        },
        members=to_ranges(
            number
            for number, attempt in state.running_attempts().items()
            if attempt.has_asked and attempt.phase is not Phase.BEHIND
        ),
    )
