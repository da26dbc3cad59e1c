"""One run of a check, which goes on only as many steps as it is let."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from ftjobs.api._planning import Plan
from ftjobs.api._run import Run
from ftjobs.control import fold
from ftjobs.control.state import RunState
from ftjobs.history.records import HistoryReader
from ftjobs.model import events as ev
from ftjobs.model import testimony
from ftjobs.model.config import RunConfig

Event = TypeVar("Event", bound=ev.Event)
_POLL_SECS = 0.05


class Trial:
    def __init__(self, config: RunConfig, continues: Run | None = None) -> None:
        self.run = Plan(config, continues=continues).start()
        self._reader = HistoryReader(self.run.directory / "history.jsonl")
        self.state = RunState.new(self._reader.read_from_start()[0])
        self.events: list[ev.Event] = []
        self.allowed = config.recovery.pause_at_step

    def of(self, kind: type[Event], since: int = 0) -> list[Event]:
        """`since` is a place in `events`."""
        return [each for each in self.events[since:] if isinstance(each, kind)]

    def batches(self, group: int, attempt: int) -> list[testimony.Batch]:
        return testimony.records_in(self.run.logs(group, attempt, rank=0), testimony.Batch)

    def set(self, **recovery: Any) -> None:
        self.run.set(recovery=recovery)

    def allow(self, step: int) -> None:
        if step != self.allowed:
            self.allowed = step
            self.set(pause_at_step=step)

    def wait(self, until: Callable[[], object], patience_secs: float) -> bool:
        """False if the run ends or the time does. Time in the scheduler's queue does not count."""
        deadline = time.monotonic() + patience_secs
        while True:
            self.run._access.refresh()
            for event in self._reader.read():
                fold.apply(self.state, event)
                self.events.append(event)
            if until():
                return True
            if self._is_queued():
                deadline = time.monotonic() + patience_secs
            is_late = time.monotonic() > deadline
            if is_late and self.state.generation == 0 and self.run.why_no_runner():
                deadline = time.monotonic() + patience_secs
            elif is_late or self.state.ended:
                return False
            time.sleep(_POLL_SECS)

    def all_are_up(self) -> bool:
        """Each group has a script that has asked for a quorum."""
        attempts = self.state.running_attempts()
        asking = [a for a in attempts.values() if a.has_asked and not a.trouble]
        return len(asking) == self.state.replica_count and not self.state.chooses_a_step

    def _is_queued(self) -> bool:
        launches = (group.launch for group in self.state.trainers())
        return any(each and each.job.running_since is None for each in launches)
