"""Trouble that stopped no attempt: laggards, stragglers, spikes, pauses and early exits."""

from ftjobs.report.ledger import Ledger, Life
from ftjobs.report.model import Absence, EarlyExit, Pause, Spike, Straggler
from ftjobs.report.progress import Progress, Window


class Anomalies:
    def __init__(self, ledger: Ledger, origin: float, last_at: float) -> None:
        self._ledger, self._origin, self._last_at = ledger, origin, last_at
        self._lives = ledger.all_lives()

    def absences(self) -> list[Absence]:
        found = [
            Absence(
                at_secs=self._secs(lag.left.at),
                group=lag.left.group,
                step=lag.left.step,
                detail=lag.left.detail,
                secs=round((lag.back_at or self._end_of(life)) - lag.left.at, 3),
                came_back=lag.back_at is not None,
            )
            for life in self._lives
            for lag in life.lags
        ]
        return sorted(found, key=lambda each: each.at_secs)

    def slowed(self) -> list[tuple[Window, float]]:
        """When a straggler set the pace, and what it added to each step."""
        return [
            ((each.start, each.end or self._end_of(life)), each.seen.excess_secs)
            for life in self._lives
            for each in life.slowdowns
        ]

    def stragglers(self, progress: Progress) -> list[Straggler]:
        found = []
        for life in self._lives:
            for each in life.slowdowns:
                start, end = max(each.start, life.held_at or 0), each.end or self._end_of(life)
                cost = progress.cost_of_slowdown((start, end))
                straggler = Straggler(
                    at_secs=self._secs(start),
                    group=each.seen.group,
                    host=life.launch.host_of(each.seen.rank),
                    rank=each.seen.rank,
                    slowdown=each.seen.slowdown,
                    secs=round(max(0, end - start), 3),
                    cost_secs=cost and round(cost, 3),
                )
                found.append(straggler)
        return sorted(found, key=lambda each: each.at_secs)

    def spikes(self) -> list[Spike]:
        found = [
            Spike(
                at_secs=self._secs(each.at),
                host=life.launch.host_of(each.rank),
                **each.model_dump(include={"group", "rank", "step", "ratio", "dropped"}),
            )
            for life in self._lives
            for each in life.spikes
        ]
        return sorted(found, key=lambda each: each.at_secs)

    def pauses(self, progress: Progress) -> list[Pause]:
        found = progress.pauses()
        return [Pause(at_secs=self._secs(at), step=n, secs=round(secs, 3)) for at, n, secs in found]

    def early_exits(self) -> list[EarlyExit]:
        return [
            EarlyExit(at_secs=self._secs(each.at), group=each.group, step=each.step)
            for each in self._ledger.left_early
        ]

    def _end_of(self, life: Life) -> float:
        return life.stop.at if life.stop else self._last_at

    def _secs(self, at: float) -> float:
        return round(at - self._origin, 3)
