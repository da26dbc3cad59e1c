"""Lets torchft's quorum thread have the script's own thread read or load the state."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

_IDLE_SECS = 0.1


class ScriptThread:
    def __init__(self) -> None:
        # It waits between two steps, inside `start_quorum`.
        self.stands = False
        self.is_on_an_errand = False
        self._errands: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._errands = queue.SimpleQueue()
        self._lock = threading.Lock()

    def run(self, errand: Callable[[], Any]) -> Any:
        outcome: Future[Any] = Future()
        with self._lock:
            if not self.stands:
                raise RuntimeError("ftjobs: the script is not between two steps")
            self._errands.put((outcome, errand))
        return outcome.result()

    @contextlib.contextmanager
    def standing(self) -> Iterator[None]:
        self.stands = True
        try:
            yield
        finally:
            with self._lock:
                self.stands = False
            while not self._errands.empty():
                if left := self._errands.get():
                    left[0].cancel()

    def wait_for(self, quorum: Future[Any], when_idle: Callable[[], None]) -> None:
        if not quorum.done():
            quorum.add_done_callback(lambda _: self._errands.put(None))
        while not quorum.done():
            try:
                errand = self._errands.get(timeout=_IDLE_SECS)
            except queue.Empty:
                errand = None
            if errand:
                self._carry_out(*errand)
            elif not quorum.done():
                when_idle()

    def _carry_out(self, outcome: Future[Any], errand: Callable[[], Any]) -> None:
        self.is_on_an_errand = True
        try:
            outcome.set_result(errand())
        except Exception as error:
            outcome.set_exception(error)
        finally:
            self.is_on_an_errand = False
            outcome.cancel()  # if a signal's handler has raised
