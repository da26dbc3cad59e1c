"""Sorts the groups by their trained tensors, and finds the side that is wrong."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ftjobs.control.comparing.tolerance import (
    beyond_rounding,
    comparable,
    entries_in,
    with_other_bits,
)
from ftjobs.control.state import RunState
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Fingerprint

# A heal is proven once its group has agreed with the others for this many steps.
_STEPS_TO_PROVE = 10
_MAX_ENTRIES = 100

ByGroup = dict[int, list[Fingerprint]]


@dataclass
class Sides:
    # The groups on one side agree, on every rank.
    groups: list[list[int]] = field(default_factory=list)
    entries: int = 0
    has_last_bits: bool = False


def take_sides(state: RunState, by_group: ByGroup) -> Sides:
    first = next(iter(by_group.values()))
    sides = Sides(entries=len(entries_in(first[0].trained)))
    known: dict[object, list[int]] = {}
    for group, prints in by_group.items():
        if (key := tuple(each.trained for each in prints)) not in known:
            alike = (s for s in sides.groups if not _difference(state, by_group[s[0]], prints))
            if (side := next(alike, None)) is None:
                sides.groups.append(side := [])
            elif not prints[0].is_final:
                sides.has_last_bits |= any(map(_has_other_bits, by_group[side[0]], prints))
            known[key] = side
        known[key].append(group)
    return sides


def blame(state: RunState, by_group: ByGroup, sides: Sides, has_all: bool) -> Iterator[ev.Event]:
    one, other = (by_group[side[0]] for side in sides.groups[:2])
    step, agreed_at = one[0].step, state.verification.agreed_at
    difference = _difference(state, one, other)
    assert difference is not None
    rank, names = difference
    known = entries_in(one[rank].trained) | entries_in(other[rank].trained)
    # Within one step, the weights are more likely the effect than the cause.
    names.sort(key=lambda name: known[name].is_weight)
    # No fault of the hardware changes a learning rate. A schedule that heals leave out does.
    is_schedule = any(name.endswith(".lr") for name in names)
    proven_through = 0 if is_schedule else max(0, agreed_at - _STEPS_TO_PROVE)

    def credit(side: list[int]) -> tuple[float, ...]:
        """Several heals can go wrong alike, and their groups then outvote those that are right."""
        heals = [by_group[group][0].healed_at for group in side]
        proven = sum(at <= proven_through for at in heals)
        return 0 if proven else -min(heals), proven, sum(at < agreed_at for at in heals)

    best, *others = sorted(sides.groups, key=credit, reverse=True)
    suspects = sorted(group for side in others for group in side)
    is_a_tie = credit(best) == credit(others[0])
    if is_a_tie and not has_all:  # the next comparison may have the deciding vote
        return
    has_healed = credit(best)[0] != credit(others[0])[0]
    event = ev.StateDiffered(
        step=step,
        since=min(step - 1, max(agreed_at, min(by_group[g][0].healed_at for g in suspects))),
        rank=rank,
        entries=names[:_MAX_ENTRIES],
        weights_agree=not any(known[name].is_weight for name in names),
        suspects=suspects,
        why="undecided" if is_a_tie else "healed" if has_healed else "outvoted",
    )
    yield event
    if is_a_tie:
        advice = "a third group would tell" if len(by_group) == 2 else "no side has a majority"
        if not agreed_at:
            advice = "they never agreed: do they start alike, and average their gradients?"
        failure = ev.ModelFailed(message=f"{event.detail}; {advice}", step=step)
        failure.entries, failure.weights_agree = event.entries, event.weights_agree
        yield failure


def _has_other_bits(ours: Fingerprint, theirs: Fingerprint) -> bool:
    return bool(with_other_bits(*comparable(ours.trained, theirs.trained, ours.is_final)))


def _difference(
    state: RunState, ours: list[Fingerprint], theirs: list[Fingerprint]
) -> tuple[int, list[str]] | None:
    """The first rank on which two groups differ by more than rounding, and the entries."""
    for a, b in zip(ours, theirs, strict=False):
        if a.trained == b.trained:
            continue
        own, other = comparable(a.trained, b.trained, a.is_final)
        names = beyond_rounding(own, other, state.verification.steps_of_rounding(a.step))
        # After training, one group may cast its model, or put an average of it in its place.
        weights = {name for name, each in own.items() if each.is_weight}
        is_remade = a.is_final and weights.issuperset(names) and 2 * len(names) > len(weights)
        if names and not is_remade:
            return a.rank, names
    return None
