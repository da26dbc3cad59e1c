"""Wires the parts of a runner together, and turns its loop."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from ftjobs import __version__
from ftjobs.control import fold, laggards, requests
from ftjobs.control.hangs import Hang, HangWatchdog
from ftjobs.control.journal import Journal
from ftjobs.control.outliers import Outliers
from ftjobs.control.policy import ending
from ftjobs.control.status import describe
from ftjobs.history.records import HistoryReader, HistoryWriter
from ftjobs.model import client_messages as client
from ftjobs.model import events as ev
from ftjobs.model import protocol
from ftjobs.model.agent_messages import DumpStacks
from ftjobs.model.background import wait_at_most
from ftjobs.model.errors import UnreachableError
from ftjobs.platforms.backend import Backend
from ftjobs.runner import backlogs
from ftjobs.runner.agent_hub import AgentHub
from ftjobs.runner.injector import Injector
from ftjobs.runner.launcher import Launcher
from ftjobs.runner.lease import Lease, SupersededError
from ftjobs.runner.marks import Marks
from ftjobs.runner.notifier import Notifier
from ftjobs.runner.server import ControlPort

_TICK_SECS = 0.2
_SYNC_SECS = 5
_GIVE_UP_CLEANING_SECS = 60
_ROUTINE = (ev.StepCommitted, ev.StepFailed, ev.StateCompared, ev.CurvesRead)


def steady_clock() -> Callable[[], float]:
    """Unix time that never jumps, whatever happens to the wall clock."""
    offset = time.time() - time.monotonic()
    return lambda: round(time.monotonic() + offset, 4)


class Runner:
    """Make it inside the event loop. It holds a claimed generation until `serve` returns."""

    def __init__(self, backend: Backend, generation: int, supervised: bool) -> None:
        run = backend.run
        self._port = ControlPort(backend.config, run.token())
        job = backend.own_job() if supervised else None
        self.lease = Lease(run, generation, self._port.address, job)
        reader = HistoryReader(run.history)
        self.state = fold.replay(*reader.read_from_start())
        self._history = HistoryWriter(run.history, reader.offset)
        self.journal = Journal(self.state, self._write, steady_clock())
        self._backend = backend
        self._hub = AgentHub(self.journal)
        self._launcher = Launcher(self.journal, backend, self._persist, is_first=generation == 1)
        self._injector = Injector(self.journal, self._hub, self._launcher, supervised)
        self._notifier = Notifier(self.journal, run, run.config())
        self._marks = Marks(self.journal, run, self._persist)
        take_last_step = partial(backlogs.take_last_step, run, self._hub, self.journal)
        self.journal.listeners.append(take_last_step)
        self._hangs, self._outliers = HangWatchdog(), Outliers()
        self._grace = ending.Grace() if generation == 1 else ending.Grace(self.journal.now())
        self._wake = asyncio.Event()
        self._leaving = False
        self._superseded: SupersededError | None = None
        self.on_tick: list[Callable[[], None]] = []
        # These run for as long as it serves.
        self.chores: list[Coroutine[Any, Any, None]] = []
        if not self.state.ended:
            self.journal.record(ev.RunnerStarted(generation=generation, release=__version__))
            if not protocol.obstacle(self.state.plan):  # or else it is here only to stop the run
                backlogs.take_backlogs(run, self._hub, self.journal)

    def stop(self, message: str, insist: bool = False, may_refuse: bool = False) -> None:
        """It saves the state first. With `insist` it does not, and kills the workers at once."""
        state, record = self.state, self.journal.record
        if state.finished and state.has_run_its_end and not state.ending:
            record(ending.success(state))
        if insist or state.ending or protocol.obstacle(state.plan):
            while not (state.ended or (state.killing if insist else state.grace_over)):
                record(ev.RunEnding(outcome="stopped", message=message))
        elif not state.stopping or (state.stopping.request.may_refuse and not may_refuse):
            record(ev.StopRequested(message=message, may_refuse=may_refuse))

    def status(self) -> client.RunStatus:
        now = self.journal.now()
        return describe(self.state, True, now, self._hub.liveness.sightings(now))

    def leave(self) -> None:
        """Ends `serve` and leaves the jobs running, for another runner to adopt."""
        self._leaving = True
        self._wake.set()

    async def serve(self) -> None:
        await self._port.start(self._hub, self._handle, self._wake.set)
        own = (self._launcher.run(), self._hub.spread_facts(), self._sync())
        tasks = [*map(asyncio.create_task, (*own, self._marks.keep_current(), *self.chores))]
        try:
            await self._turn(tasks)
            for task in tasks:
                task.cancel()
            if self.state.ended:
                await self._marks.clear_after_the_end()
                # Queued runners, and jobs that turned up after their submit was given up.
                with contextlib.suppress(UnreachableError):
                    await asyncio.to_thread(self._backend.cancel_the_rest)
        finally:
            for task in tasks:
                task.cancel()
            await self._port.stop()
            with contextlib.suppress(SupersededError):
                self.lease.renew()
                self._history.flush()
            self._history.close()
            self.lease.release()

    async def send_last_notifications(self) -> list[str]:
        """Call it after `serve`. Returns what could not be delivered."""
        goes_on = (self._leaving or self._superseded) and not self.state.ended
        return await self._notifier.close(None if goes_on else self.state.ending)

    async def _turn(self, tasks: list[asyncio.Task[None]]) -> None:
        ticked_at = time.monotonic()
        while not (self.state.ended or self._leaving):
            for task in tasks:
                if task.done():
                    task.result()
            if self._superseded:
                raise self._superseded
            if time.monotonic() - ticked_at >= _TICK_SECS:
                ticked_at = time.monotonic()
                self._tick()
            self.journal.decide()
            self._wake.clear()
            self._hub.send_assignments()
            await wait_at_most(self._wake, ticked_at + _TICK_SECS - time.monotonic())

    def _tick(self) -> None:
        self.lease.renew()
        self._history.flush()
        self._hub.tick()
        now = self.journal.now()
        findings = self._hub.liveness.check(now, self._launcher.polled_from)
        self.journal.record_all(findings.events)
        for witness, probe in findings.probes:
            self._hub.send_to(witness, probe)
        self._launcher.wake(poll_now=findings.needs_poll)
        seen = self._hub.liveness.sightings(now)
        self.journal.record_all(laggards.find(self.state, seen))
        self.journal.record_all(self._outliers.check(self.state, seen, now))
        self.journal.record_all(ending.find_the_missed(self.state, seen))
        self.journal.record_all(self._grace.check(self.state, seen, now))
        if hang := self._hangs.check(self.state, seen, now):
            self._act_on(hang)
        if error := self._history.error:
            self.journal.notice(f"the history is behind: {error.strerror}")
        since, end = self._launcher.unreachable_since, self.state.ending
        if end and since and now - max(since, end.at) > _GIVE_UP_CLEANING_SECS:
            raise UnreachableError(
                f"{self._launcher.last_error}; jobs may be left, so run "
                f"`ftjobs stop {self.state.plan.run_id}` once the scheduler is back"
            )
        self._notifier.tick(self.status)
        for callback in self.on_tick:
            callback()

    def _act_on(self, hang: Hang) -> None:
        if not hang.spared:
            self.journal.record(hang.event)
            return
        message = (
            f"group {hang.event.group} seems hung ({hang.event.detail}), but it is the last to "
            "hold the state, so it is left running; its log shows where it is"
        )
        if self.journal.notice(message):
            self._hub.send_to_group(hang.event.group, DumpStacks())

    async def _sync(self) -> None:
        """Bounds how much of the history is lost if this node dies."""
        while True:
            await asyncio.sleep(_SYNC_SECS)
            await asyncio.to_thread(self._history.sync)
            await asyncio.to_thread(self.lease.repair_files)

    def _persist(self) -> bool:
        self._history.sync()
        self.lease.renew()
        return self._history.error is None

    def _write(self, event: ev.Event) -> None:
        try:
            self.lease.renew()
            self._history.append(event)
        except SupersededError as error:
            self._superseded = error
        if not isinstance(event, _ROUTINE):
            self._wake.set()

    async def _handle(self, request: client.Request) -> client.Reply:
        if isinstance(request, client.Inject):
            return await self._injector.inject(request)
        if isinstance(request, client.StopRun | client.StopIfSaved):
            self.stop("stopped by request", may_refuse=isinstance(request, client.StopIfSaved))
            return client.Reply()  # which a client of any protocol can read
        if not isinstance(request, client.GetStatus):
            granted = requests.grant(self.state, request)
            if isinstance(request, client.ChangeSettings) and "notify" in request.changes:
                self._backend.run.change_notify(request.changes["notify"])
                self._notifier.notify = self._backend.run.config().notify
            if not (isinstance(request, client.RestartGroups) and request.only_check):
                self.journal.record(granted)
        return client.Reply(status=self.status())
