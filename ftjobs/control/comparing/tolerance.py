"""Tells a difference that rounding explains from one that it does not."""

import functools
import math
from typing import NamedTuple

from ftjobs.model.packing import unpack

_ULPS_IN_A_STEP = 4
_EPSILON, _HALF_EPSILON = 2**-23, 2**-7
# Where few tensors differ, a sum may be off by only so many times a typical rounding error.
_MAX_SPREAD = 8
_SEVERAL = 3


class Entry(NamedTuple):
    bits: int
    total: float
    norm: float
    # A value that passes through 0 keeps the rounding errors of its past.
    peak_norm: float
    size: int
    bytes_each: int
    is_weight: bool
    # It is no shard of a DTensor.
    is_whole: bool
    # A number for its optimizer.
    owner: int


Entries = dict[str, Entry]


@functools.lru_cache(maxsize=8)
def entries_in(packed: str | None) -> Entries:
    return {name: Entry(*each) for name, each in unpack(packed).items()} if packed else {}


def comparable(ours: str | None, theirs: str | None, at_the_end: bool) -> tuple[Entries, Entries]:
    """What both know of. But if one lacks the state of an optimizer that it has, that differs."""
    own, other = entries_in(ours), entries_in(theirs)
    owners = {each.owner for each in own.values()} & {each.owner for each in other.values()}

    def keep(entries: Entries, beside: Entries) -> Entries:
        return {
            name: each
            for name, each in entries.items()
            if name in beside or (each.owner in owners and not (each.is_weight or at_the_end))
        }

    return keep(own, other), keep(other, own)


def with_other_bits(ours: Entries, theirs: Entries) -> list[str]:
    equal = {name for name in ours.keys() & theirs.keys() if ours[name].bits == theirs[name].bits}
    return sorted((ours.keys() | theirs.keys()) - equal)


def beyond_rounding(ours: Entries, theirs: Entries, steps: int) -> list[str]:
    """`steps` have been taken since the two were last known to have the same bits.

    Rounding touches most weights. A difference in only a few is held to the precision of float32.
    """
    names = with_other_bits(ours, theirs)
    weights = {name: each.size for name, each in ours.items() if each.is_weight}
    touched = [weights[name] for name in names if name in weights]
    has_most_values = len(touched) >= _SEVERAL and 2 * sum(touched) >= sum(weights.values())
    is_widespread = has_most_values or 2 * len(touched) >= len(weights)

    def is_rounding(a: Entry, b: Entry) -> bool:
        epsilon = _HALF_EPSILON if is_widespread and a.bytes_each < 4 else _EPSILON
        allowed = _ULPS_IN_A_STEP * epsilon * steps * max(a.peak_norm, b.peak_norm)
        spread = math.sqrt(a.size) if is_widespread else min(math.sqrt(a.size), _MAX_SPREAD)
        is_near = abs(a.norm - b.norm) <= allowed and abs(a.total - b.total) <= allowed * spread
        return is_near and allowed > 0 and a.size == b.size

    return [n for n in names if not (n in ours and n in theirs and is_rounding(ours[n], theirs[n]))]
