"""Which side is wrong, when groups disagree on an entry of the state."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ftjobs.model.agent_messages import from_ranges
from ftjobs.model.events import GroupRanges


class Lineage(NamedTuple):
    """Of one group's state. One that has never healed has been right from the start."""

    healed_at: float = -math.inf
    # It has agreed with the others in enough comparisons since then.
    proven: bool = True


def find_suspects(
    sides: list[GroupRanges], lineage_of: Callable[[int], Lineage]
) -> tuple[list[int], str]:
    """The groups that are likely to be wrong, and why. A recent heal counts more than a majority.

    Several heals can go wrong in the same way, and their groups then outvote those that are right.
    """
    groups = [sorted(from_ranges(side)) for side in sides]

    def credit(side: list[int]) -> tuple[int, float]:
        lineages = list(map(lineage_of, side))
        return sum(each.proven for each in lineages), -min(each.healed_at for each in lineages)

    best, *others = sorted(groups, key=credit, reverse=True)
    if not others or credit(best) == credit(others[0]):
        return [], ""
    suspects = sorted(group for side in others for group in side)
    all_healed = all(lineage_of(group).healed_at > -credit(best)[1] for group in suspects)
    return suspects, "healed" if all_healed else "outvoted"
