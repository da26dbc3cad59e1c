"""Staying with a run whose runner is in the cluster, as if it were in this terminal."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from ftjobs import events as ev
from ftjobs.api._run import Run
from ftjobs.cli.display import Display
from ftjobs.errors import UnreachableError
from ftjobs.history.log import HistoryReader
from ftjobs.runner import fold
from ftjobs.runner.hosting import Result
from ftjobs.runner.narration import narrate, printable
from ftjobs.runner.state import RunState
from ftjobs.runner.status import describe

_SHOWN_LOGS = "logs/group-0/*/rank-0.log"
_REFRESH_SECS = 0.3
_RETRY_SECS = 2
_PROGRESS_SECS = 10


def follow(handle: Run, display: Display) -> Result:
    """SIGINT and SIGTERM stop the run. A lost terminal or network leaves it training."""
    story = _Story(handle, display)
    access, stop_sent = handle._access, False
    with _interruptions() as interrupted:
        while not story.state.ended:
            try:
                if interrupted.is_set() and not (stop_sent and handle.status().runner_alive):
                    access.request_stop()
                    stop_sent = True
                access.refresh(logs=_SHOWN_LOGS)
                story.tell()
                if story.state.generation == 0 and not story.state.ended:
                    story.note(access.why_no_runner())
                time.sleep(_REFRESH_SECS if story.state.generation else 1)
            except UnreachableError as error:
                if interrupted.is_set():
                    raise UnreachableError(
                        f"{error}; run `ftjobs stop {handle.id}` later"
                    ) from None
                story.note(f"warning: {error}")
                interrupted.wait(_RETRY_SECS)
    return Result(story.state, interrupted.is_set())


class _Story:
    def __init__(self, handle: Run, display: Display) -> None:
        self._display = display
        self._reader = HistoryReader(handle._dir.history)
        events = self._reader.read()
        header = next(events)
        assert isinstance(header, ev.RunCreated)
        self.state: RunState = fold.replay(header, events)
        self._progress_at = 0.0
        self._last_note = ""

    def tell(self) -> None:
        for event in self._reader.read():
            fold.apply(self.state, event)
            if line := narrate(event) or self._progress(event):
                self._say(event.at, line)
        self._display.show(lambda: describe(self.state, runner_alive=True))

    def note(self, line: str) -> None:
        if line and line != self._last_note:
            self._last_note = line
            self._say(time.time(), printable(line))

    def _progress(self, event: ev.Event) -> str | None:
        is_due = not self._display.is_live and event.at - self._progress_at > _PROGRESS_SECS
        if not (is_due and isinstance(event, ev.StepCommitted)):
            return None
        self._progress_at = event.at
        return f"step {event.step}, {event.contributors} of {self.state.replica_count} groups"

    def _say(self, at: float, line: str) -> None:
        self._display.say(f"{time.strftime('%H:%M:%S', time.localtime(at))} {line}")


@contextlib.contextmanager
def _interruptions() -> Iterator[threading.Event]:
    interrupted = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, lambda *_: interrupted.set()) for number in numbers]
    try:
        yield interrupted
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
