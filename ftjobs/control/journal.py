"""The one place where the state changes: an event is applied, written and announced."""

from collections.abc import Callable, Iterable

from ftjobs.control import fold, policy
from ftjobs.control.state import RunState
from ftjobs.model.events import Event, JobEnded, Notice, RunEnding

Listener = Callable[[Event], None]

_MAX_NOTICES_AN_HOUR = 200


class Journal:
    def __init__(self, state: RunState, write: Listener, now: Callable[[], float]) -> None:
        self.state = state
        self.now = now
        self.listeners: list[Listener] = []
        self._write = write
        self._noticed_at: dict[str, float] = {}

    def record(self, event: Event) -> bool:
        """Applies, writes and announces the event. Returns False if it came too late to matter."""
        if self.state.ended:  # clients know an ended run by its history's last record
            return False
        if isinstance(event, Notice) and not self._is_news(event.message):
            return False
        event.at = event.at or self.now()
        if not fold.apply(self.state, event):
            return False
        self._write(event)
        for listener in self.listeners:
            listener(event)
        return True

    def record_all(self, events: Iterable[Event]) -> None:
        for event in events:
            self.record(event)

    def notice(self, message: str) -> bool:
        return self.record(Notice(message=message))

    def decide(self) -> None:
        while decisions := policy.decide(self.state, self.now()):
            self.record_all(decisions)

    def _is_news(self, message: str) -> bool:
        """Every rank of every attempt would say the same, so a notice comes once an hour."""
        now, recent = self.now(), self._noticed_at
        while recent and now - recent[oldest := next(iter(recent))] > 3600:
            del recent[oldest]
        is_news = message not in recent and len(recent) < _MAX_NOTICES_AN_HOUR
        if is_news:
            recent[message] = now
        return is_news


def closing_records(state: RunState, ending: RunEnding, now: float) -> list[Event]:
    """What a runner would record on finding that every job is gone."""
    records: list[Event] = []
    journal = Journal(state, records.append, lambda: now)
    journal.record(ending.model_copy())
    journal.decide()
    journal.record_all([JobEnded(**each.whose, cause="run-ended") for each in state.launches()])
    journal.decide()
    return records
