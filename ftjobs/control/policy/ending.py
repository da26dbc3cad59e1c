"""Once one group has finished, training is over. A group started later would begin at step 0."""

from collections.abc import Iterator

from ftjobs.control.policy.failures import retire
from ftjobs.control.state import Group, RunState
from ftjobs.model import events as ev


def notice_completion(state: RunState, now: float) -> Iterator[ev.Event]:
    for group in state.groups.values():
        attempt = group.attempt
        if attempt and attempt.stopping is None and len(attempt.completed) == state.plan.nodes:
            yield ev.AttemptStopping(group=group.number, attempt=attempt.number, cause="completed")
            if state.ending is None:
                yield ev.RunEnding(outcome="succeeded", message=_summary(state))
            return


def wind_down(state: RunState, now: float) -> Iterator[ev.Event]:
    if state.ending is None:
        return
    grace_secs = state.plan.recovery.finish_grace_secs
    in_grace = not state.grace_over and now - state.ending.at < grace_secs
    training = any(g.live_attempt for g in state.groups.values() if g.number != ev.LIGHTHOUSE)
    for group in state.groups.values():
        # The lighthouse goes last, so that workers can finish their step.
        spared = (
            training if group.number == ev.LIGHTHOUSE else in_grace and _may_finish(state, group)
        )
        if not spared:
            yield from (retire(each, "run-ended") for each in group.launches if not each.retired)
    if not any(state.launches()):
        yield ev.RunEnded()


def _may_finish(state: RunState, group: Group) -> bool:
    attempt = group.attempt
    if attempt is None or not attempt.running:
        return False
    if attempt.is_away:  # it may be saving a checkpoint, until it asks for a quorum again
        return attempt.offer is None
    # A member of the last quorum may have healed in it, and not have said so yet.
    in_last_quorum = any(first <= group.number <= last for first, last in state.members)
    return attempt.holds or (in_last_quorum and attempt.joined and attempt.offer is None)


def _summary(state: RunState) -> str:
    message = f"training finished at step {state.step}" if state.step else "the script finished"
    given_up = [g for g in state.groups.values() if g.abandoned and g.number < state.replica_count]
    if given_up:
        message += (
            f" on {state.replica_count - len(given_up)} of {state.replica_count} groups; "
            f"group {given_up[0].number} was given up: {given_up[0].abandoned}"
        )
    if away := [g for g in state.groups.values() if g.live_attempt and g.live_attempt.is_away]:
        message += f"; group {away[0].number} was left behind, and will not reach the script's end"
    return message
