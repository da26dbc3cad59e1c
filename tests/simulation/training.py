"""What an agent starts: a fork server's children, and workers that train as torchft's do."""

import asyncio
import contextlib
import itertools
import random
import signal
from dataclasses import dataclass, field

import grpc

from ftjobs.agent.attempts.fork_client import Exit
from ftjobs.model import events as ev
from ftjobs.model import worker_messages as messages
from ftjobs.network import lighthouse as protocol
from tests.simulation.lighthouse import Lighthouse
from tests.simulation.processes import Process, current
from tests.simulation.rounds import Round
from tests.simulation.saving import Saver

_START_SECS = 1
_PULSE_SECS = 1.5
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
    # A digest of every set of groups that it has averaged over.
    weights: int = 0
    round: Round | None = None
    # The latest orders to give up a quorum, each with the node that got it.
    orders: list = field(default_factory=list)
    hung: bool = False
    # A fault has struck it, or a runner has given a good reason to stop it.
    hurt: bool = False
    written_off: bool = False
    has_ended: bool = False
    saver: Saver | None = None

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

    def has_given_up(self, quorum_id):
        return len({n for n, order in self.orders if order.quorum_id == quorum_id}) == len(
            self.hosts
        )


class Links:
    """Stands in for `WorkerLinks`."""

    def __init__(self, training, handle):
        self._agent, self._handle = current(), handle
        self.address = f"links-{next(self._agent.loop.numbers)}"
        self.team = self.node = None
        training.links[self.address] = self

    def tell(self, rank, message):
        self._agent.soon(self._handle, rank, message)

    def send(self, rank, message):
        if isinstance(message, messages.RaiseFault):  # this script catches them all
            self.tell(rank, messages.FaultOutcome(message.fault))
        return True

    def broadcast(self, message):
        if self.team and self.team.saver and isinstance(message, messages.SaveNow):
            self.team.saver.order = message.number
        if self.team and isinstance(message, messages.GiveUpQuorum):
            self.team.orders = [*self.team.orders[-7:], (self.node, message)]
            if self.team.round and self.team.alive:
                self.team.round.hear(self.team, self.node, message)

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
    def __init__(self, world, seed):
        self._world, self._loop, self._network = world, world.loop, world.network
        self.links, self.teams = {}, {}
        self.checkpoint = 0
        # The script's loop ends there, if it is set.
        self.last_step = None
        # Workers crash there as they start.
        self.faulty_until = {}
        self.random = random.Random(seed)
        # By step, the weights that a checkpoint of it has.
        self._saved = {0: 0}
        self._rounds = {}

    def live_teams(self):
        return [team for team in self.teams.values() if team.alive]

    def start(self, task, process, log):
        links = self.links[task["socket"]]
        if task["run"] == "store":
            return self._serve_store(links, process)
        attempt = int(log.parent.name.removeprefix("attempt-"))
        env = task.get("env", {})
        name = f"replica-{env.get('MASTER_PORT', process.pid)}"
        group = task["hooks"]["group"] if "hooks" in task else ev.LIGHTHOUSE
        team = links.team = self.teams.setdefault(name, Team(group, attempt, self._loop.now))
        team.processes.append(process)
        links.node = task.get("rank", 0)
        self._world.checkers.worker_started(team, process, links.node)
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
        if task["hooks"]["state_dir"]:
            team.saver = team.saver or Saver(self._world, team)
            team.saver.links.append(links)
        links.tell(rank, messages.Hooked(["rounds", *["saves"] * bool(team.saver)], {}))
        relay = self._network.channel(protocol.grpc_target(task["env"]["TORCHFT_LIGHTHOUSE"]))
        if rank == 0:
            training = loop.create_task(self._train(links, task, team, name, relay))
            training.add_done_callback(lambda task: task.cancelled() or task.result())
        while not team.has_ended:
            waiting = team.waiting or (team.hung and rank > 0)
            idle_secs, pause_secs = loop.now - team.active_at, max(team.pauses[-3:])
            links.tell(
                rank, messages.Pulse(idle_secs, waiting, idle_secs * (not waiting), pause_secs)
            )
            if rank == 0:
                with contextlib.suppress(grpc.aio.AioRpcError):
                    await relay.unary_unary(protocol.HEARTBEAT)(b"")
            await asyncio.sleep(_PULSE_SECS)

    async def _restore(self, team, settings):
        """From the script's own checkpoint or from the saved state, as a real worker chooses."""
        own = self.checkpoint, self._saved[self.checkpoint]
        saved = settings["restore_from"] and await team.saver.restore()
        if saved and (saved[0] >= own[0] or settings["doubts_checkpoints"]):
            self._world.state_checkers.restored(team, *saved)
            return saved
        return (0, 0) if settings["doubts_checkpoints"] and not settings["restore_from"] else own

    async def _end(self, links, task, team):
        await asyncio.sleep(self.random.uniform(0, 6))
        if task["env"]["REPLICA_GROUP_ID"] == "0":
            self._world.state_checkers.result = team.step, team.weights
        links.tell(0, messages.ReachedEnd(team.step))
        if team.saver:
            await team.saver.save()
        team.has_ended = True

    async def _ask(self, team, relay, request):
        asking = asyncio.ensure_future(relay.unary_unary(protocol.QUORUM)(request))
        while team.saver and not (await asyncio.wait([asking], timeout=_LOOK_SECS))[0]:
            await team.saver.obey()
        return await asking

    async def _train(self, links, task, team, name, relay):
        site, failures = self._world.site, 0
        while len(team.saver.links if team.saver else team.processes) < site.nodes:
            await asyncio.sleep(_LOOK_SECS)
        team.step, team.weights = await self._restore(team, task["hooks"])
        for number in itertools.count():
            if self.last_step and team.step >= self.last_step:
                return await self._end(links, task, team)
            if team.saver:
                await team.saver.obey()
            self._set_waiting(team, True)
            request = protocol.QuorumRequest()
            member = request.requester
            member.replica_id, member.step, member.commit_failures = name, team.step, failures
            member.store_address = name
            try:
                body = await self._ask(team, relay, request.SerializeToString())
            except grpc.aio.AioRpcError:
                return  # as a real manager's ranks do, it hangs
            quorum = protocol.QuorumResponse.FromString(body).quorum
            steps = {self.teams[each.replica_id]: each.step for each in quorum.participants}
            best = max(steps.values())
            self._begin(team, quorum.quorum_id, steps)
            self._set_waiting(team, False)
            await asyncio.sleep(site.step_secs)
            if team.hung:
                return
            self._set_waiting(team, True)
            committed = await team.round.commits(team)
            failures = 0 if committed else failures + 1
            team.pauses = [*team.pauses[-2:], 0.0]
            if failures > 1 and failures.bit_count() == 1:
                links.tell(0, messages.RoundsFail(f"round {number} failed"))
            ahead = sum(step == best for step in steps.values())
            links.tell(0, messages.RoundEnded(best + 1, committed, quorum.quorum_id, ahead, True))
            if committed and team.saver and team is next(iter(steps)):
                team.saver.save_if_due()
            await asyncio.sleep(0)

    def _set_waiting(self, team, waiting):
        if not team.waiting:
            team.pauses[-1] = max(team.pauses[-1], self._loop.now - team.active_at)
        team.waiting, team.active_at = waiting, self._loop.now

    def _begin(self, team, quorum_id, steps):
        key = (quorum_id, max(steps.values()), *map(id, steps))
        if key not in self._rounds or team in self._rounds[key].begun:
            self._rounds[key] = Round(self._world, quorum_id, steps)
        team.round = self._rounds[key]
        team.round.begun.add(team)
        if len(team.round.begun) == len(steps):
            del self._rounds[key]
        # A group that its relay has set back stays behind until it has healed.
        team.step = steps[team]
        for node, order in team.orders:
            team.round.hear(team, node, order)

    def commit(self, round_, teams, alone):
        """`alone` means that the round broke, and that the other members may fail it."""
        self._world.checkers.averaged(round_)
        self._world.checkers.committed(teams, round_.step, alone)
        for team in teams:
            weights = hash((round_.weights[0], *round_.averaged[team][0]))
            team.step, team.committed, team.weights = round_.step, True, weights
            self._saved[round_.step] = weights
        is_island = self._world.checkers.is_island(teams)
        self._world.state_checkers.committed(teams, round_.step, is_island)
        if round_.step % _CHECKPOINT_EVERY == 0 and self._world.site.has_own_checkpoints:
            self.checkpoint = round_.step
