"""Compares the groups' fingerprints. Only the differences go into the history."""

from collections import defaultdict
from collections.abc import Iterator

from ftjobs.control.state import RunState
from ftjobs.model.agent_messages import Fingerprint, to_ranges
from ftjobs.model.events import Split, StateCompared
from ftjobs.model.weights import is_weight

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
    prints = sorted(by_group.values(), key=lambda each: each.group)
    rank, reference = prints[0].rank, prints[0].entries
    differing = {
        name
        for other in prints
        if other.entries is not reference
        for name, _ in reference.items() ^ other.entries.items()
    }
    splits: defaultdict[tuple[tuple[int, ...], ...], list[str]] = defaultdict(list)
    for name in sorted(differing):
        if (rank, name) not in state.diverged:
            by_value = defaultdict(list)
            for each in prints:
                by_value[each.entries.get(name)].append(each.group)
            splits[tuple(map(tuple, by_value.values()))].append(name)
    equal_weights = None
    if differing or state.diverged:
        equal = (n for n in reference if n not in differing and (rank, n) not in state.diverged)
        equal_weights = sum(map(is_weight, equal))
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
        diverged={name: sides[-1][0] for sides, names in splits.items() for name in names},
        splits=[Split(entries=n, sides=[*map(to_ranges, s)]) for s, n in splits.items()] or None,
        equal_weights=equal_weights,
    )
