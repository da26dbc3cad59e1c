"""How long each rank on this node has gone without progress."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ftjobs.model.agent_messages import Pace, Vitals
from ftjobs.model.worker_messages import Pulse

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
    pulse: Pulse | None = None
    pulse_at: float = 0.0
    wrote_at: float | None = None
    _sample: tuple[float, int] | None = None

    def note_pulse(self, pulse: Pulse) -> None:
        if self.pulse and self.pulse.saves_in_background != pulse.saves_in_background:
            self._sample = None
        self.pulse, self.pulse_at = pulse, time.monotonic()
        self.active_at = max(self.active_at, self.pulse_at - pulse.idle_secs)

    def state(self, now: float, queueing: bool) -> State:
        """`queueing` says that the group waits for a quorum or heals, so its waits are expected."""
        if self.pulse is None:
            return "queueing" if queueing else "running"
        if now - self.pulse_at > _SILENT_SECS:
            return "silent"
        if not self.pulse.waiting:
            return "running"
        return "queueing" if queueing else "blocked"

    def note_writes(self, now: float) -> None:
        if now - self.active_at < _SAMPLE_SECS:
            self._sample = None
        elif self._sample is None or now - self._sample[0] >= _SAMPLE_SECS:
            with contextlib.suppress(OSError):  # not every kernel counts
                written = self._bytes_written()
                then, before = self._sample or (now, written)
                if written - before > _BUSY_BYTES_PER_SEC * (now - then):
                    self.active_at = self.wrote_at = now
                self._sample = (now, written)

    def _bytes_written(self) -> int:
        """While ftjobs saves the state in a thread, only the script's main thread counts."""
        thread = f"task/{self.pid}" if self.pulse and self.pulse.saves_in_background else ""
        words = Path("/proc", str(self.pid), thread, "io").read_text().split()
        return int(words[words.index("wchar:") + 1])


def summarise(
    attempt: int, ranks: dict[int, RankVitals], queueing: bool, quorum_id: int
) -> Vitals | None:
    if not ranks:
        return None
    now = time.monotonic()
    states = {}
    for number, rank in ranks.items():
        rank.note_writes(now)
        states[number] = rank.state(now, queueing)
    suspicion = {"silent": 0, "running": 1, "blocked": 2, "queueing": 3}
    culprit = min(ranks, key=lambda number: (suspicion[states[number]], ranks[number].active_at))
    writes = (now - rank.wrote_at for rank in ranks.values() if rank.wrote_at is not None)
    return Vitals(
        attempt=attempt,
        rank=culprit,
        idle_secs=now - ranks[culprit].active_at,
        state=states[culprit],
        waiting=any(state in ("blocked", "queueing") for state in states.values()),
        written_secs_ago=min(writes, default=None),
        pace=_pace(ranks, states, now, quorum_id),
    )


def _pace(
    ranks: dict[int, RankVitals], states: dict[int, State], now: float, quorum_id: int
) -> Pace | None:
    pace = Pace(lags={}, silent=[], pause_secs=0, quorum_id=quorum_id)
    for number, rank in ranks.items():
        if rank.pulse is None:
            return None
        pace.pause_secs = max(pace.pause_secs, round(rank.pulse.pause_secs, 3))
        if rank.pulse.busy_secs is not None:
            pace.busy_secs[number] = rank.pulse.busy_secs
        step, queued = rank.pulse.position
        pace.positions[number] = step, queued
        if states[number] == "running":
            pace.lags[number] = round(rank.pulse.lag_secs, 3)
        elif states[number] == "silent":
            pace.lags[number] = round(rank.pulse.lag_secs + now - rank.pulse_at, 3)
            pace.silent.append(number)
    return pace
