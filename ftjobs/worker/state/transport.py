"""Carries a heal between two ranks of one run, over TLS, in several streams.

Both ends prove the run's identity in the handshake, before anything is sent or parsed. The state
travels as `encoding` has it. The first stream brings the head, and each brings one stretch of the
tensors' data, straight into the healer's new tensors.
"""

import contextlib
import ctypes
import functools
import io
import mmap
import os
import socket
import ssl
import struct
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from dataclasses import replace
from datetime import timedelta
from typing import Any

from torchft.checkpointing import CheckpointTransport

from ftjobs.model import urls
from ftjobs.model.background import in_thread
from ftjobs.network import bulk, tls
from ftjobs.worker import threads
from ftjobs.worker.state import encoding
from ftjobs.worker.state.encoding import Encoded
from ftjobs.worker.state.traffic import Traffic

# The step, and the stream's number.
_REQUEST = struct.Struct("!QQ")
# For the first stream: the size of the head and of it all, and the number of streams.
_ANSWER = struct.Struct("!QQQ")
_MAX_STREAMS = 4
_BYTES_FOR_A_STREAM = 32 << 20
_REST_SECS = 0.005

_LIBC = ctypes.CDLL(None)
_MADV_POPULATE_WRITE = 23


class PrivateTransport(CheckpointTransport[dict[str, Any]]):
    """A timeout limits a stall, and not a whole transfer."""

    is_ftjobs = True

    def __init__(self, host: str, identity: str, traffic: Traffic) -> None:
        self._identity, self._traffic = identity, traffic
        self._listener = tls.listen(host)
        self._address = urls.join_host_port(host, self._listener.getsockname()[1])
        self._offer: _Offer | None = None
        self._closing = threading.Lock()

    def metadata(self) -> str:
        return self._address

    def send_checkpoint(
        self, dst_ranks: list[int], step: int, state_dict: dict[str, Any], timeout: timedelta
    ) -> None:
        self.disallow_checkpoint()
        state = encoding.encode(state_dict["torchft"], state_dict["user"], for_a_peer=True)
        # A GPU's tensors are copied at once, so that no sender has to mind its streams.
        state = replace(state, tensors=[tensor.cpu() for tensor in state.tensors])
        context = tls.context(self._identity, ssl.PROTOCOL_TLS_SERVER)
        offer = _Offer(state, step, len(dst_ranks), timeout, self._traffic)
        offer.open(self._listener, context)
        self._offer = offer

    def disallow_checkpoint(self) -> None:
        """Returns once nothing reads the state any more, so the optimizer may change it."""
        with self._closing:
            if offer := self._offer:
                self._offer = None
                offer.close()

    def recv_checkpoint(
        self, src_rank: int, metadata: str, step: int, timeout: timedelta
    ) -> dict[str, Any]:
        context = tls.context(self._identity, ssl.PROTOCOL_TLS_CLIENT)
        source, traffic, cuts = urls.split_host_port(metadata), self._traffic, self._traffic.cuts

        def ask(stream: int) -> ssl.SSLSocket:
            connection = tls.connect(context, source, timeout.total_seconds())
            opened.enter_context(traffic.carrying(connection, cuts))
            connection.sendall(_REQUEST.pack(step, stream))
            return connection

        def fill(stream: int) -> None:
            rooms = map(_map_ahead, _stretch(state, stream, streams))
            bulk.receive(connections[stream], rooms, traffic.count)

        with contextlib.ExitStack() as opened:
            head_bytes, size_bytes, streams = _ANSWER.unpack(
                bulk.read(first := ask(0), _ANSWER.size)
            )
            state, _ = encoding.blank(io.BytesIO(bulk.read(first, head_bytes)), size_bytes)
            traffic.count(head_bytes)
            connections = [first, *map(ask, range(1, streams))]
            others = [in_thread(functools.partial(fill, stream)) for stream in range(1, streams)]
            try:
                fill(0)
                for other in others:
                    other.result()
            finally:
                for connection in connections:
                    tls.cut(connection)
                futures.wait(others)
        return {"torchft": state.counters, "user": state.decode()}

    def shutdown(self, wait: bool = True) -> None:
        self._traffic.cut()
        self.disallow_checkpoint()
        self._listener.close()


class _Offer:
    """One state, for as long as healers may fetch it. At other times, nobody answers a call."""

    def __init__(
        self, state: Encoded, step: int, healers: int, timeout: timedelta, traffic: Traffic
    ) -> None:
        self._state, self._step, self._timeout = state, step, timeout
        self._traffic, self._cuts = traffic, traffic.cuts
        wanted = 1 + state.data_bytes // _BYTES_FOR_A_STREAM
        self._streams = min(wanted, _MAX_STREAMS, max(2, len(os.sched_getaffinity(0))))
        self._streams_due = healers * self._streams
        self._senders: list[threading.Thread] = []
        self._end = os.eventfd(0)

    def open(self, listener: socket.socket, context: ssl.SSLContext) -> None:
        def take_calls() -> None:
            for caller in tls.admit(listener, context, until_readable=self._end):
                if caller:
                    self._senders.append(threads.start(self._send, caller))
                elif len(self._senders) >= self._streams_due:
                    time.sleep(_REST_SECS)  # a flood is to take no time from the senders

        self._taking_calls = in_thread(take_calls)

    def close(self) -> None:
        os.eventfd_write(self._end, 1)
        self._taking_calls.result()
        os.close(self._end)
        for sender in self._senders:
            sender.join()

    def _send(self, caller: ssl.SSLSocket) -> None:
        caller.settimeout(self._timeout.total_seconds())
        # The healer reports a transfer that fails.
        with contextlib.suppress(OSError), self._traffic.carrying(caller, self._cuts):
            step, stream = _REQUEST.unpack(bulk.read(caller, _REQUEST.size))
            if step != self._step:
                return
            if stream == 0:
                head = self._state.head()
                size_bytes = len(head) + self._state.data_bytes
                caller.sendall(_ANSWER.pack(len(head), size_bytes, self._streams) + head)
            bulk.send(caller, _stretch(self._state, stream, self._streams))


def _stretch(state: Encoded, stream: int, streams: int) -> Iterator[memoryview]:
    """That stream's share of the tensors' data."""
    start, stop = (state.data_bytes * number // streams for number in (stream, stream + 1))
    for tensor in state.tensors:
        if start < (size_bytes := tensor.nbytes) and stop > 0:
            yield from encoding.data_of(tensor, max(0, start), min(size_bytes, stop))
        start, stop = start - size_bytes, stop - size_bytes


def _map_ahead(room: memoryview) -> memoryview:
    """On a fast network, faulting each page in by itself costs more than receiving its bytes.

    It changes no byte, and before Linux 5.14 it just fails. Huge pages are left to the system: on a
    virtual machine, asking for them halved the speed of a real heal.
    """
    address = ctypes.addressof(ctypes.c_char.from_buffer(room))
    before = address % mmap.PAGESIZE
    pages = ctypes.c_void_p(address - before), ctypes.c_size_t(before + len(room))
    _LIBC.madvise(*pages, _MADV_POPULATE_WRITE)
    return room
