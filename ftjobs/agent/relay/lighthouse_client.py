"""The relay's line to the lighthouse, which follows it when it is replaced."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

import grpc

from ftjobs.model.background import Tasks
from ftjobs.network import lighthouse, rpc

HEARTBEAT_PATIENCE_SECS = 1
_VOUCH_SECS = 3
_VOUCH_GAP_SECS = 0.2


class LighthouseClient:
    def __init__(self, token: str) -> None:
        self._token = token
        self.generation = 0
        self.spoke_at = 0.0
        self._address: str | None = None
        self._channel: grpc.aio.Channel | None = None
        self._changed = asyncio.Event()
        self._cut_until = 0.0
        self._vouching: asyncio.Task[None] | None = None
        self._beating: asyncio.Task[None] | None = None
        self._vouched = asyncio.Event()
        self._vouched.set()
        self._tasks = Tasks()

    def follow(self, address: str | None, generation: int, vouch_for: Sequence[str]) -> None:
        """A new lighthouse knows nobody, and would grant its first caller a quorum of one.

        So it first hears a heartbeat for each of `vouch_for`, which makes it wait for them.
        """
        if (address, generation) == (self._address, self.generation):
            return
        self._address, self.generation = address, generation
        self.stop_vouching()
        if self._channel:
            self._tasks.start(self._channel.close())
        self._channel = self._beating = None
        if address:
            target = lighthouse.grpc_target(address)
            if address.startswith("https:"):
                self._channel = rpc.dial(target, self._token)
            else:
                self._channel = grpc.aio.insecure_channel(target, rpc.CHANNEL_OPTIONS)
            self._vouched.clear()
            self._vouching = self._tasks.start(self._vouch(vouch_for))
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    def stop_vouching(self) -> None:
        if self._vouching:
            self._vouching.cancel()
        self._vouching = None

    def cut(self, secs: float) -> None:
        self._cut_until = time.monotonic() + secs

    async def ready(self) -> None:
        while True:
            if (remaining := self._cut_until - time.monotonic()) > 0:
                await asyncio.sleep(remaining)
            elif self._channel is None:
                await self._changed.wait()
            elif not self._vouched.is_set():
                await self._vouched.wait()
            else:
                return

    async def ask(self, request: bytes) -> bytes | None:
        """None if the lighthouse failed or was replaced before it answered."""
        assert self._channel is not None
        self.spoke_at = time.monotonic()
        call = asyncio.ensure_future(self._channel.unary_unary(lighthouse.QUORUM)(request))
        changed = asyncio.ensure_future(self._changed.wait())
        try:
            await asyncio.wait([call, changed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            call.cancel()
            changed.cancel()
        answered = call.done() and not call.cancelled() and not call.exception()
        return bytes(call.result()) if answered else None

    def heartbeat(self, name: str) -> asyncio.Task[None]:
        """One at a time, and with no deadline. Each call given up behind a cut would reach the
        lighthouse later as a reset, and after twenty of those it drops the connection."""
        if self._beating is None or self._beating.done():
            self.spoke_at = time.monotonic()
            self._beating = self._tasks.start(self._heartbeat(name, timeout_secs=None))
        return self._beating

    async def close(self) -> None:
        for task in list(self._tasks):
            task.cancel()
        channel, self._channel = self._channel, None
        if channel:
            await channel.close()

    async def _heartbeat(self, name: str, timeout_secs: float | None) -> None:
        if self._channel and time.monotonic() >= self._cut_until:
            request = lighthouse.HeartbeatRequest(replica_id=name).SerializeToString()
            with contextlib.suppress(grpc.aio.AioRpcError):
                send = self._channel.unary_unary(lighthouse.HEARTBEAT)
                await send(request, timeout=timeout_secs)

    async def _vouch(self, names: Sequence[str]) -> None:
        until = time.monotonic() + _VOUCH_SECS
        while time.monotonic() < until:
            await asyncio.gather(*(self._heartbeat(n, HEARTBEAT_PATIENCE_SECS) for n in names))
            self._vouched.set()
            await asyncio.sleep(_VOUCH_GAP_SECS)
