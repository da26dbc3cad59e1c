"""The one place where the state changes: an event is applied, written and announced."""

from collections.abc import Callable

from ftjobs.control import fold, policy
from ftjobs.control.state import RunState
from ftjobs.model.events import Event, Notice

Listener = Callable[[Event], None]

_MAX_NOTICES = 200


class Journal:
    def __init__(self, state: RunState, write: Listener, now: Callable[[], float]) -> None:
        self.state = state
        self.now = now
        self.listeners: list[Listener] = []
        self._write = write
        self._notices: set[str] = set()

    def record(self, event: Event) -> bool:
        """Applies, writes and announces the event. Returns False if it came too late to matter."""
        if isinstance(event, Notice):
            if event.message in self._notices or len(self._notices) >= _MAX_NOTICES:
                return False  # every rank of every attempt would say it again
            self._notices.add(event.message)
        event.at = event.at or self.now()
        if not fold.apply(self.state, event):
            return False
        self._write(event)
        for listener in self.listeners:
            listener(event)
        return True

    def decide(self) -> None:
        while decisions := policy.decide(self.state, self.now()):
            for decision in decisions:
                self.record(decision)
