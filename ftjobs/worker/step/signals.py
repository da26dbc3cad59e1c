"""Keeps a scheduler's signal from ending a rank before its state is saved.

Slurm signals every process of a job at once. A rank whose script has no handler waits a moment to
hear that its agent was signalled too. If it was not, the signal has its usual effect.
"""

import contextlib
import ctypes
import os
import signal
import threading
import time
from types import FrameType

_WARNINGS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_AGENTS_WORD_SECS = 0.5


class DeferredSignals:
    def __init__(self) -> None:
        self._received: tuple[int, float] | None = None
        self.agent_leaves = False

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _WARNINGS:
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, self._note)
            os.register_at_fork(after_in_child=self._uninstall)

    def deferred(self) -> list[int]:
        """Those that the script has not taken over since."""
        return [number for number in _WARNINGS if signal.getsignal(number) == self._note]

    def die_if_due(self) -> None:
        """Any thread may call it, which `signal.signal` would not allow."""
        if self._received and not self.agent_leaves:
            number, at = self._received
            if time.monotonic() - at > _AGENTS_WORD_SECS:
                ctypes.CDLL(None).signal(number, None)
                os.kill(os.getpid(), number)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number in self.deferred():  # a script's handler may call the one that it replaced
            self._received = self._received or (number, time.monotonic())

    def _uninstall(self) -> None:
        for number in self.deferred():
            signal.signal(number, signal.SIG_DFL)


def obey_only_the_parent() -> None:
    """For a DataLoader's worker. If it died of a warning, torch would raise in the script."""
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, _WARNINGS)

    def wait() -> None:
        while True:
            with contextlib.suppress(InterruptedError):
                if signal.sigwaitinfo(_WARNINGS).si_pid == parent:
                    os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
