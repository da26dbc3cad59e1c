"""Agents check on each other when the runner cannot hear one. `control/liveness.py` says why."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Any

import grpc

from ftjobs.model.agent_messages import AgentKey, Probe, Probed, Report
from ftjobs.network import rpc

_SERVICE = "ftjobs.Agent"


def answerer(keys: Callable[[], Iterable[AgentKey]]) -> Any:
    """It says if it is the agent that a caller names, because a dead one's port can be reused."""

    async def answer(body: bytes, context: Any) -> bytes:
        return b"yes" if any(body == _name(key) for key in keys()) else b"no"

    return rpc.make_server(_SERVICE, Probe=answer)


async def carry_out(probe: Probe, token: str, report: Callable[[Report], None]) -> None:
    async def reach(key: AgentKey, address: str) -> tuple[AgentKey, bool]:
        async with rpc.dial(address, token) as channel:
            ask = channel.unary_unary(f"/{_SERVICE}/Probe")
            try:
                return key, await ask(_name(key), timeout=probe.timeout_secs) == b"yes"
            except grpc.aio.AioRpcError:
                return key, False

    started = time.monotonic()
    reached = await asyncio.gather(*(reach(*each) for each in probe.addresses))
    # If this agent was itself held up meanwhile, its misses mean nothing.
    was_held_up = time.monotonic() - started > 2 * probe.timeout_secs
    report(Probed(asked_at=probe.asked_at, reached=[r for r in reached if r[1] or not was_held_up]))


def _name(key: AgentKey) -> bytes:
    return " ".join(map(str, key)).encode()
