"""The agent's stream to whichever runner holds the run. Reports wait while there is none."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Coroutine
from typing import Any

import grpc
from pydantic import TypeAdapter

from ftjobs.agent.outbox import Outbox
from ftjobs.agent.progress_file import ProgressFile
from ftjobs.history.files import write_atomically
from ftjobs.history.run_dir import RunDir
from ftjobs.model import agent_messages as wire
from ftjobs.model import events as ev
from ftjobs.model.background import wait_at_most
from ftjobs.network import rpc

log = logging.getLogger(__name__)

_REDIAL_SECS = 0.3
_PULSES_PER_TIMEOUT = 4
_SUCCESSOR_CHECK_SECS = 10
_ORDER: TypeAdapter[wire.Order] = TypeAdapter(wire.Order)


class RunnerLink:
    def __init__(self, run: RunDir, hello: wire.Hello, node_timeout_secs: float) -> None:
        self._run = run
        self._token = run.token()
        self._hello = hello
        self._node_timeout_secs = node_timeout_secs
        self._outbox = Outbox()
        self._progress = ProgressFile(run)
        self._news = asyncio.Event()
        self._drained = asyncio.Event()
        self.connected = False

    def report(self, report: wire.Report) -> None:
        report.at = time.monotonic()
        self._outbox.add(report)
        if not isinstance(report, wire.Round):
            self._news.set()
        elif report.send_after_secs is not None:
            asyncio.get_running_loop().call_later(report.send_after_secs, self._news.set)
        if not isinstance(report, wire.ROUTINE):
            self._drained.clear()
        elif isinstance(report, wire.Round) and report.committed:
            self._progress.note(report)

    def become(self, key: wire.AgentKey) -> None:
        """For a spare, between two calls of `serve`."""
        hello, self.connected = self._hello, False
        hello.spare, (hello.group, hello.launch, hello.node) = hello.launch, key

    async def flush(self, timeout_secs: float) -> None:
        if self._outbox:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._drained.wait(), timeout_secs)

    def leave_backlog(self) -> None:
        """Saves the reports that no runner has taken, so that a later one learns what happened."""
        if self.connected or not self._outbox:
            return
        reports = self._outbox.after(0)
        to_wall_clock = time.time() - time.monotonic()
        for _, report in reports:
            report.at += to_wall_clock
        spare = [] if self._hello.spare is None else [self._hello.spare]
        path = self._run.backlogs / ".".join(map(str, [*self._hello.key, *spare, "json"]))
        with contextlib.suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, wire.Update(sent=0, reports=reports).model_dump_json().encode())

    async def serve(self, obey: wire.Obey, vitals: wire.ReadVitals) -> None:
        self._obey, self._vitals, last_complaint = obey, vitals, ""
        while True:
            try:
                # Always the highest generation: a superseded runner is never dialled again.
                generation = await asyncio.to_thread(self._run.latest_generation)
                record = await asyncio.to_thread(self._run.runner_record, generation)
                if record and not record.released:
                    await self._stay_attached(generation, self._attach(record.address))
            except (grpc.aio.AioRpcError, OSError) as error:
                complaint = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
                if str(complaint) != last_complaint:
                    last_complaint = str(complaint)
                    log.warning("no connection to the runner: %s", complaint)
            self.connected = False
            await asyncio.sleep(_REDIAL_SECS)

    async def _stay_attached(self, generation: int, stream: Coroutine[Any, Any, None]) -> None:
        """A runner whose disk has stalled keeps its streams open, so look for a successor too."""

        async def until_superseded() -> None:
            latest = generation
            while latest <= generation:
                await asyncio.sleep(_SUCCESSOR_CHECK_SECS)
                with contextlib.suppress(OSError):
                    latest = await asyncio.to_thread(self._run.latest_generation)

        either = [asyncio.create_task(stream), asyncio.create_task(until_superseded())]
        try:
            done, _ = await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in either:
                task.cancel()

    async def _attach(self, address: str) -> None:
        async with rpc.dial(address, self._token, rpc.KEEPALIVE_OPTIONS) as channel:
            call = channel.stream_stream(rpc.ATTACH)()
            sender = asyncio.create_task(self._send_updates(call))
            try:
                async for body in call:
                    if not self.connected:
                        log.info("connected to the runner at %s", address)
                    self.connected = True
                    self._take(body)
            finally:
                sender.cancel()

    def _take(self, body: bytes) -> None:
        order, hello = _ORDER.validate_json(body), self._hello
        if isinstance(order, wire.Ack):
            self._outbox.acknowledge(order.through)
            if not self._outbox:
                self._drained.set()
            return
        if isinstance(order, wire.Assignment):
            if order.attempt is not None:
                hello.attempt = max(order.attempt, hello.attempt or 0)
                hello.stand_ins = order.stand_ins
            if secs := order.recovery.get("node_timeout_secs"):
                self._node_timeout_secs = secs
                self._news.set()
        elif isinstance(order, wire.Facts):
            lighthouse = {ev.LIGHTHOUSE: order.generation} if order.generation else {}
            for group, attempt in (order.dead | lighthouse).items():
                hello.attempts_heard_of[group] = max(attempt, hello.attempts_heard_of.get(group, 0))
        self._obey(order)

    async def _send_updates(self, call: grpc.aio.StreamStreamCall[bytes, bytes]) -> None:
        self._hello.milestones = self._outbox.milestones(self._hello.attempt)
        hello: wire.Hello | None = self._hello
        sent_through = 0
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                self._news.clear()
                reports = self._outbox.after(sent_through)
                sent_through = self._outbox.last_number
                now, vitals = time.monotonic(), self._vitals()
                update = wire.Update(sent=now, hello=hello, reports=reports, vitals=vitals)
                body = update.model_dump_json(exclude_none=True).encode()
                if len(body) > rpc.MAX_MESSAGE_BYTES:  # it would be refused at every reconnect
                    update.reports = [r for r in reports if not isinstance(r[1], wire.Fingerprint)]
                    body = update.model_dump_json(exclude_none=True).encode()
                await call.write(body)
                hello = None
                await wait_at_most(self._news, self._node_timeout_secs / _PULSES_PER_TIMEOUT)
