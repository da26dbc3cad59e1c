"""What an agent starts: a fork server's children, and workers that train as torchft's do."""

import asyncio
import contextlib
import itertools
import signal
from dataclasses import dataclass, field

import grpc

from ftjobs.agent.attempts.fork_client import Exit
from ftjobs.model import events as ev
from ftjobs.model import worker_messages as messages
from ftjobs.network import lighthouse as protocol
from tests.simulation.lighthouse import Lighthouse
from tests.simulation.processes import Process, current

_START_SECS = 1
_PULSE_SECS = 1.5
_COLLECTIVE_TIMEOUT_SECS = 30
_LOOK_SECS = 0.5
_CHECKPOINT_EVERY = 10


@dataclass(eq=False)
class Team:
    """One attempt, as it really is."""

    group: int
    attempt: int
    born_at: float
    processes: list = field(default_factory=list)
    step: int = 0
    committed: bool = False
    active_at: float = 0.0
    waiting: bool = False
    # The longest stretch of work in each of its last rounds.
    pauses: list = field(default_factory=lambda: [0.0])
    given_up_quorum: int = -1
    hung: bool = False
    # A fault has struck it, or a runner has given a good reason to stop it.
    hurt: bool = False
    written_off: bool = False

    @property
    def jobs(self):
        """With a spare in it, it spans several."""
        return [process.job for process in self.processes]

    @property
    def job(self):
        return self.jobs[0]

    @property
    def hosts(self):
        return [process.host for process in self.processes]

    @property
    def alive(self):
        return all(process.alive for process in self.processes)


@dataclass
class _Collective:
    arrived: set = field(default_factory=set)
    left: set = field(default_factory=set)
    done: asyncio.Future = field(default_factory=asyncio.Future)


class Links:
    """Stands in for `WorkerLinks`."""

    def __init__(self, training, handle):
        self._agent, self._handle = current(), handle
        self.address = f"links-{next(self._agent.loop.numbers)}"
        self.team = None
        training.links[self.address] = self

    def tell(self, rank, message):
        self._agent.soon(self._handle, rank, message)

    def send(self, rank, message):
        if isinstance(message, messages.RaiseFault):  # this script catches them all
            self.tell(rank, messages.FaultOutcome(message.fault))
        return True

    def broadcast(self, message):
        if self.team and isinstance(message, messages.GiveUpQuorum):
            self.team.given_up_quorum = message.quorum_id

    async def start(self):
        pass

    drain = start

    def close(self):
        pass


class Child:
    def __init__(self, process):
        self._process, self.pid, self.exit = process, process.pid, asyncio.Future()
        process.on_exit.append(lambda: self.exit.set_result(Exit(process.code, "")))

    def send(self, number, to_group=False):
        self._process.signal(number)


class Forks:
    """Stands in for `ForkClient`."""

    def __init__(self, training):
        self._training, self._agent = training, current()
        self._children = []

    async def serve(self, warn):
        await asyncio.Future()

    async def spawn(self, task, log):
        agent = self._agent
        process = Process(agent.loop, task["run"], agent.host, parent=agent)
        process.job, process.agent = agent.job, agent
        self._children.append(process)
        child = Child(process)
        process.run(self._training.start(task, process, log))
        return child

    async def sweep(self, spare):
        for process in self._children:
            process.exit(-signal.SIGKILL)
        self._children = []
        return []


