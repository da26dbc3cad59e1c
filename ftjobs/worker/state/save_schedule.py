"""When the next regular save is due. It goes by the disk, as any group may have made the last."""

import math
import time
from concurrent import futures

from ftjobs.history.saved_states import Save, SavedStates
from ftjobs.model.background import in_thread
from ftjobs.worker.state.save_writer import STALL_SECS

_MIN_INTERVAL_SECS = 60
# Saves take one part in this many of the time.
_COST_FACTOR = 125
# Most faults are repaired sooner, and then cost no save.
ALONE_SECS = 30
_LOOK_SECS = 0.02


def interval_for(cost_secs: float) -> float:
    return round(max(_MIN_INTERVAL_SECS, _COST_FACTOR * cost_secs), 1)


class SaveSchedule:
    def __init__(self, states: SavedStates) -> None:
        self._states = states
        self._newest: Save | None = None
        # By this clock, which need not agree with the writer's.
        self._saved_at = self._retry_at = -math.inf
        self._look: futures.Future[list[Save]] | None = None
        self._looking_since = 0.0

    def is_due(self, chosen_secs: float | None, alone_since: float | None) -> bool:
        """Raises if the disk does not answer. It never waits for more than a moment."""
        if not self._seems_due(chosen_secs, alone_since):
            return False
        if self._look is None:
            self._look, self._looking_since = in_thread(self._states.usable), time.monotonic()
            futures.wait([self._look], _LOOK_SECS)
        if not self._look.done():
            if time.monotonic() - self._looking_since > STALL_SECS:
                raise TimeoutError(f"{self._states.folder} does not answer")
            return False
        look, self._look = self._look, None
        if (newest := next(iter(look.result()), None)) != self._newest and newest:
            self._newest = newest
            self._saved_at = time.monotonic() - max(0, time.time() - newest.at)
        return self._seems_due(chosen_secs, alone_since)

    def note_failure(self, chosen_secs: float | None, cost_secs: float) -> None:
        wait_secs = max(chosen_secs or _MIN_INTERVAL_SECS, _COST_FACTOR * cost_secs)
        self._retry_at = time.monotonic() + wait_secs

    def _seems_due(self, chosen_secs: float | None, alone_since: float | None) -> bool:
        now = time.monotonic()
        interval = chosen_secs or (self._newest.interval_secs if self._newest else 0)
        is_alone = alone_since is not None and self._saved_at < alone_since < now - ALONE_SECS
        return now >= self._retry_at and (is_alone or now - self._saved_at >= interval)
