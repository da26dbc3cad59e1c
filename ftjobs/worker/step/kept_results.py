"""Which allreduces of a broken step its survivors can keep."""

from typing import NamedTuple


class Answer(NamedTuple):
    """How far one rank has come with the step's allreduces."""

    # It has the results of the first this many.
    results: int
    # The script has taken the first this many, so their inputs are gone.
    delivered: int
    contributes: bool
    has_voted: bool


def results_to_keep(by_rank: list[list[Answer]]) -> int | None:
    """How many allreduces keep the lost group's share, or None if the step must be dropped.

    The number is the same for all ranks. Otherwise a group's ranks would average over different
    groups, and the weights that they replicate would differ for good.
    """
    if any(all(each.has_voted for each in group) for group in zip(*by_rank, strict=True)):
        return None  # that group may be committing right now
    # A result can only come from the same-numbered rank of another group.
    kept = min(max(each.results for each in peers) for peers in by_rank)
    return None if any(each.delivered > kept for peers in by_rank for each in peers) else kept
