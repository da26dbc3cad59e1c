"""The life of one attempt on one node: start, watch, stop, clean up."""

import abc
import asyncio
import logging
import signal
from collections.abc import Callable
from typing import Any, NamedTuple

from ftjobs.agent.attempts.fork_client import Child, Exit, ForkClient
from ftjobs.agent.attempts.worker_links import WorkerLinks
from ftjobs.agent.health import Health
from ftjobs.agent.placement import Placement
from ftjobs.model import events, urls
from ftjobs.model import worker_messages as messages
from ftjobs.model.agent_messages import Assignment, Facts, Report, Stop, Vitals
from ftjobs.model.noise import up_to_the_error

log = logging.getLogger(__name__)

_TAIL_LINES = 60
# A scheduler signals the workers and the agent at about the same time. An exit that such a signal
# explains waits this long to see whether the agent gets one too.
_SIGNAL_RACE_SECS = 0.2
# An exit with 0 is a failure only after a signal.
_SIGNALLED = (0, -signal.SIGTERM, -signal.SIGKILL)


class Node(NamedTuple):
    """What an agent lends to each of its attempts."""

    place: Placement
    forks: ForkClient
    health: Health
    report: Callable[[Report], None]
    # Looks on disk whether the run has gone on without this node's lighthouse.
    look_for_news: Callable[[], None]


class Attempt(abc.ABC):
    def __init__(self, node: Node, assignment: Assignment) -> None:
        assert assignment.attempt is not None
        self.number = assignment.attempt
        self.place, self.forks, self._health, self.report, _ = node
        self.whose: dict[str, Any] = {"group": self.place.group, "attempt": self.number}
        self.links = WorkerLinks(self.handle_message)
        self.logs = self.place.run.attempt_logs(self.place.group, self.number)
        self.workers: dict[int, Child] = {}
        self.services: dict[str, Child] = {}
        # Ranks that ftjobs signalled. Their exit with 0 is not the end of training.
        self.prompted: set[int] = set()
        # Ranks whose script has failed, and whether by an exception. A slow one is killed.
        self.failing: dict[int, bool] = {}
        self.exited = False
        self.completed = False
        self._ports: dict[str, asyncio.Future[int]] = {}
        self._stop: asyncio.Future[Stop] = asyncio.Future()

    @abc.abstractmethod
    async def start(self) -> None: ...

    @abc.abstractmethod
    async def end_workers(self, stop: Stop) -> None: ...

    @abc.abstractmethod
    def in_use(self) -> bool: ...

    def assign(self, assignment: Assignment) -> None:
        if assignment.stop:
            self.stop(assignment.stop)

    def learn(self, facts: Facts) -> None:  # noqa: B027
        """Does nothing here, because only an attempt with a relay needs the facts."""

    def vitals(self) -> Vitals | None:
        return None

    @property
    def stopping(self) -> bool:
        return self._stop.done()

    def stop(self, stop: Stop) -> None:
        if not self._stop.done():
            self._stop.set_result(stop)
        elif stop == Stop.at_once():  # cuts a grace period short
            for worker in self.workers.values():
                worker.send(signal.SIGKILL)

    async def run(self) -> None:
        await self.links.start()
        watching = asyncio.create_task(self._start_and_watch())
        either: list[asyncio.Future[Any]] = [watching, self._stop]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if watching.done():
            watching.result()
        watching.cancel()
        if not self.completed:
            await self.end_workers(self._stop.result())
        # Other nodes' ranks may still need the store of a node that has finished.
        await self.sweep(spare=[child.pid for child in self.services.values() if self.completed])
        await self.links.drain()
        self.exited = True
        # Before the runner hears of the exit, because it then starts the next attempt at once.
        if not self.completed and self._stop.result().check_node:
            await self._health.check(self.place)
        exited = events.WorkersExited(**self.whose, node=self.place.node, completed=self.completed)
        exited.log_tail = self._tail_for_the_record()
        self.report(exited)
        if self.completed:
            await self._stop
            await self.sweep(spare=[])
        self.links.close()

    async def sweep(self, spare: list[int]) -> None:
        killed = await self.forks.sweep(spare)
        pids = {*killed, *(worker.pid for worker in self.workers.values())}
        await self._health.wait_for_memory(self.place, pids)

    async def start_service(self, name: str, **settings: Any) -> int:
        """Starts a service and returns its port. If it dies first, the attempt fails instead."""
        self._ports[name] = asyncio.Future()
        title = f"{self.place.title} {name}"
        task = {"run": name, "socket": self.links.address, "title": title, **settings}
        self.services[name] = await self.forks.spawn(task, self.logs / f"{name}.log")

        def fail(exit: asyncio.Future[Exit]) -> None:
            # torchrun's watchdog exits after it kills a worker. Wait, so that the worker gets the
            # blame.
            delay = _SIGNAL_RACE_SECS if name == "watchdog" else 0
            detail = f"the {name} {exit.result().describe()}"
            asyncio.get_running_loop().call_later(delay, self._fail, detail, exit.result())

        self.services[name].exit.add_done_callback(fail)
        return await self._ports[name]

    def announce(self, port: int) -> str:
        address = urls.join_host_port(self.place.host, port)
        self.report(events.ServiceReady(**self.whose, address=address))
        return address

    def handle_message(self, rank: int, message: object) -> None:
        if isinstance(message, messages.Warned):
            self.report(events.Notice(message=self.place.redact(message.text)))
        elif isinstance(message, messages.Listening) and not self._ports[message.service].done():
            self._ports[message.service].set_result(message.port)

    async def _start_and_watch(self) -> None:
        await self.start()
        running = {child.exit: rank for rank, child in self.workers.items()}
        while running:
            done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for future in [future for future in running if future in done]:
                rank, exit = running.pop(future), future.result()
                if rank in self.failing and exit.code == -signal.SIGKILL:
                    exit = Exit(1, exit.log_tail)
                if rank not in self.prompted and exit.code in (0, -signal.SIGTERM, 143):
                    await asyncio.sleep(_SIGNAL_RACE_SECS)
                if exit.code != 0 or rank in self.prompted:
                    after = " after a signal" if exit.code == 0 else ""
                    self._fail(f"rank {rank} {exit.describe()}{after}", exit, rank)
                    return
        self.completed = bool(self.workers)
        if not self.completed:
            await asyncio.shield(self._stop)

    def _fail(self, detail: str, exit: Exit, rank: int | None = None) -> None:
        if self.stopping or self.completed:
            return
        has_raised = rank is not None and self.failing.get(rank)
        tail = self._shorten(up_to_the_error(exit.log_tail) if has_raised else exit.log_tail)
        log.info("attempt %d: %s", self.number, detail)
        failure = events.WorkerFailed(**self.whose, node=self.place.node, detail=detail, rank=rank)
        failure.log_tail, failure.signalled = tail, exit.code in _SIGNALLED
        self.report(failure)
        self.stop(Stop.after_failure(self.place.config.recovery))

    def _tail_for_the_record(self) -> str:
        """After a hang no rank has failed, so this returns the log of the rank that was blamed."""
        vitals = self.vitals()
        if self.completed or not vitals or not self._stop.result().dump_stacks:
            return ""
        exit = self.workers[vitals.rank].exit
        return self._shorten(exit.result().log_tail) if exit.done() else ""

    def _shorten(self, log_tail: str) -> str:
        return "\n".join(self.place.redact(log_tail).splitlines()[-_TAIL_LINES:])
