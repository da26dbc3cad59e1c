"""Compares the groups' fingerprints. Only the differences go into the history."""

from collections import Counter
from collections.abc import Iterator

from ftjobs.control.state import RunState
from ftjobs.model.agent_messages import Fingerprint
from ftjobs.model.events import StateCompared

# A member that failed the commit, or died, never sends its fingerprint.
_WAIT_SECS = 5


class Comparer:
    def __init__(self) -> None:
        # By rank, then by step, then by group.
        self._waiting: dict[int, dict[int, dict[int, Fingerprint]]] = {}

    def add(self, state: RunState, fingerprint: Fingerprint) -> Iterator[StateCompared]:
        steps = self._waiting.setdefault(fingerprint.rank, {})
        by_group = steps.setdefault(fingerprint.step, {})
        if by_group and (first := next(iter(by_group.values()))).entries == fingerprint.entries:
            fingerprint.entries = first.entries  # one copy serves a thousand groups
        by_group[fingerprint.group] = fingerprint
        if len(by_group) >= max(2, sum(last - first + 1 for first, last in state.members)):
            for step in sorted(step for step in steps if step <= fingerprint.step):
                yield from _compare(state, steps.pop(step))

    def flush(self, state: RunState, now: float) -> Iterator[StateCompared]:
        for steps in self._waiting.values():
            for step in sorted(steps):
                overdue = now - next(iter(steps[step].values())).at > _WAIT_SECS
                if overdue or state.rolling_back:
                    yield from _compare(state, steps.pop(step))


def _compare(state: RunState, by_group: dict[int, Fingerprint]) -> Iterator[StateCompared]:
    if len(by_group) < 2:
        return
    # In a tie the odd one out is the attempt that has restarted most: it is the one that healed.
    prints = sorted(by_group.values(), key=lambda each: (each.attempt, each.group))
    rank, reference = prints[0].rank, prints[0].entries
    differing = {
        name
        for other in prints
        if other.entries is not reference
        for name, _ in reference.items() ^ other.entries.items()
    }
    diverged = {}
    for name in sorted(differing):
        if (rank, name) not in state.diverged:
            counts = Counter(each.entries.get(name) for each in prints)
            odd = min(reversed(prints), key=lambda each: counts[each.entries.get(name)])
            diverged[name] = odd.group
    trained = next((each.trained for each in prints if each.trained is not None), None)
    shared = None
    if trained is not None:
        shared = sum(n not in differing and (rank, n) not in state.diverged for n in trained)
    yield StateCompared(
        at=max(each.at for each in prints),
        step=prints[0].step,
        rank=rank,
        groups=len(prints),
        entries=len(reference),
        shared=shared,
        diverged=diverged,
    )
