"""When: strikes drawn from a seed, or read from a past run. The run has no say in them."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from ftjobs.model import events as ev
from ftjobs.punisher.mixes import Mix

Distribution = Literal["exponential", "uniform", "fixed"]

# Each has the mean `mtbf`. Independent failures come at exponential intervals.
_INTERVALS: dict[Distribution, Callable[[random.Random, float], float]] = {
    "exponential": lambda rng, mtbf: rng.expovariate(1 / mtbf),
    "uniform": lambda rng, mtbf: rng.uniform(0, 2 * mtbf),
    "fixed": lambda rng, mtbf: mtbf,
}


@dataclass(frozen=True)
class Strike:
    after_secs: float
    kind: ev.FaultKind
    # Decides the targets that are left open.
    seed: int = 0
    # Set only when replaying.
    groups: tuple[int, ...] = ()
    node: int | None = None
    rank: int | None = None
    secs: float | None = None


def draw_strikes(
    mix: Mix, mtbf_secs: float, distribution: Distribution, seed: int | None
) -> Iterator[Strike]:
    rng = random.Random(seed)
    while True:
        (kind,) = rng.choices(list(mix), list(mix.values()))
        yield Strike(_INTERVALS[distribution](rng, mtbf_secs), kind, rng.getrandbits(64))


def recorded_strikes(events: Iterable[ev.Event]) -> list[Strike]:
    """A past run's faults, timed from its first commit. Those injected together stay together."""
    previous_at: float | None = None
    faults = []
    for event in events:
        if previous_at is None and isinstance(event, ev.StepCommitted | ev.FaultInjected):
            previous_at = event.at
        if isinstance(event, ev.FaultInjected):
            faults.append(event)
    strikes = []
    for at, together in itertools.groupby(faults, key=lambda fault: fault.at):
        first, *others = together
        groups = tuple(f.group for f in (first, *others) if f.group is not None and f.group >= 0)
        after_secs = at - (previous_at or at)
        strikes.append(
            Strike(after_secs, first.kind, 0, groups, first.node, first.rank, first.secs)
        )
        previous_at = at
    return strikes
