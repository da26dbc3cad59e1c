"""Counters in a TCPStore, by which the ranks in one heal wait for each other."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from torch.distributed import TCPStore

from ftjobs.model.urls import split_host_port
from ftjobs.worker.broken_quorums import BrokenQuorums

T = TypeVar("T")

# Ranks at work send a pulse twice a second, so this much silence means that none is.
SILENCE_SECS = 10
_LONGEST_POLL_SECS = 0.25


def connect(address: str) -> Any:
    return TCPStore(*split_host_port(address), timeout=timedelta(seconds=SILENCE_SECS))


class Board:
    """It never raises. Once its store fails or its quorum is broken, every counter reads 0."""

    def __init__(
        self,
        connect: Callable[[], Any],
        prefix: str,
        broken_quorums: BrokenQuorums,
        quorum_id: int | None,
    ) -> None:
        self._prefix = f"ftjobs/{prefix}"
        self._broken_quorums = broken_quorums
        self._quorum_id = quorum_id
        self._broken = False
        self._held: set[str] = set()
        self._store: Any = self._ask(connect, None)

    def add(self, name: str, amount: int = 1) -> int:
        return self._ask(lambda: int(self._store.add(f"{self._prefix}/{name}", amount)), 0)

    def read(self, name: str) -> int:
        return self.add(name, 0)

    def hold(self, name: str) -> None:
        self._held.add(name)
        self.add(name)

    def holds(self, name: str) -> bool:
        return name in self._held

    def release(self, name: str) -> None:
        if self.holds(name):
            self._held.remove(name)
            self.add(name, -1)

    def pulse(self) -> None:
        self.add("pulse")

    def wait(self, name: str, value: int = 0, on_pulse: Callable[[], None] = lambda: None) -> None:
        """Waits until the counter has this value, or until no rank sends pulses any more."""
        started = heard_at = time.monotonic()
        pulses = 0
        while self.read(name) != value and not self._broken:
            now = time.monotonic()
            if (latest := self.read("pulse")) != pulses:
                pulses, heard_at = latest, now
                on_pulse()
            elif now - heard_at > SILENCE_SECS:
                return
            # A small heal is not held up, and a long one with many members spares the store.
            time.sleep(min(_LONGEST_POLL_SECS, 0.002 + (now - started) / 50))

    def agree(self, name: str, proposal: bool) -> bool:
        """The first proposal stands for everyone."""
        key, text = f"{self._prefix}/{name}", str(proposal)
        return self._ask(lambda: bool(self._store.compare_set(key, "", text) == b"True"), False)

    def _ask(self, call: Callable[[], T], otherwise: T) -> T:
        try:
            if not self._broken:
                return self._broken_quorums.abandonable(self._quorum_id, call, SILENCE_SECS)
        except (OSError, RuntimeError):
            self._broken = True
        return otherwise
