"""Group 0 saves the model, or the loop's leader. If the others finish without it, it gets a finale.

That is an attempt which loads the final state, trains no step, and runs the script's end.
"""

from collections.abc import Iterator

from ftjobs.control.launches import Launch
from ftjobs.control.policy.budget import may_restart, spent_budget
from ftjobs.control.policy.failures import retire
from ftjobs.control.policy.launching import request, stop_excluding_nodes
from ftjobs.control.policy.unfit_scripts import END_BY_THE_STEP
from ftjobs.control.state import RunState
from ftjobs.model import events as ev


def hosts(state: RunState) -> list[Launch]:
    """Where it can run: in group 0's own job, or in that of a group which has finished."""
    launches = (state.groups[number].launch for number in dict.fromkeys([0, *state.finished]))
    return [each for each in launches if each and (each.group == 0 or not each.vacant)][:2]


def hold(state: RunState, now: float) -> Iterator[ev.Event]:
    """For when no other attempt will reach the script's end."""
    first, last = state.groups[0], state.finale
    live = filter(None, (group.live_attempt for group in state.groups.values()))
    attempt = next((each for each in live if each.group == 0 or each.leads), None)
    if why := _why_it_cannot_succeed(state):
        yield failure(state, why, state.groups[last.group].log_tail if last else "")
    elif last and state.groups[last.group].live_attempt is last:
        return
    elif attempt and attempt.running:
        yield attempt.stopping("missed-the-end")
    elif attempt:
        return  # it may still be writing the very files that the finale will
    elif ready := [launch for launch in hosts(state) if launch.is_ready]:
        group = state.groups[ready[0].group]
        if not group.live_attempt and may_restart(state, group, now):
            start = ev.AttemptStarted(**ready[0].whose, attempt=group.attempt_count, finale=True)
            start.snapshot = state.snapshot_of(group) or None
            yield start
    elif (own := first.launch) and any(slot.dropped or slot.unfit for slot in own.slots):
        yield retire(own, "requeued", "it lacks a node")
    elif not own and first.launch_count and (spent := _cannot_get_a_job(state)):
        yield failure(state, f"it gets no job: {spent}")
    elif not own and may_restart(state, first, now):
        yield request(state, first, now)
    else:
        yield from stop_excluding_nodes(state, now)


def failure(state: RunState, why: str, log_tail: str = "") -> ev.RunEnding:
    who = state.who_saves
    message = f"training reached step {state.step}, but {who} did not end its script: {why}"
    return ev.RunEnding(outcome="failed", message=message, log_tail=log_tail)


def _cannot_get_a_job(state: RunState) -> str | None:
    first = state.groups[0]
    since_the_end = first.setback and first.setback.at > min(t for _, t in state.finished.values())
    return (first.rejection or spent_budget(state.plan.recovery, first)) if since_the_end else None


def _why_it_cannot_succeed(state: RunState) -> str | None:
    first = state.groups[0].attempt
    if first and first.false_count and first.false_count.where:
        return f"{first.false_count.detail}; {END_BY_THE_STEP}"
    if (last := state.finale) is None:
        return None
    reached = last.offer if last.end_step is None else last.end_step
    if reached is not None and reached < state.step and (last.has_asked or last.stop):
        return f"the final state was not saved, and the script came back at step {reached}"
    if last.has_asked:
        return f"with the final state it wants to train on; {END_BY_THE_STEP}"
    recovery = state.plan.recovery
    limits = (recovery.max_restarts_without_progress, recovery.max_restarts)
    allowed = max(1, min(limit for limit in limits if limit is not None))
    if last.stop and state.failed_finales >= allowed:
        return f"{last.stop.detail}, in the last of {allowed} more tries with the final state"
    return None
