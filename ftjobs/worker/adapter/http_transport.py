"""torchft's HTTP transport, made to count its bytes, avoid proxies and outlast its timeouts."""

import contextlib
import ctypes
import io
import mmap
import os
import threading
import urllib.request
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from torchft.checkpointing import http_transport

from ftjobs.worker.adapter import patching
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.broken_quorums import BrokenQuorums

_PIECE_BYTES = 4 << 20
_LARGE_BYTES = 1 << 20
_LIBC = ctypes.CDLL(None)
_MADV_POPULATE_WRITE = 23


class HttpTransfers:
    def __init__(self, manager: Manager, broken: BrokenQuorums) -> None:
        self._manager, self._broken = manager, broken
        self.bytes_received = 0
        # The inodes of the connections that carry state now, in either direction.
        self.connections: set[int] = set()

    def fetch_without_proxies(self) -> None:
        # Only in torchft's module, so that the script's own downloads still use the proxy.
        ours = SimpleNamespace(request=SimpleNamespace(urlopen=self._open))
        vars(http_transport)["urllib"] = ours

    def serve_patiently(self) -> None:
        """Lets torchft's HTTP server finish a transfer that moves, however long it takes."""
        transport = self._manager.public._checkpoint_transport
        patching.wrap(transport._server.RequestHandlerClass, "handle", self._serve)
        lock = transport._checkpoint_lock._w_lock

        def close_when_served(original: Callable[[], None]) -> None:
            try:
                original()
            except TimeoutError:  # it would kill the source; a transfer that stalls ends by itself
                lock.acquire()

        patching.wrap(transport, "disallow_checkpoint", close_when_served)

    def _serve(self, handle: Callable[[Any], None], handler: Any) -> None:
        def write(data: Any) -> int:
            # With sendall, the timeout would cover a whole tensor and not just a stall.
            whole = rest = memoryview(data).cast("B")
            while rest:
                rest = rest[handler.connection.send(rest) :]
            return len(whole)

        handler.wfile.write = write
        with self._tracked(handler.connection):
            handle(handler)

    @contextlib.contextmanager
    def _open(self, url: str, timeout: float) -> Iterator[io.BufferedReader]:
        quorum_id = self._manager.quorum_id
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def read_into(buffer: memoryview) -> int:
            self._broken.check(quorum_id)
            if not (count := response.readinto(buffer[:_PIECE_BYTES])):
                # torch would only complain that it cannot resize a storage.
                raise ConnectionError("the source closed the connection in the middle of the state")
            self.bytes_received += count
            return int(count)

        with opener.open(url, timeout=timeout) as response, self._tracked(response):
            yield io.BufferedReader(_Stream(read_into))

    @contextlib.contextmanager
    def _tracked(self, connection: Any) -> Iterator[None]:
        inode = os.fstat(connection.fileno()).st_ino
        self.connections.add(inode)
        try:
            yield
        finally:
            self.connections.discard(inode)


class _Stream(io.RawIOBase):
    """On a fast network, the first touch of each page costs more than receiving its bytes.

    So while the front of a large tensor arrives, another thread maps the pages of its back.
    """

    def __init__(self, read_into: Callable[[memoryview], int]) -> None:
        self._read_into = read_into
        self._unfilled = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)
        if len(view) > self._unfilled + _LARGE_BYTES:  # a new tensor, and not the rest of the last
            back = ctypes.addressof(ctypes.c_char.from_buffer(view, len(view) // 2))
            pages = ctypes.c_void_p(back - back % mmap.PAGESIZE), ctypes.c_size_t(len(view) // 2)
            # It changes no byte, and before Linux 5.14 it just fails.
            threading.Thread(target=_LIBC.madvise, args=(*pages, _MADV_POPULATE_WRITE)).start()
        count = self._read_into(view)
        self._unfilled = len(view) - count
        return count
