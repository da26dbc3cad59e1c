"""The figures that come from the commits: step time, goodput, step efficiency and stalls."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from ftjobs.report.commits import Commits
from ftjobs.report.model import Confidence

MIN_STEP_SAMPLES = 3
_ENOUGH_STEP_SAMPLES = 10
_SAMPLE_BUCKETS = 800
_PAUSE_SECS = 1

Window = tuple[float, float]


class Progress:
    """Gap `i` lies between commits `i` and `i + 1`."""

    def __init__(
        self,
        commits: Commits,
        requested: Sequence[tuple[float, int]],
        incidents: Iterable[Window],
        slowed: Iterable[tuple[Window, float]],
        has_constant_batch: bool,
    ) -> None:
        self._commits = commits
        self._times = np.asarray(commits.times)
        self._steps = np.asarray(commits.steps)
        self._contributors = np.asarray(commits.contributors)
        self._scaled_at = np.maximum.accumulate([at for at, _ in requested])
        self._requested = np.array([count for _, count in requested])
        self._gaps = np.diff(self._times)

        self._step_before = np.concatenate((self._steps[:1] - 1, self._steps[:-1]))
        for next_commit, step in commits.rewinds:
            self._step_before[next_commit : next_commit + 1] = step
        # More than 1 where the history lacks steps.
        self._advance = (self._steps - self._step_before)[1:]

        self._troubled = np.zeros(len(self._gaps), dtype=bool)
        for first, stop in _merged(map(self._gaps_overlapping, incidents)):
            self._troubled[first:stop] = True
        # What a straggler added to each gap.
        self._slowed = np.zeros(len(self._gaps))
        for window, secs in slowed:
            part = self._slowed[slice(*self._gaps_overlapping(window))]
            np.maximum(part, secs, out=part)
        # How many groups were asked for at each commit.
        self._wanted = self._requested[self._scaled_at[1:].searchsorted(self._times, "right")]
        self.step_secs, self.confidence, self.evidence = self._healthy_step()
        # What each commit's step would have taken with nothing wrong, and how many it counts for.
        self._usual = np.full(len(self._times), self.step_secs or 0.0)
        self._shares = self._wanted if has_constant_batch else self._contributors
        if has_constant_batch:
            self._time_each_size_apart()
        self._excess = np.maximum(0, self._gaps - self._advance * self._usual[1:])
        self._excess_before = np.concatenate(([0], np.cumsum(self._excess)))

    def goodput(self) -> float | None:
        if self.step_secs is None:
            return None
        changes = np.clip(self._scaled_at[1:], self._times[0], self._times[-1])
        edges = np.concatenate((self._times[:1], changes, self._times[-1:]))
        group_secs = float(np.dot(np.diff(edges), self._requested))
        return self._kept_group_secs() / group_secs if group_secs else None

    def step_efficiency(self) -> float | None:
        failed = self._commits.failed_rounds
        suspects = np.flatnonzero(np.isin(self._steps, [step for step, _ in failed]))
        committed = {(self._commits.steps[i], self._commits.quorum_ids[i]) for i in suspects}
        attempted = len(self._steps) + len(failed - committed)
        return len(self._steps) / attempted if attempted else None

    def stall(self, window: Window) -> float | None:
        if self.step_secs is None:
            return None
        first, stop = self._gaps_overlapping(window)
        return float(self._excess_before[stop] - self._excess_before[first])

    def total_stall(self) -> float | None:
        """Each gap counts once, however many incidents overlap it."""
        return None if self.step_secs is None else float(self._excess[self._troubled].sum())

    def pauses(self) -> list[tuple[float, int, float]]:
        """Stalls that no incident explains: when each began, the next step, and what it cost."""
        if self.step_secs is None:
            return []
        is_long = self._excess > np.maximum(_PAUSE_SECS, self._gaps - self._excess) + self._slowed
        found = np.flatnonzero(is_long & ~self._troubled).tolist()
        return [(self._times[i], int(self._steps[i + 1]), self._excess[i]) for i in found]

    def cost_of_slowdown(self, window: Window) -> float | None:
        gaps = slice(*self._gaps_overlapping(window))
        cost = np.minimum(self._excess[gaps], self._slowed[gaps] * self._advance[gaps]).sum()
        return None if self.step_secs is None else float(cost)

    def sample(self, stuck_until: float | None) -> list[tuple[float, int, int]]:
        """Few enough commits to draw, without losing a pause or a dip in the contributors.

        While an incident keeps everyone from committing, the contributors are 0.
        """
        count = len(self._times)
        chosen: Iterable[int] = range(count)
        if count > 3 * _SAMPLE_BUCKETS:
            edges = np.linspace(self._times[0], self._times[-1], _SAMPLE_BUCKETS, endpoint=False)
            starts = np.unique(np.searchsorted(self._times, edges)).tolist()
            chosen = sorted(
                index
                for first, stop in zip(starts, [*starts[1:], count], strict=True)
                for index in {first, first + int(self._contributors[first:stop].argmin()), stop - 1}
            )
        commits, step_secs = self._commits, self.step_secs or 0
        stalls = np.flatnonzero(self._troubled & (self._excess > step_secs))
        longest = stalls[np.argsort(self._excess[stalls])[-_SAMPLE_BUCKETS:]].tolist()
        chosen = sorted({*chosen, *(index + 1 for index in longest)})
        points = [(commits.times[i], commits.steps[i], commits.contributors[i]) for i in chosen]
        points += [(commits.times[i] + step_secs, commits.steps[i], 0) for i in longest]
        if count and stuck_until and stuck_until - commits.times[-1] > 2 * step_secs:
            step = commits.steps[-1]
            points += [(commits.times[-1] + step_secs, step, 0), (stuck_until, step, 0)]
        return sorted(points, key=lambda point: point[0])

    def _gaps_overlapping(self, window: Window) -> tuple[int, int]:
        start, end = window
        first = max(0, int(self._times.searchsorted(start, "right")) - 1)
        stop = min(len(self._gaps), int(self._times.searchsorted(end, "left")))
        return first, max(first, stop)

    def _undisturbed(self) -> NDArray[np.bool_]:
        full = self._member_counts() >= self._wanted
        calm = (self._advance == 1) & (np.diff(self._steps) == 1) & (self._slowed == 0)
        undisturbed: NDArray[np.bool_] = full[:-1] & full[1:] & calm & ~self._troubled
        return undisturbed

    def _time_each_size_apart(self) -> None:
        """With a constant batch, a step's time depends on how many groups share it."""
        undisturbed = self._undisturbed()
        for count in set(self._requested):
            gaps = self._gaps[undisturbed & (self._wanted[1:] == count)]
            if len(gaps) >= MIN_STEP_SAMPLES:
                self._usual[self._wanted == count] = np.median(gaps)

    def _healthy_step(self) -> tuple[float | None, Confidence | None, str]:
        """How long a step takes when nothing is wrong, from the best evidence that there is."""
        consecutive = (self._advance == 1) & (np.diff(self._steps) == 1)
        if len(gaps := self._gaps[self._undisturbed()]) >= _ENOUGH_STEP_SAMPLES:
            return float(np.median(gaps)), "high", f"the median of {len(gaps):,} undisturbed steps"
        # A change of quorum holds a heal or a lost step, but the steps after it do not.
        settled = consecutive & (np.diff(np.asarray(self._commits.quorum_ids)) == 0)
        unslowed = np.maximum(0, self._gaps - self._slowed)
        if len(gaps := unslowed[settled]) >= MIN_STEP_SAMPLES:
            less = ", less a straggler's delay" if self._slowed[settled].any() else ""
            evidence = f"the median of {len(gaps):,} steps with no change of quorum{less}"
            enough = len(gaps) >= _ENOUGH_STEP_SAMPLES
            return float(np.median(gaps)), "medium" if enough else "low", evidence
        if len(gaps := unslowed[consecutive]) >= MIN_STEP_SAMPLES:
            evidence = f"the lower quartile of {len(gaps):,} steps, nearly all of them disturbed"
            return float(np.percentile(gaps, 25)), "low", evidence
        return None, None, ""

    def _member_counts(self) -> NDArray[np.int64]:
        counts: NDArray[np.int64] = self._contributors.copy()
        stop = len(counts)
        for first, members in reversed(self._commits.memberships):
            counts[first:stop] = sum(high - low + 1 for low, high in members)
            stop = first
        return counts

    def _kept_group_secs(self) -> float:
        # A step is kept unless some later rewind goes below it.
        ceiling = np.full(len(self._steps), np.iinfo(np.int64).max)
        for next_commit, step in self._commits.rewinds:
            if next_commit:
                ceiling[next_commit - 1] = min(ceiling[next_commit - 1], step)
        ceiling = np.minimum.accumulate(ceiling[::-1])[::-1]
        worth = self._shares * self._usual
        recorded = worth[self._steps <= ceiling][1:]
        # Steps that the history lacks get the smaller of their neighbours' contributors.
        missing = (np.minimum(self._steps - 1, ceiling) - self._step_before)[1:].clip(0)
        guess = np.minimum(worth[:-1], worth[1:])
        return float(recorded.sum() + np.dot(missing, guess))


def _merged(ranges: Iterable[tuple[int, int]]) -> Iterable[tuple[int, int]]:
    """Trim overlaps, so that a thousand long outages cost no more than one."""
    reached = 0
    for first, stop in sorted(ranges):
        if stop > reached:
            yield max(first, reached), stop
            reached = stop
