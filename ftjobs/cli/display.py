"""What an attached runner shows: a live table on a terminal, and plain lines anywhere.

It prints from a thread of its own, so that a blocked terminal cannot hold up a restart.
"""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Callable

from rich.console import Console
from rich.live import Live

from ftjobs.cli.tables import status_table
from ftjobs.history.logs import LogReader
from ftjobs.history.rundir import RunDir
from ftjobs.terminal import printable
from ftjobs.wire.control import RunStatus

_REFRESH_SECS = 0.25
_MAX_ROWS = 12
_MAX_LOG_BYTES_PER_REFRESH = 16_000


class Display:
    def __init__(self, run: RunDir) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False)
        self.is_live = self._console.is_terminal
        self._lines: collections.deque[str] = collections.deque(maxlen=10_000)
        self._status: RunStatus | None = None
        self._shown_at = 0.0
        self._log = LogReader(run, group=0, rank=0)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._print_until_closed, daemon=True)

    def __enter__(self) -> Display:
        collections.deque(self._log.read(at_most_bytes=0), maxlen=0)  # a resumed run's past
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join()

    def say(self, line: str) -> None:
        self._lines.append(line)

    def show(self, status: Callable[[], RunStatus]) -> None:
        if self.is_live and time.monotonic() - self._shown_at > _REFRESH_SECS:
            self._status, self._shown_at = status(), time.monotonic()

    def _print_until_closed(self) -> None:
        live = Live(console=self._console, auto_refresh=False, transient=True)
        with contextlib.suppress(OSError), live if self.is_live else contextlib.nullcontext():
            while not self._closing.wait(_REFRESH_SECS):
                self._print_news(final=False)
                if self._status:
                    live.update(status_table(self._status, _MAX_ROWS), refresh=True)
            self._print_news(final=True)

    def _print_news(self, final: bool) -> None:
        log = self._log.read(final, _MAX_LOG_BYTES_PER_REFRESH)
        lines = [f"[group 0] {printable(line.text)}" for line in log]
        while self._lines:
            lines.append(self._lines.popleft())
        if lines:
            self._console.print("\n".join(lines), soft_wrap=True)
