"""The socket on which one attempt's workers and services reach the agent."""

import asyncio
import contextlib
import os
import secrets
import socket
import struct
from collections.abc import Callable
from typing import Any

from ftjobs.model import worker_messages as messages

_MAX_LINE_BYTES = 8 << 20


class WorkerLinks:
    def __init__(self, handle: Callable[[int, object], None]) -> None:
        # Abstract, so that a killed agent leaves no file behind.
        self.address = f"ftjobs-{secrets.token_hex(16)}"
        self._handle = handle
        self._server: asyncio.Server | None = None
        self._hooked: dict[int, asyncio.StreamWriter] = {}
        self._readers: set[asyncio.Task[Any]] = set()

    async def start(self) -> None:
        path = f"\0{self.address}"
        self._server = await asyncio.start_unix_server(self._serve, path, limit=_MAX_LINE_BYTES)

    def send(self, rank: int, message: messages.Message) -> bool:
        """Returns False if the rank has no hooks, and so cannot take messages."""
        writer = self._hooked.get(rank)
        if writer:
            writer.write(messages.encode(rank, message))
        return writer is not None

    def broadcast(self, message: messages.Message) -> None:
        for rank in self._hooked:
            self.send(rank, message)

    async def drain(self) -> None:
        """Once the workers are gone, reads the last of what they sent."""
        if self._readers:
            await asyncio.wait(self._readers, timeout=1)

    def close(self) -> None:
        if self._server:
            self._server.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        assert task is not None
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while _is_same_user(writer):
                try:
                    # A line without an end is the last of a worker that was killed as it wrote.
                    if not (line := await reader.readline()).endswith(b"\n"):
                        break
                    rank, message = messages.decode(line)
                    if isinstance(message, messages.Hooked):
                        self._hooked[rank] = writer
                        self._readers.add(task)
                    self._handle(rank, message)
                except ValueError as error:
                    self._handle(0, messages.Warned(f"a worker's message was dropped: {error}"))
        self._hooked = {rank: other for rank, other in self._hooked.items() if other is not writer}


def _is_same_user(writer: asyncio.StreamWriter) -> bool:
    """Checks the peer's user, because an abstract socket has no file permissions."""
    connection = writer.get_extra_info("socket")
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())
