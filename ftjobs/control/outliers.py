"""Finds ranks that are far slower than their peers.

A rank's peers are the same-numbered ranks of the other groups. They are measured by the lower
median of all of them, which is never that of a rank that stands out.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from ftjobs.control.attempts import Attempt
from ftjobs.control.state import RunState, Sighting
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Pace

_CHECK_SECS = 1
_SLOW, _BACK_TO_NORMAL = 1.25, 1.15
_MIN_EXCESS_SECS = 0.03
_SLOW_STEPS, _SLOW_SECS = 10, 5
# A rank reports the median of its last rounds, so it was slow for up to this long before it shows.
_UNSEEN_STEPS, _UNSEEN_SECS = 10, 2

# One for each node of each group that trains.
_Paces = list[tuple[Attempt, Pace]]


class Outliers:
    def __init__(self) -> None:
        self._checked_at = 0.0
        # By group and attempt: the time and the step at which it was first seen to be slow.
        self._slow_since: dict[tuple[int, int], tuple[float, int]] = {}

    def check(self, state: RunState, seen: list[Sighting], now: float) -> list[ev.Event]:
        if now - self._checked_at < _CHECK_SECS or state.ending:
            return []
        paces = [(attempt, each.pace) for attempt, each in seen if attempt.holds and each.pace]
        self._checked_at = now
        return list(self._stragglers(state, paces, now))

    def _stragglers(self, state: RunState, paces: _Paces, now: float) -> Iterator[ev.Event]:
        before, self._slow_since = self._slow_since, {}
        for group, (slowdown, excess, rank, attempt) in _slowest_ranks(paces).items():
            known, key = attempt.straggling, (group, attempt.number)
            if known and (slowdown < _BACK_TO_NORMAL or excess < _MIN_EXCESS_SECS / 2):
                yield ev.StragglingEnded(**attempt.whose)
            is_news = not (known and 0.5 < excess / known.excess_secs < 2)
            if is_news and slowdown >= _SLOW and excess >= _MIN_EXCESS_SECS:
                at, step = before.get(key, (now, state.step))
                if now - at < _SLOW_SECS or state.step - step < _SLOW_STEPS:
                    self._slow_since[key] = at, step
                    continue
                unseen_secs = _UNSEEN_STEPS * (now - at) / (state.step - step) + _UNSEEN_SECS
                yield ev.Straggling(
                    **attempt.whose,
                    rank=rank,
                    slowdown=round(slowdown, 2),
                    excess_secs=round(excess, 4),
                    since_secs=round(now - at + unseen_secs, 3),
                )


def _slowest_ranks(paces: _Paces) -> dict[int, tuple[float, float, int, Attempt]]:
    """By group: how many times slower than its peers, and by how many seconds, and which rank."""
    by_rank = defaultdict(list)
    for _, pace in paces:
        for rank, secs in pace.busy_secs.items():
            by_rank[rank].append(secs)
    usual = {rank: statistics.median_low(each) for rank, each in by_rank.items() if each[1:]}
    slowest: dict[int, tuple[float, float, int, Attempt]] = {}
    for attempt, pace in paces:
        for rank, secs in pace.busy_secs.items():
            if usual.get(rank) and secs / usual[rank] > slowest.get(attempt.group, [-1])[0]:
                slowest[attempt.group] = (secs / usual[rank], secs - usual[rank], rank, attempt)
    return slowest
