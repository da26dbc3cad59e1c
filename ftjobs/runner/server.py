"""The control port. Only a caller with the run's identity gets through its handshake."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from pydantic import TypeAdapter, ValidationError

from ftjobs import PROTOCOL
from ftjobs.model import protocol
from ftjobs.model.agent_messages import Update
from ftjobs.model.client_messages import Reply, Request, StopRun
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import FtjobsError
from ftjobs.network import rpc
from ftjobs.runner.agent_hub import AgentHub, Session

_Handle = Callable[[Request], Awaitable[Reply]]
_REQUEST: TypeAdapter[Request] = TypeAdapter(Request)


class ControlPort:
    """Binds when it is made, so that the lease can name its address. It serves after `start`."""

    def __init__(self, config: RunConfig, token: str) -> None:
        self._server = rpc.make_server(rpc.SERVICE, Attach=self._attach, Call=self._call)
        self.address = rpc.listen(self._server, config, token)

    async def start(self, hub: AgentHub, handle: _Handle, on_attach: Callable[[], None]) -> None:
        self._hub, self._handle, self._on_attach = hub, handle, on_attach
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(0.1)

    async def _call(self, body: bytes, context: Any) -> bytes:
        spoken = dict(context.invocation_metadata()).get(rpc.PROTOCOL_KEY)
        if spoken != str(PROTOCOL) and body != StopRun().model_dump_json().encode():
            return Reply(error=protocol.refusal("this shell")).model_dump_json().encode()
        try:
            reply = await self._handle(_REQUEST.validate_json(body))
        except ValidationError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "not a request")
        except FtjobsError as error:
            reply = Reply(error=str(error))
        return reply.model_dump_json().encode()

    async def _attach(self, _updates: Any, context: Any) -> None:
        first = await _read_update(context)
        if first is None or first.hello is None:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a stream begins with a hello")
            return
        session = self._hub.attach(first.hello, first)
        self._on_attach()
        reading = asyncio.create_task(self._read_updates(session, context))
        try:
            while (order := await session.outgoing.get()) is not None:
                await context.write(order)
        except grpc.aio.BaseError:
            pass  # the agent is gone, which the watchdog deals with
        finally:
            reading.cancel()
            self._hub.detach(session)

    async def _read_updates(self, session: Session, context: Any) -> None:
        try:
            while update := await _read_update(context):
                self._hub.receive(session, update)
        finally:
            session.outgoing.put_nowait(None)


async def _read_update(context: Any) -> Update | None:
    """None ends the stream, for a malformed message too."""
    try:
        body = await context.read()
        return None if body is grpc.aio.EOF else Update.model_validate_json(body)
    except (ValidationError, grpc.aio.BaseError):
        return None
