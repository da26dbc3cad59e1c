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
from ftjobs.history.rundir import has_ended
from ftjobs.runner import fold
from ftjobs.runner.hosting import Result
from ftjobs.runner.narration import Narrator, stamped
from ftjobs.runner.state import RunState
from ftjobs.runner.status import describe
from ftjobs.terminal import printable

_SHOWN_LOGS = "logs/group-0/*/rank-0.log"
_REFRESH_SECS = 0.3
_RETRY_SECS = 2
_SILENCE_SECS = 3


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
                # A run that never had a runner has no logs, and may have no way to read any.
                never_ran = story.state.generation == 0 and has_ended(handle._dir)
                access.refresh(logs=None if never_ran else _SHOWN_LOGS)
                story.tell()
                if story.is_silent() and not _has_runner_or_awaits_one(handle, story):
                    break
                time.sleep(_REFRESH_SECS)
            except UnreachableError as error:
                story.note(f"warning: {error}")
                story.tell()
                if interrupted.is_set():
                    break
                interrupted.wait(_RETRY_SECS)
    if not story.state.ended:
        raise UnreachableError(f"{handle.id} has not ended; run `ftjobs stop {handle.id}`")
    return Result(story.state, interrupted.is_set())


def _has_runner_or_awaits_one(handle: Run, story: _Story) -> bool:
    status = handle.status()
    if status.runner_alive or status.ended:
        return True
    why = handle._access.why_no_runner()
    story.note(why or "its runner has been deleted")
    return bool(why)


class _Story:
    def __init__(self, handle: Run, display: Display) -> None:
        self._display = display
        self._reader = HistoryReader(handle._dir.history)
        events = self._reader.read()
        header = next(events)
        assert isinstance(header, ev.RunCreated)
        self.state: RunState = fold.replay(header, events)
        self._narrate = Narrator(self.state, display.say, progress=not display.is_live)
        self._heard_at = time.monotonic()
        self._last_note = ""

    def tell(self) -> None:
        for event in self._reader.read():
            fold.apply(self.state, event)
            self._heard_at = time.monotonic()
            self._narrate(event)
        self._display.show(lambda: describe(self.state, runner_alive=True))

    def is_silent(self) -> bool:
        """True once for each stretch with no event."""
        if silent := time.monotonic() - self._heard_at > _SILENCE_SECS:
            self._heard_at = time.monotonic()
        return silent

    def note(self, line: str) -> None:
        if line != self._last_note:
            self._last_note = line
            self._display.say(stamped(time.time(), printable(line)))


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
