"""The state on its way from a source to a healer: measured, and kept off proxies."""

import contextlib
import ctypes
import io
import mmap
import os
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from ftjobs.model import worker_messages as messages
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.hooks import fingerprints, patching
from ftjobs.worker.hooks.doom import DoomedQuorums

_PIECE_BYTES = 4 << 20
_LARGE_BYTES = 1 << 20
_LIBC = ctypes.CDLL(None)
_MADV_POPULATE_WRITE = 23


def over_http(manager: Any) -> bool:
    from torchft.checkpointing import HTTPTransport

    return isinstance(manager._checkpoint_transport, HTTPTransport)


class Transfers:
    def __init__(self, link: AgentLink, doomed: DoomedQuorums) -> None:
        self._link = link
        self._doomed = doomed
        self.bytes_received = 0
        # The inodes of the connections that carry state now, in either direction.
        self.connections: set[int] = set()

    def watch(self, manager: Any) -> None:
        from torchft.checkpointing import http_transport

        patching.require(http_transport, "urllib")
        patching.require(manager, "_quorum_id", "_group_rank")
        self._manager = manager
        patching.wrap(manager._checkpoint_transport, "recv_checkpoint", self._measure)
        # Only in torchft's module, so that the script's own downloads still use the proxy.
        ours = SimpleNamespace(request=SimpleNamespace(urlopen=self._open))
        vars(http_transport)["urllib"] = ours

    def serve_patiently(self, transport: Any) -> None:
        """Lets torchft's HTTP server finish a transfer that moves, however long it takes."""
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

    def _measure(self, receive: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        quorum_id, before, started = self._manager._quorum_id, self.bytes_received, time.monotonic()
        state = receive(*args, **kwargs)
        secs = round(time.monotonic() - started, 6)
        # Other transports' bytes do not pass through here.
        size_bytes = self.bytes_received - before or fingerprints.tensor_bytes(state)
        self._link.send(messages.Fetched(state["torchft"]["step"], quorum_id, size_bytes, secs))
        return state

    @contextlib.contextmanager
    def _open(self, url: str, timeout: float) -> Iterator[io.BufferedReader]:
        quorum_id = self._manager._quorum_id
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def read_into(buffer: memoryview) -> int:
            self._doomed.check(quorum_id)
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
