"""Numbers such as the loss, once for each step: from rank 0's log, or from `ftjobs.loop`."""

import asyncio
import contextlib
import math
import statistics
from collections import defaultdict
from collections.abc import Callable

from ftjobs.history.rank_logs import LogReader
from ftjobs.model.terminal import printable

# Every step is kept up to twice this. After that, this many means for each doubling of the step.
_POINTS_PER_DOUBLING = 500
_MAX_BYTES_PER_STEP = 1 << 18
_MAX_LINE_CHARACTERS = 2000
_MATCH_SECS = 0.1
# A line takes a moment to get from the worker to its log.
_SETTLE_SECS = 0.02

_Report = Callable[[int, dict[str, float | None]], None]


class _Means:
    def __init__(self, report: _Report) -> None:
        self.values: defaultdict[str, list[float]] = defaultdict(list)
        self._report, self._reported_step = report, 0

    def report_if_due(self, step: int, final: bool = False) -> None:
        stride = 1 << max(0, (step // _POINTS_PER_DOUBLING).bit_length() - 1)
        if self.values and (final or step // stride != self._reported_step // stride):
            self._report(step, {name: _mean(values) for name, values in self.values.items()})
            self._reported_step = step
            self.values.clear()


class CurveReader:
    """What a rank has printed by the time that it asks for a quorum is about its last step."""

    def __init__(
        self,
        log: LogReader,
        patterns: dict[str, str],
        report: _Report,
        warn: Callable[[str], None],
    ) -> None:
        self._log, self._patterns, self._warn = log, dict(patterns), warn
        self._step: int | None = None
        # The unread lines include some that are not wanted.
        self._must_skip = False
        self._printed, self._logged, self._logged_step = _Means(report), _Means(report), 0
        self._reading: asyncio.Task[None] | None = None

    def note_round(self, step: int | None) -> None:
        """`step` is None if this group's numbers for the round are not wanted."""
        self._step, self._must_skip = step, self._must_skip or step is None

    def note_logged(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._logged.values[name].append(value)
        self._patterns = {n: each for n, each in self._patterns.items() if n not in values}
        self._logged.report_if_due(step)
        self._logged_step = step

    def read_soon(self, final: bool = False) -> None:
        if self._patterns and self._step and (not self._reading or self._reading.done()):
            at_most_bytes = 0 if self._must_skip else _MAX_BYTES_PER_STEP
            self._reading = asyncio.create_task(self._read(self._step, at_most_bytes, final))
            self._must_skip = False

    async def close(self) -> None:
        self._logged.report_if_due(self._logged_step, final=True)
        if self._reading:
            await self._reading
        self.read_soon(final=True)
        self._step = None
        if self._reading:
            await self._reading

    async def _read(self, step: int, at_most_bytes: int, final: bool) -> None:
        await asyncio.sleep(0 if final else _SETTLE_SECS)
        with contextlib.suppress(OSError):
            for name in await asyncio.to_thread(self._scan, at_most_bytes):
                self._warn(f"the pattern of the curve {name} is too slow, so it is dropped")
        self._printed.report_if_due(step, final)

    def _scan(self, at_most_bytes: int) -> list[str]:
        """Returns the curves that it gave up on."""
        # Unlike `re`, it has a timeout and frees the GIL, so no pattern can stop the heartbeats.
        import regex

        dropped = []
        for line in self._log.read(at_most_bytes=at_most_bytes):
            text = printable(line.text[-_MAX_LINE_CHARACTERS:], keep="\t\r")
            for name, pattern in list(self._patterns.items()):
                try:
                    if found := regex.search(pattern, text, timeout=_MATCH_SECS, concurrent=True):
                        number = float((found[1] or "").rstrip(",;"))
                        self._printed.values[name].append(number)
                except TimeoutError:
                    self._patterns.pop(name, None)
                    dropped.append(name)
                except ValueError:
                    continue
        return dropped


def _mean(values: list[float]) -> float | None:
    mean = statistics.mean(values) if all(map(math.isfinite, values)) else None
    return mean and float(f"{mean:.6g}")
