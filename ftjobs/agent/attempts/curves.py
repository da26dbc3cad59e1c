"""Reads numbers such as the loss from rank 0's log, once for each step."""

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


class CurveReader:
    """What a rank has printed by the time that it asks for a quorum is about its last step."""

    def __init__(
        self,
        log: LogReader,
        patterns: dict[str, str],
        report: Callable[[int, dict[str, float | None]], None],
        warn: Callable[[str], None],
    ) -> None:
        self._log, self._patterns, self._report, self._warn = log, dict(patterns), report, warn
        self._step: int | None = None
        # The unread lines include some that are not wanted.
        self._must_skip = False
        self._reported_step = 0
        self._values: defaultdict[str, list[float]] = defaultdict(list)
        self._reading: asyncio.Task[None] | None = None

    def note_round(self, step: int | None) -> None:
        """`step` is None if this group's numbers for the round are not wanted."""
        self._step, self._must_skip = step, self._must_skip or step is None

    def read_soon(self, final: bool = False) -> None:
        if self._patterns and self._step and (not self._reading or self._reading.done()):
            at_most_bytes = 0 if self._must_skip else _MAX_BYTES_PER_STEP
            self._reading = asyncio.create_task(self._read(self._step, at_most_bytes, final))
            self._must_skip = False

    async def close(self) -> None:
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
        stride = 1 << max(0, (step // _POINTS_PER_DOUBLING).bit_length() - 1)
        if self._values and (final or step // stride != self._reported_step // stride):
            self._report(step, {name: _mean(values) for name, values in self._values.items()})
            self._reported_step = step
            self._values.clear()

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
                        self._values[name].append(number)
                except TimeoutError:
                    del self._patterns[name]
                    dropped.append(name)
                except ValueError:
                    continue
        return dropped


def _mean(values: list[float]) -> float | None:
    mean = statistics.mean(values) if all(map(math.isfinite, values)) else None
    return mean and float(f"{mean:.6g}")
