"""Converges on the runner's assignment. It makes no restart decision of its own."""

import asyncio
import contextlib
import dataclasses
import logging
import signal
import sys
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, Protocol

from ftjobs.agent import faults, probes
from ftjobs.agent.attempts.base import Attempt, Node
from ftjobs.agent.attempts.fork_client import ForkClient
from ftjobs.agent.attempts.lighthouse import LighthouseAttempt
from ftjobs.agent.attempts.training import TrainingAttempt
from ftjobs.agent.health import Health
from ftjobs.agent.placement import Placement
from ftjobs.model import agent_messages as wire
from ftjobs.model import events
from ftjobs.model.background import Tasks
from ftjobs.model.errors import FtjobsError

log = logging.getLogger(__name__)

ORPHAN_SECS = 600.0
_FLUSH_SECS = 2


class Link(Protocol):
    connected: bool

    def report(self, report: wire.Report) -> None: ...
    def become(self, key: wire.AgentKey) -> None: ...
    async def flush(self, timeout_secs: float) -> None: ...
    async def serve(self, obey: wire.Obey, vitals: wire.ReadVitals) -> None: ...


class Agent:
    def __init__(self, place: Placement, link: Link, host: str) -> None:
        self._place = place
        self._link = link
        self._health = Health(host, link.report)
        self._facts = wire.Facts()
        self._attempt: Attempt | None = None
        self._attempt_task: asyncio.Task[None] | None = None
        self._latest_attempt = -1
        self._latest_guest = -1
        self._leaving = False
        self._looking: asyncio.Task[None] | None = None
        self._tasks = Tasks()
        self._finished: asyncio.Future[None] = asyncio.Future()
        self._start_fork_server()
        self._serving = self._start(self._check_and_serve(with_command=True))

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self._on_signal, signal.SIGTERM)
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # from sbatch --signal
            loop.add_signal_handler(number, self._on_signal, number)
        await self._finished

    async def _check_and_serve(self, with_command: bool) -> None:
        """The check comes first, so that the runner never sees a node without its outcome."""
        await self._health.check(self._place, with_command)
        serving = self._link.serve(self._obey, self._vitals)
        await asyncio.gather(serving, self._leave_when_orphaned())

    def _become(self, key: wire.AgentKey) -> None:
        """A spare takes a node's place, and says hello again as that node."""
        (group, launch, node), spare = key, self._place
        log.info("taking the place of node %d of group %d", node, group)
        place = self._place = dataclasses.replace(spare, group=group, launch=launch, node=node)
        # A preloaded module may have read a variable or an argument that has changed.
        if (place.node_env(), place.preloaded_argv()) != (spare.node_env(), spare.preloaded_argv()):
            self._serving_forks.cancel()
            self._start_fork_server()
        self._serving.cancel()
        self._link.become(key)
        # The user's check can take minutes, and it has passed since this node last did any work.
        self._serving = self._start(self._check_and_serve(with_command=False))

    def _obey(self, order: wire.Order) -> None:
        attempt = self._attempt
        if isinstance(order, wire.Assignment):
            self._converge(order)
        elif isinstance(order, wire.Probe):
            self._start(probes.carry_out(order, self._place.token, self._link.report))
        elif isinstance(order, wire.Facts):
            if order.generation < self._facts.generation:
                # This runner's history has lost its end. It learns better from the lighthouse.
                order.lighthouse, order.generation = self._facts.lighthouse, self._facts.generation
            self._facts = order.model_copy(update={"dead": self._facts.dead | order.dead})
            if attempt:
                attempt.learn(self._facts)
        elif isinstance(order, wire.Fault):
            if reason := faults.obstacle(order, attempt):
                self._link.report(events.FaultMissed(fault=order.fault, reason=reason))
            elif attempt:
                self._start(faults.deliver(order, attempt, self._flush, self._preempt))
        elif isinstance(attempt, TrainingAttempt):
            if isinstance(order, wire.Trap):
                self._start(attempt.pass_on(order))
            elif not isinstance(order, wire.Interrupt):
                self._start(attempt.dump_stacks())
            elif order.attempt == attempt.number:
                attempt.interrupt(order)

    def _converge(self, assignment: wire.Assignment) -> None:
        number, place = assignment.attempt, self._place
        if assignment.recovery:
            place.config = place.config.with_changes({"recovery": assignment.recovery})
        stays = not (assignment.leave or self._leaving)
        if assignment.become and stays and place.group == events.SPARES:
            self._become(assignment.become)
            return
        if self._attempt and self._attempt.number != number:
            # The runner has written this attempt off, so it must not train another step.
            self._attempt.stop(wire.Stop.at_once())
        if number is not None and number > self._latest_attempt:
            self._latest_attempt = number
            if assignment.stop or self._leaving:
                group, node = place.group, place.node
                self._link.report(events.WorkersExited(group=group, attempt=number, node=node))
            else:
                self._begin(number, assignment)
        if self._attempt and self._attempt.number == number:
            self._attempt.assign(assignment)
        guest = assignment.guest
        if guest is not None and guest > self._latest_guest and place.node == 0:
            self._latest_guest = guest
            self._start(_host_lighthouse(place, guest))
        if assignment.leave and not self._leaving:
            log.info("the runner has no more use for this job")
            self._leave()

    def _begin(self, number: int, assignment: wire.Assignment) -> None:
        kind = LighthouseAttempt if self._place.group == events.LIGHTHOUSE else TrainingAttempt
        node = Node(self._place, self._forks, self._health, self._link.report, self._look_for_news)
        attempt = kind(node, assignment)
        attempt.learn(self._facts)
        previous = self._attempt_task

        async def run_in_turn() -> None:
            if previous:
                await previous
            log.info("starting attempt %d", number)
            await attempt.run()

        self._attempt = attempt
        self._attempt_task = self._start(run_in_turn())

    def _look_for_news(self) -> None:
        """If this node is cut off together with its lighthouse, only the disk can tell it to stop.

        Training never waits for the answer, because the disk may stall.
        """

        async def look() -> None:
            with contextlib.suppress(OSError):
                latest = await asyncio.to_thread(self._place.run.latest_lighthouse)
                if latest > self._facts.generation:
                    log.info("the run has gone on with lighthouse %d", latest)
                    news = {"lighthouse": None, "generation": latest}
                    self._obey(self._facts.model_copy(update=news))

        if not self._place.standalone and (self._looking is None or self._looking.done()):
            self._looking = self._start(look())

    def _on_signal(self, number: signal.Signals) -> None:
        recovery = self._place.config.recovery
        warned = number != signal.SIGTERM
        self._preempt(recovery.warning_secs if warned else recovery.stop_grace_secs, number)

    def _preempt(self, grace_secs: float, number: signal.Signals = signal.SIGTERM) -> None:
        if not self._leaving:
            log.info("told to leave by %s", number.name)
            self._link.report(events.AgentLeaving(**self._place.whose))
        if self._attempt:
            self._attempt.stop(wire.Stop(signal=number.name, grace_secs=grace_secs, save=None))
        self._leave()

    def _leave(self) -> None:
        async def after_the_workers() -> None:
            if self._attempt_task:
                await self._attempt_task
            await self._flush()
            if not self._finished.done():
                self._finished.set_result(None)

        if not self._leaving:
            self._leaving = True
            self._health.leave()
            self._start(after_the_workers())

    async def _leave_when_orphaned(self) -> None:
        """Exits after a long time with no runner and no work, to give the allocation back."""
        needed_at = time.monotonic()
        while time.monotonic() - needed_at < ORPHAN_SECS:
            await asyncio.sleep(ORPHAN_SECS / 20)
            if self._link.connected or (self._attempt and self._attempt.in_use()):
                needed_at = time.monotonic()
        log.info("no runner and nothing to do for %g s", ORPHAN_SECS)
        self._preempt(0)

    def _start_fork_server(self) -> None:
        place = self._place
        forks = ForkClient(place.fork_server_settings(), place.node_env(), Path(place.code().cwd))

        async def serve() -> None:
            await forks.serve(lambda text: self._link.report(events.Notice(message=text)))
            raise FtjobsError("the fork server died")

        self._forks, self._serving_forks = forks, self._start(serve())

    async def _flush(self) -> None:
        if self._link.connected:
            await self._link.flush(_FLUSH_SECS)

    def _vitals(self) -> wire.Vitals | None:
        attempt = self._attempt
        return attempt.vitals() if attempt and not attempt.stopping else None

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._tasks.start(work)
        task.add_done_callback(self._end_if_it_failed)
        return task

    def _end_if_it_failed(self, task: asyncio.Task[None]) -> None:
        """An error in any task ends the agent, which the runner then replaces."""
        if not task.cancelled() and (error := task.exception()) and not self._finished.done():
            self._finished.set_exception(error)


async def _host_lighthouse(place: Placement, launch: int) -> None:
    """Starts the lighthouse's agent, which takes its own orders and cannot outlive this one."""
    command = [sys.executable, "-m", "ftjobs.agent", f"--run-dir={place.run.path}"]
    command += [f"--group={events.LIGHTHOUSE}", f"--launch={launch}", "--node=0"]
    command += ["--inside", str(place.group), str(place.launch)]
    try:
        guest = await asyncio.create_subprocess_exec(*command)
    except OSError as error:
        log.warning("cannot start the lighthouse here: %s", error)
    else:
        await guest.wait()
