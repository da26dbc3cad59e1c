"""The agent's end of its fork server."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftjobs.worker.process.processes import interpreter_command

_MAX_LINE_BYTES = 1 << 20


@dataclass(frozen=True)
class Exit:
    code: int
    log_tail: str

    def describe(self) -> str:
        if self.code >= 0:
            return f"exited with code {self.code}"
        with contextlib.suppress(ValueError):
            return f"was killed by {signal.Signals(-self.code).name}"
        return f"was killed by signal {-self.code}"


@dataclass(frozen=True)
class Child:
    pid: int
    exit: asyncio.Future[Exit]

    def send(self, number: int, to_group: bool = False) -> None:
        if not self.exit.done():
            with contextlib.suppress(ProcessLookupError):
                (os.killpg if to_group else os.kill)(self.pid, number)


class ForkClient:
    def __init__(self, settings: Mapping[str, Any], env: Mapping[str, str], cwd: Path) -> None:
        self._socket, theirs = socket.socketpair()
        command = interpreter_command("ftjobs.worker.process.fork_server", "main")
        with theirs:
            self._process = subprocess.Popen(  # kept, or its finaliser would warn
                [*command, str(theirs.fileno()), json.dumps(settings)],
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # it must outlive a kill of the agent's group, to clean up
            )
        self._socket.setblocking(False)
        self._ids = itertools.count()
        self._replies: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._exits: dict[int, asyncio.Future[Exit]] = {}
        self._writer: asyncio.Future[asyncio.StreamWriter] = asyncio.Future()

    async def serve(self, warn: Callable[[str], None]) -> None:
        """Reads the server's messages until it is gone."""
        reader, writer = await asyncio.open_connection(sock=self._socket, limit=_MAX_LINE_BYTES)
        self._writer.set_result(writer)
        # Closing it, as a cancellation does too, ends the server.
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            async for line in reader:
                message = json.loads(line)
                for warning in message.get("warnings", ()):
                    warn(warning)
                if "pid" in message:
                    message["exit"] = self._exits[message["pid"]] = asyncio.Future()
                if "reply_to" in message:
                    reply = self._replies.pop(message["reply_to"])
                    if not reply.cancelled():
                        reply.set_result(message)
                if "exited" in message:
                    exit = Exit(message["code"], message["tail"])
                    self._exits.pop(message["exited"]).set_result(exit)

    async def spawn(self, task: Mapping[str, Any], log: Path) -> Child:
        reply = await self._ask({**task, "log": str(log)})
        return Child(reply["pid"], reply["exit"])

    async def sweep(self, spare: list[int]) -> list[int]:
        """Kills every descendant but `spare`, and returns their pids once they are gone."""
        return list((await self._ask({"sweep": spare}))["pids"])

    async def freeze(self, secs: float) -> None:
        """Stops the workers and this very process. The server wakes them."""
        await self._ask({"freeze": secs})

    async def _ask(self, request: Mapping[str, Any]) -> dict[str, Any]:
        writer = await asyncio.shield(self._writer)
        number = next(self._ids)
        reply = self._replies[number] = asyncio.Future()
        writer.write(json.dumps({"id": number, **request}).encode() + b"\n")
        return await reply