class Training:
    def __init__(self, world):
        self._world, self._loop, self._network = world, world.loop, world.network
        self.links, self.teams = {}, {}
        self.checkpoint = 0
        # Workers crash there as they start.
        self.faulty_until = {}
        self._collectives = {}

    def live_teams(self):
        return [team for team in self.teams.values() if team.alive]

    def start(self, task, process, log):
        links = self.links[task["socket"]]
        if task["run"] == "store":
            return self._serve_store(links, process)
        attempt = int(log.parent.name.removeprefix("attempt-"))
        env = task.get("env", {})
        name = f"replica-{env.get('MASTER_PORT', process.pid)}"
        group = int(env.get("REPLICA_GROUP_ID", ev.LIGHTHOUSE))
        team = links.team = self.teams.setdefault(name, Team(group, attempt, self._loop.now))
        team.processes.append(process)
        self._world.checkers.worker_started(team, process, task.get("rank", 0))
        process.on_exit.append(lambda: self._world.checkers.process_ended(team))
        if group == ev.LIGHTHOUSE:
            return self._serve_lighthouse(links, task)
        return self._work(links, task, team, name)

    async def _serve_store(self, links, process):
        links.tell(0, messages.Listening("store", process.pid))
        await asyncio.Future()

    async def _serve_lighthouse(self, links, task):
        server = self._network.server()
        links.tell(0, messages.Listening("lighthouse", server.port))
        await Lighthouse(self._loop, **task["options"]).serve(server)

    async def _work(self, links, task, team, name):
        rank, loop = task["rank"], self._loop
        await asyncio.sleep(_START_SECS)
        if self.faulty_until.get(current().host, 0) > loop.now:
            self._world.checkers.script_failed(team)
            return 1
        team.active_at = loop.now
        links.tell(rank, messages.Hooked(["rounds"], {}))
        relay = self._network.channel(protocol.grpc_target(task["env"]["TORCHFT_LIGHTHOUSE"]))
        if rank == 0:
            training = loop.create_task(self._train(links, team, name, relay))
            training.add_done_callback(lambda task: task.cancelled() or task.result())
        while True:
            waiting = team.waiting or (team.hung and rank > 0)
            idle_secs, pause_secs = loop.now - team.active_at, max(team.pauses[-3:])
            links.tell(
                rank, messages.Pulse(idle_secs, waiting, idle_secs * (not waiting), pause_secs)
            )
            if rank == 0:
                with contextlib.suppress(grpc.aio.AioRpcError):
                    await relay.unary_unary(protocol.HEARTBEAT)(b"")
            await asyncio.sleep(_PULSE_SECS)

    async def _train(self, links, team, name, relay):
        site, failures = self._world.site, 0
        while len(team.processes) < site.nodes:
            await asyncio.sleep(_LOOK_SECS)
        team.step = self.checkpoint
        for number in itertools.count():
            self._set_waiting(team, True)
            request = protocol.QuorumRequest()
            member = request.requester
            member.replica_id, member.step, member.commit_failures = name, team.step, failures
            try:
                body = await relay.unary_unary(protocol.QUORUM)(request.SerializeToString())
            except grpc.aio.AioRpcError:
                return  # as a real manager's ranks do, it hangs
            quorum = protocol.QuorumResponse.FromString(body).quorum
            steps = {self.teams[each.replica_id]: each.step for each in quorum.participants}
            best = max(steps.values())
            self._set_waiting(team, False)
            await asyncio.sleep(site.step_secs)
            if team.hung:
                return
            self._set_waiting(team, True)
            committed = await self._reduce(team, quorum.quorum_id, list(steps), best + 1)
            failures = 0 if committed else failures + 1
            team.pauses = [*team.pauses[-2:], 0.0]
            if failures > 1 and failures.bit_count() == 1:
                links.tell(0, messages.RoundsFail(f"round {number} failed"))
            ahead = sum(step == best for step in steps.values())
            links.tell(0, messages.RoundEnded(best + 1, committed, quorum.quorum_id, ahead, True))
            await asyncio.sleep(0)

    def _set_waiting(self, team, waiting):
        if not team.waiting:
            team.pauses[-1] = max(team.pauses[-1], self._loop.now - team.active_at)
        team.waiting, team.active_at = waiting, self._loop.now

    async def _reduce(self, team, quorum_id, members, step):
        """Whether the step commits. All members must be there at once, and reach each other."""
        key = (quorum_id, step, *(id(each) for each in members))
        if key not in self._collectives or team in self._collectives[key].arrived:
            self._collectives[key] = _Collective()
        collective, connects = self._collectives[key], self._network.connects
        collective.arrived.add(team)
        deadline, here = self._loop.now + _COLLECTIVE_TIMEOUT_SECS, current().host
        while not collective.done.done():
            processes = [process for each in members for process in each.processes]
            closed = any(
                connects(here, process.host) and (not process.alive or each in collective.left)
                for each in members
                for process in each.processes
            )
            if closed or team.given_up_quorum == quorum_id or self._loop.now > deadline:
                collective.left.add(team)
                return False
            if (
                len(collective.arrived - collective.left) == len(members)
                and all(process.responsive for process in processes)
                and all(connects(a.host, b.host) for a, b in itertools.combinations(processes, 2))
            ):
                del self._collectives[key]
                self._commit(members, step)
                collective.done.set_result(None)
            else:
                await asyncio.wait([collective.done], timeout=_LOOK_SECS)
        return True

    def _commit(self, members, step):
        self._world.checkers.committed(members, step)
        for team in members:
            team.step, team.committed = step, True
        if step % _CHECKPOINT_EVERY == 0:
            self.checkpoint = step
