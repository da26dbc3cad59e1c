"""Once one group has finished, nothing restarts, because it would begin at step 0.

The run ends when the others have finished too. If they go on instead, that group has left early.
"""

from collections.abc import Iterator

from ftjobs.control.launches import Role
from ftjobs.control.policy.failures import retire
from ftjobs.control.state import Group, RunState, Sighting
from ftjobs.model import events as ev
from ftjobs.model.lifecycle import Phase

_WAITING_SECS = 10


def notice_completion(state: RunState, now: float) -> Iterator[ev.Event]:
    for attempt in state.running_attempts().values():
        if len(attempt.completed) == state.plan.nodes:
            yield attempt.stopping("completed")


def end_or_go_on(state: RunState, now: float) -> Iterator[ev.Event]:
    if state.ending or not state.finished:
        return
    if early := [group for group, (step, _) in state.finished.items() if state.step > step]:
        yield from (_left_early(state, group) for group in early)
    elif not (_in_grace(state, now) and any(_may_finish(state, g) for g in state.groups.values())):
        yield success(state)
    else:
        launches = (each for group in state.finished for each in state.groups[group].launches)
        yield from (retire(each, "completed") for each in launches if not each.retired)


def find_the_missed(state: RunState, seen: list[Sighting]) -> list[ev.LeftEarly]:
    """The others may want to go on but get no quorum, because too few of them are left."""
    if state.ending or not state.finished:
        return []
    waits = (each.idle_secs for attempt, each in seen if attempt.holds and each.state == "queueing")
    one_waits = max(waits, default=0) > _WAITING_SECS
    return [_left_early(state, group) for group in state.finished if one_waits]


def success(state: RunState) -> ev.RunEnding:
    return ev.RunEnding(outcome="succeeded", message=_summary(state))


def wind_down(state: RunState, now: float) -> Iterator[ev.Event]:
    if state.ending is None:
        return
    in_grace = not state.grace_over and _in_grace(state, now)
    training = any(g.live_attempt for g in state.groups.values() if g.role is not Role.LIGHTHOUSE)
    for group in state.groups.values():
        # The lighthouse goes last, so that workers can finish their step.
        is_needed = training and group.role is Role.LIGHTHOUSE
        if not (is_needed or (in_grace and _may_finish(state, group))):
            yield from (retire(each, "run-ended") for each in group.launches if not each.retired)
    yield from (retire(spare, "run-ended") for spare in state.idle_spares())
    if not any(state.launches()):
        yield ev.RunEnded()


def _left_early(state: RunState, group: int) -> ev.LeftEarly:
    attempt = state.groups[group].attempt
    assert attempt is not None
    return ev.LeftEarly(group=group, step=state.step if attempt.holds else attempt.last_step)


def _in_grace(state: RunState, now: float) -> bool:
    since = min((at for _, at in state.finished.values()), default=None)
    return since is not None and now - since < state.plan.recovery.finish_grace_secs


def _may_finish(state: RunState, group: Group) -> bool:
    attempt = group.attempt
    if attempt is None or not attempt.running or group.role is Role.LIGHTHOUSE:
        return False
    if state.step == 0:  # it may be about to train
        return True
    if attempt.phase is Phase.BEHIND:  # it may be saving, until it asks for a quorum again
        return attempt.offer is None
    # A member of the last quorum may have healed in it, and not have said so yet.
    in_last_quorum = any(first <= group.number <= last for first, last in state.members)
    return attempt.holds or (in_last_quorum and attempt.has_joined and attempt.offer is None)


def _summary(state: RunState) -> str:
    message = f"training finished at step {state.step}" if state.step else "the script finished"
    given_up = [g for g in state.groups.values() if g.abandoned and g.number < state.replica_count]
    if given_up:
        message += (
            f" on {state.replica_count - len(given_up)} of {state.replica_count} groups; "
            f"group {given_up[0].number} was given up: {given_up[0].abandoned}"
        )
    if away := [n for n, a in state.running_attempts().items() if a.phase is Phase.BEHIND]:
        message += f"; group {away[0]} was left behind, and will not reach the script's end"
    return message
