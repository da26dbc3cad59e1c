"""A worker's line to its agent: JSON lines on a Unix socket. Its errors never reach the script."""

import contextlib
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable

from ftjobs.model import worker_messages as messages
from ftjobs.worker import threads

PULSE_SECS = 0.25


class AgentLink:
    """Connects on first use, and again in a forked child."""

    def __init__(self, address: str, rank: int) -> None:
        self._address = address
        self._rank = rank
        self._socket: socket.socket | None
        self._forget_connection()
        os.register_at_fork(after_in_child=self._forget_connection)

    def send(self, message: messages.Message) -> None:
        line = messages.encode(self._rank, message)
        with self._lock, contextlib.suppress(OSError):
            self._connected().sendall(line)

    def warn(self, text: str) -> None:
        print(f"ftjobs: {text}", file=sys.stderr)
        self.send(messages.Warned(text))

    def listen(self, handle: Callable[[object], None], pulse: Callable[[], messages.Pulse]) -> None:
        """Takes orders in one thread and sends pulses from another.

        An order can block, as NCCL's abort does, and the rank must not look frozen for that. The
        pulses need the GIL, so they stop for a held GIL as well as for a frozen process.
        """
        threading.Thread(target=self._obey, args=[handle], name="ftjobs", daemon=True).start()
        threading.Thread(target=self._pulse, args=[pulse], name="ftjobs-pulse", daemon=True).start()

    def _obey(self, handle: Callable[[object], None]) -> None:
        with contextlib.suppress(OSError):
            with self._lock:
                connection = self._connected()
            unread = b""
            while (data := connection.recv(1 << 16)) and not threads.exiting.is_set():
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    try:
                        handle(messages.decode(line)[1])
                    except Exception:
                        traceback.print_exc()

    def _pulse(self, pulse: Callable[[], messages.Pulse]) -> None:
        while True:
            self.send(pulse())
            time.sleep(PULSE_SECS)

    def _connected(self) -> socket.socket:
        if self._socket is None:
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(None)  # whatever default the script has set
            connection.connect(f"\0{self._address}")
            self._socket = connection
        return self._socket

    def _forget_connection(self) -> None:
        self._lock = threading.Lock()
        self._socket = None
