"""Once one group has finished, no group trains again, unless that one turns out to be early.

The run succeeds when the others have finished too, and the one that saves the model has run the
script's end.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

from ftjobs.control.attempts import Attempt
from ftjobs.control.launches import Role
from ftjobs.control.policy import finale, repairs, unfit_scripts
from ftjobs.control.policy.failures import retire
from ftjobs.control.state import RunState, Sighting
from ftjobs.model import events as ev
from ftjobs.model.lifecycle import Phase

_WAITING_SECS = 10
# A script that saves in parts pauses between them.
_WRITING_SECS = 30


def notice_completion(state: RunState, now: float) -> Iterator[ev.Event]:
    for attempt in state.running_attempts().values():
        if len(attempt.completed) == state.plan.nodes:
            yield attempt.stopping("completed")


def end_or_go_on(state: RunState, now: float) -> Iterator[ev.Event]:
    if state.ending or not state.finished:
        return
    if early := [group for group, (step, _) in state.finished.items() if state.step > step]:
        yield from (_left_early(state, group) for group in early)
        return
    needed = [] if state.has_run_its_end else finale.hosts(state)
    launches = (each for group in state.finished for each in state.groups[group].launches)
    if spent := [e for e in launches if not (e.retired or any(e is each for each in needed))]:
        yield from (retire(each, "completed") for each in spent)
    elif not any(_may_finish(state, each) for each in state.running_attempts().values()):
        if failure := unfit_scripts.without_torchft(state):
            yield failure
        elif state.has_run_its_end:
            yield from (*repairs.doubt_the_last_save(state), success(state))
        else:
            yield from finale.hold(state, now)


class Grace:
    """Finds who has not finished `finish_grace_secs` after the first, and no longer writes."""

    def __init__(self, blind_until: float = -math.inf) -> None:
        """A runner that takes over cannot know who wrote before it began."""
        # By group. It is kept here because a rank that exits after its save is no longer seen.
        self._wrote_at = defaultdict[int, float](lambda: blind_until)

    def check(self, state: RunState, seen: list[Sighting], now: float) -> Iterator[ev.Event]:
        if state.ending or not state.finished:
            return
        for attempt, vitals in seen:
            if vitals.written_secs_ago is not None:
                at = now - vitals.written_secs_ago
                self._wrote_at[attempt.group] = max(at, self._wrote_at[attempt.group])
        grace_secs = state.plan.recovery.finish_grace_secs
        if all(now - at < grace_secs for _, at in state.finished.values()):
            return
        for attempt in state.running_attempts().values():
            is_writing = now - self._wrote_at[attempt.group] < _WRITING_SECS
            if is_writing or not _may_finish(state, attempt):
                continue
            if attempt.saves_the_model:
                why = f"it still ran {grace_secs:g} s after another group had finished, and wrote"
                yield finale.failure(state, f"{why} nothing; see recovery.finish_grace_secs")
                return
            yield attempt.stopping("run-ended")


def find_the_missed(state: RunState, seen: list[Sighting]) -> list[ev.Event]:
    """The others may want to go on but get no quorum: too few are left, or their count is false."""
    if state.ending or not state.finished or state.finale:
        return []
    if state.would_overtrain:
        busy = {attempt.group for attempt, each in seen if each.state != "queueing"}
        asking = {a.group: a for a, _ in seen if a.false_count and a.group not in busy}
        return [attempt.stopping("missed-the-end") for attempt in asking.values()]
    waits = (each.idle_secs for attempt, each in seen if attempt.holds and each.state == "queueing")
    one_waits = max(waits, default=0) > _WAITING_SECS
    return [_left_early(state, group) for group in state.finished if one_waits]


def success(state: RunState) -> ev.RunEnding:
    return ev.RunEnding(outcome="succeeded", message=_summary(state))


def wind_down(state: RunState, now: float) -> Iterator[ev.Event]:
    if state.ending is None:
        return
    training = any(g.live_attempt for g in state.groups.values() if g.role is not Role.LIGHTHOUSE)
    for group in state.groups.values():
        # The lighthouse goes last, so that workers can finish their step.
        if not (training and group.role is Role.LIGHTHOUSE):
            yield from (retire(each, "run-ended") for each in group.launches if not each.retired)
    yield from (retire(spare, "run-ended") for spare in state.idle_spares())
    if not any(state.launches()):
        yield ev.RunEnded()


def _left_early(state: RunState, group: int) -> ev.LeftEarly:
    attempt = state.groups[group].attempt
    assert attempt is not None
    return ev.LeftEarly(group=group, step=state.step if attempt.holds else attempt.last_step)


def _may_finish(state: RunState, attempt: Attempt) -> bool:
    if attempt.launch.role is Role.LIGHTHOUSE or attempt.is_finale:
        return False
    if state.step == 0:  # it may be about to train
        return True
    if attempt.phase is Phase.BEHIND:  # it may be saving, until it asks for a quorum again
        return attempt.offer is None
    # A member of the last quorum may have healed in it, and not have said so yet.
    in_last_quorum = any(first <= attempt.group <= last for first, last in state.members)
    is_member = in_last_quorum and attempt.has_joined and attempt.offer is None
    # After the loss of every group, all load the final state and go straight to the end.
    return attempt.holds or is_member or not (attempt.will_heal or attempt.has_asked)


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
