"""Times how much of each round a rank works, as opposed to waiting for other groups."""

import collections
import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.adapter.stages import Reduction

_ROUNDS = 9


class Stopwatch:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._began_at: float | None = None
        self._waited_secs = 0.0
        # The CPU runs ahead of a GPU, so there the waits are timed by events in the stream.
        self._gpu_waits: list[tuple[Any, Any]] = []
        self._last_side_wait: list[tuple[Any, Any]] = []
        self._compute_stream: Any = None
        self._recent: collections.deque[float] = collections.deque(maxlen=_ROUNDS)
        self.busy_secs: float | None = None

    def time_the_wait(self, reduction: Reduction) -> None:
        on_gpu = reduction.tensor.is_cuda
        reduction.while_awaited.append(self._waiting_on_the_gpu if on_gpu else self.waiting)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        began_at = time.monotonic()
        try:
            yield
        finally:
            self._waited_secs += time.monotonic() - began_at

    def note_compute_stream(self) -> None:
        if torch.cuda.is_initialized():
            self._compute_stream = torch.cuda.current_stream()

    @contextlib.contextmanager
    def _waiting_on_the_gpu(self) -> Iterator[None]:
        """FSDP2 waits on a side stream while the backward pass goes on.

        Only the last such wait holds the computation up, from when that has got as far.
        """
        stream = torch.cuda.current_stream()
        computing = self._compute_stream or stream
        start = computing.record_event(torch.cuda.Event(enable_timing=True))
        yield
        wait = start, stream.record_event(torch.cuda.Event(enable_timing=True))
        if stream == computing:
            self._gpu_waits.append(wait)
        else:
            self._last_side_wait = [wait]

    def end_round(self, committed: bool) -> None:
        now = time.monotonic()
        if committed and self._began_at is not None and self._manager.had_the_longest_share:
            on_gpu = sum(
                max(0, start.elapsed_time(end))
                for start, end in self._gpu_waits + self._last_side_wait
                if start.query() and end.query()
            )
            self._recent.append(max(0, now - self._began_at - self._waited_secs - on_gpu / 1000))
            if len(self._recent) == _ROUNDS:
                self.busy_secs = round(statistics.median(self._recent), 4)
        self._began_at, self._waited_secs = now, 0.0
        self._gpu_waits, self._last_side_wait = [], []
