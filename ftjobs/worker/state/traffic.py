"""What the stages of a step see of a heal's connections. With a script's own transport, nothing."""

import contextlib
import ssl
import threading
from collections.abc import Iterator

from ftjobs.network import tls


class Traffic:
    def __init__(self) -> None:
        self.bytes_received = self.cuts = 0
        self._connections: set[ssl.SSLSocket] = set()
        self._lock = threading.Lock()

    def cut(self) -> None:
        with self._lock:
            self.cuts += 1
            for connection in self._connections:
                tls.cut(connection)

    @contextlib.contextmanager
    def carrying(self, connection: ssl.SSLSocket, cuts_before: int) -> Iterator[None]:
        """Closes the connection at its end. `cuts_before` is the count as its heal began."""
        try:
            with self._lock:
                if self.cuts != cuts_before:
                    raise ConnectionAbortedError("ftjobs: this heal was given up")
                self._connections.add(connection)
            yield
        finally:
            with self._lock:
                self._connections.discard(connection)
            connection.close()

    def count(self, size_bytes: int) -> None:
        with self._lock:
            self.bytes_received += size_bytes
