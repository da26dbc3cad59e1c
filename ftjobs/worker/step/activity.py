"""Whether a rank works, waits for others or does nothing."""

import collections
import contextlib
import math
import time
from collections.abc import Iterator

from ftjobs.model import worker_messages as messages
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.adapter.stages import Reduction


class Activity:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._waits = 0
        self._last_active = time.monotonic()
        self._stuck_after = math.inf
        self._joined_at = 0.0
        self._is_excused = False
        # The longest of this round, and of each of the two before it.
        self._pauses = collections.deque([0.0], maxlen=3)
        self._queued_on_gpu = 0

    def pulse(self) -> messages.Pulse:
        now = time.monotonic()
        waiting = self._waits > 0 and now < self._stuck_after
        busy_since = max(self._last_active, self._joined_at)
        is_excused = self._is_excused or self._manager.leads_between_steps
        lag = 0 if waiting or is_excused else max(0, now - busy_since)
        position = self._manager.public.current_step(), self._queued_on_gpu
        pause = max(list(self._pauses))
        return messages.Pulse(now - self._last_active, waiting, lag, pause, position=position)

    def count_on_gpu(self, reduction: Reduction) -> None:
        self._queued_on_gpu += reduction.tensor.is_cuda

    def end_round(self, committed: bool) -> None:
        self._pauses.append(0.0)
        self._queued_on_gpu = 0

    @contextlib.contextmanager
    def joining(self) -> Iterator[None]:
        """While its quorum or a heal is under way, a rank holds nobody up by being busy."""
        self._joined_at = math.inf
        try:
            yield
        finally:
            self._joined_at = time.monotonic()

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        """While it saves its state, a rank is no laggard. It can still be found to hang."""
        self.touch()
        self._is_excused = True
        try:
            yield
        finally:
            self._is_excused, self._last_active = False, time.monotonic()

    @contextlib.contextmanager
    def waiting_for_the_gpu(self) -> Iterator[None]:
        """torchft aborts a collective between groups at its timeout.

        So a GPU that is still busy after that is stuck inside this group, and waits for no other.
        """
        timeout = self._manager.group.timeout or self._manager.timeout
        self._stuck_after = time.monotonic() + timeout.total_seconds()
        try:
            yield
        finally:
            self._stuck_after = math.inf

    @contextlib.contextmanager
    def in_torchft(self) -> Iterator[None]:
        self._waits += 1
        self.touch()
        try:
            yield
        finally:
            self._waits -= 1
            self.touch()

    def touch(self) -> None:
        now = time.monotonic()
        self._pauses[-1] = max(self._pauses[-1], now - self._last_active)
        self._last_active = now
