"""Folds all groups' reports of a round into one record, so a history grows with steps alone."""

from collections.abc import Iterator
from typing import Any

from ftjobs.control.state import RunState
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Round
from ftjobs.model.lifecycle import Phase

_REMEMBERED_ROUNDS = 2000


class RoundMerger:
    def __init__(self) -> None:
        # Step to the quorums that committed it, and to those that failed it.
        self._committed: dict[int, set[int]] = {}
        self._failed: dict[int, set[int]] = {}
        self._rollbacks = 0

    def merge(self, state: RunState, report: Round) -> Iterator[ev.Event]:
        """Each event must be applied before the next is asked for."""
        attempt = state.groups[report.group].live_attempt
        if attempt is None or attempt.number != report.attempt:
            return
        if state.rollbacks != self._rollbacks and not state.rolling_back:
            self._rollbacks = state.rollbacks
            self._committed = {s: ids for s, ids in self._committed.items() if s <= state.step}
        step, quorum_id = report.step, report.quorum_id
        which: dict[str, Any] = {"at": report.at, "step": step, "quorum_id": quorum_id}
        if not report.committed:
            if _is_new(self._failed, step, quorum_id) and step >= state.step:
                present = sum(last - first + 1 for first, last in report.members)
                unexplained = report.had_enough_groups or present >= len(state.trainers())
                yield ev.StepFailed(**which, unexplained=unexplained)
            return

        # An old step that this runner never saw comes from an agent's buffer, and is already
        # recorded.
        is_news = step > state.step or quorum_id > state.quorum_id or step in self._committed
        if is_news and _is_new(self._committed, step, quorum_id):
            members = report.members if quorum_id != state.quorum_id else None
            yield ev.StepCommitted(**which, contributors=report.contributors, members=members)
        is_current = quorum_id == state.quorum_id or step >= state.step
        is_known = attempt.holds and attempt.has_committed and attempt.offer is None
        if is_current and (attempt.phase is Phase.BEHIND or not is_known):
            yield ev.StateHeld(at=report.at, **attempt.whose, step=step)


def _is_new(seen: dict[int, set[int]], step: int, quorum_id: int) -> bool:
    quorums = seen.setdefault(step, set())
    is_new = quorum_id not in quorums
    quorums.add(quorum_id)
    if len(seen) > _REMEMBERED_ROUNDS:
        del seen[next(iter(seen))]
    return is_new
