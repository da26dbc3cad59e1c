"""How long each rank on this node has gone without progress."""

import contextlib
import time
from dataclasses import dataclass
from typing import Literal

import psutil

from ftjobs.model.agent_messages import Vitals

_SILENT_SECS = 2
_SAMPLE_SECS = 0.5
# A checkpoint being written is progress. Logs and heartbeats stay far below this.
_BUSY_BYTES_PER_SEC = 256 << 10

State = Literal["running", "silent", "blocked", "queueing"]


@dataclass
class RankVitals:
    pid: int
    active_at: float
    # None until the hooks report, and for ever under --no-python.
    pulse_at: float | None = None
    waiting: bool = False
    _sample: tuple[float, int] | None = None

    def note_pulse(self, idle_secs: float, waiting: bool) -> None:
        self.pulse_at = time.monotonic()
        self.active_at = max(self.active_at, self.pulse_at - idle_secs)
        self.waiting = waiting

    def state(self, now: float, queueing: bool) -> State:
        """`queueing` says that the group waits for a quorum or heals, so its waits are expected."""
        if self.pulse_at is None:
            return "queueing" if queueing else "running"
        if now - self.pulse_at > _SILENT_SECS:
            return "silent"
        if not self.waiting:
            return "running"
        return "queueing" if queueing else "blocked"

    def note_writes(self, now: float) -> None:
        if now - self.active_at < _SAMPLE_SECS:
            self._sample = None
        elif self._sample is None or now - self._sample[0] >= _SAMPLE_SECS:
            with contextlib.suppress(psutil.Error, AttributeError):  # not every kernel counts
                written = psutil.Process(self.pid).io_counters().write_chars
                then, before = self._sample or (now, written)
                if written - before > _BUSY_BYTES_PER_SEC * (now - then):
                    self.active_at = now
                self._sample = (now, written)


def summarise(attempt: int, ranks: dict[int, RankVitals], queueing: bool) -> Vitals | None:
    if not ranks:
        return None
    now = time.monotonic()
    states = {}
    for number, rank in ranks.items():
        rank.note_writes(now)
        states[number] = rank.state(now, queueing)
    suspicion = {"silent": 0, "running": 1, "blocked": 2, "queueing": 3}
    culprit = min(ranks, key=lambda number: (suspicion[states[number]], ranks[number].active_at))
    return Vitals(
        attempt=attempt,
        rank=culprit,
        idle_secs=now - ranks[culprit].active_at,
        state=states[culprit],
        waiting=any(state in ("blocked", "queueing") for state in states.values()),
    )
