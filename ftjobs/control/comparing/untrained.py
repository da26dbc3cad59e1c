"""Compares the registered entries that no optimizer steps. They may be local by design."""

import functools
from collections import defaultdict

from ftjobs.control.state import RunState
from ftjobs.model.agent_messages import Fingerprint, to_ranges
from ftjobs.model.events import Split, StateCompared
from ftjobs.model.packing import unpack
from ftjobs.model.weights import is_weight


def compare(state: RunState, prints: list[Fingerprint]) -> StateCompared:
    """Of one rank in each of several groups."""
    bits_in = functools.cache(_bits_in)
    rank, reference = prints[0].rank, bits_in(prints[0].untrained)
    known = state.verification.untrained_differences
    differing = {
        name
        for packed in {each.untrained for each in prints} - {prints[0].untrained, None}
        for name, _ in reference.items() ^ bits_in(packed).items()
        if reference
    }
    splits: defaultdict[tuple[tuple[int, ...], ...], list[str]] = defaultdict(list)
    for name in sorted(differing):
        if (rank, name) not in known:
            by_value = defaultdict(list)
            for each in prints:
                by_value[bits_in(each.untrained).get(name)].append(each.group)
            splits[tuple(map(tuple, by_value.values()))].append(name)
    equal_weights = None
    if differing or known:
        equal = (n for n in reference if n not in differing and (rank, n) not in known)
        equal_weights = sum(map(is_weight, equal))
    changed = next((unpack(each.changed) for each in prints if each.changed), None)
    shared = None
    if changed is not None:
        shared = sum(n not in differing and (rank, n) not in known for n in changed)
    return StateCompared(
        step=prints[0].step,
        rank=rank,
        groups=len(prints),
        entries=len(reference),
        shared=shared,
        diverged={name: sides[-1][0] for sides, names in splits.items() for name in names},
        splits=[Split(entries=n, sides=[*map(to_ranges, s)]) for s, n in splits.items()] or None,
        equal_weights=equal_weights,
    )


def _bits_in(packed: str | None) -> dict[str, int]:
    return dict(unpack(packed)) if packed else {}
