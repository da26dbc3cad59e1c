"""One start of a group's workers on this node, with its store and relay on the first node."""

import asyncio
import contextlib
import os
import signal
import tempfile
import time
from dataclasses import asdict

from ftjobs import PROTOCOL
from ftjobs.agent.attempts import vitals
from ftjobs.agent.attempts.base import Attempt, Node
from ftjobs.agent.attempts.curves import CurveReader
from ftjobs.agent.attempts.saving import SaveOrders
from ftjobs.agent.relay.quorums import Tag
from ftjobs.agent.relay.round_watcher import RoundWatcher
from ftjobs.agent.relay.rules import Rules
from ftjobs.agent.relay.server import Relay
from ftjobs.history.rank_logs import LogReader
from ftjobs.jobs import workload
from ftjobs.model import agent_messages as wire
from ftjobs.model import events
from ftjobs.model import worker_messages as messages
from ftjobs.model.job_names import job_name
from ftjobs.network import addresses
from ftjobs.worker.process.processes import DUMP_ALL_STACKS, DUMP_MAIN_STACK, signal_main_thread

_DUMP_SECS = 0.5
_RUNNERS_WORD_SECS = 1
_MAX_ERROR_CHARACTERS = 300
_TIMER_FILE = "TORCHELASTIC_TIMER_FILE"


class TrainingAttempt(Attempt):
    def __init__(self, node: Node, assignment: wire.Assignment) -> None:
        super().__init__(node, assignment)
        place, report = node.place, node.report
        self._assigned, self._replica_count = assignment, assignment.replica_count
        self._store_address: asyncio.Future[str] = asyncio.Future()
        self._curves = CurveReader(
            LogReader(place.run, place.group, self.number, rank=0),
            workload.curves_of(place.config),
            lambda step, values: report(events.CurvesRead(**self.whose, step=step, values=values)),
            lambda message: report(events.Notice(message=message)),
        )
        self._rounds = RoundWatcher(self.whose, report, self._give_up_quorum, self._curves)
        self._vitals: dict[int, vitals.RankVitals] = {}
        self._last_vitals: wire.Vitals | None = None
        self._timer_file: str | None = None
        self.relay: Relay | None = None
        if place.node == 0:
            self.relay = Relay(self._make_rules(), place.token, node.look_for_news)
        self._saves = SaveOrders(self.links.broadcast, self.relay)
        self._can_save = False
        self._runners_stop: asyncio.Future[wire.Stop] = asyncio.Future()

    def assign(self, assignment: wire.Assignment) -> None:
        super().assign(assignment)
        if assignment.store_address and not self._store_address.done():
            self._store_address.set_result(assignment.store_address)
        self._replica_count = assignment.replica_count
        self._send_settings()
        if assignment.stop and not self._runners_stop.done():
            self._runners_stop.set_result(assignment.stop)
        self._saves.give(assignment.save_for)

    def learn(self, facts: wire.Facts) -> None:
        if self.relay and not self.exited:
            self.relay.learn(facts)

    def interrupt(self, order: wire.Interrupt) -> None:
        self.links.broadcast(messages.GiveUpQuorum(order.quorum_id, order.regroup, order.left_out))

    async def pass_on(self, trap: wire.Trap) -> None:
        """In a task, as faults are, so that a fault gets to the rank before its trap is lifted."""
        laid = messages.LayTrap(trap.number, trap.during, trap.at_step)
        self.links.send(trap.rank, messages.LiftTrap(trap.number) if trap.is_lifted else laid)

    def in_use(self) -> bool:
        return bool(self.workers) and not self.exited

    def vitals(self) -> wire.Vitals | None:
        # Once it is stopping, the last answer stands, so that the blamed rank stays named.
        if not self.stopping:
            live = {r: v for r, v in self._vitals.items() if not self.workers[r].exit.done()}
            for rank in live.values():
                if self.relay and rank.pulse is None:  # without hooks, quorums are all we see
                    rank.active_at = max(rank.active_at, self.relay.rules.granted_at)
            queueing = self.relay is None or self.relay.rules.asking or self._rounds.healing
            quorum_id = self._rounds.quorum_id
            self._last_vitals = vitals.summarise(self.number, live, queueing, quorum_id)
            if self._last_vitals and len(live) < len(self._vitals):
                self._last_vitals.pace = None  # a rank that has exited waits for no laggard
        return self._last_vitals

    async def start(self) -> None:
        config = self.place.config
        for directory in (self.logs, self.place.checkpoints):
            with contextlib.suppress(OSError):  # a full disk must not stop a restart
                await asyncio.to_thread(directory.mkdir, parents=True, exist_ok=True)
        relay_url = None
        if self.relay:
            relay_url = await self.relay.start()
            fixed = self.place.store_port
            ports = [fixed] if fixed else addresses.candidate_ports(config.network.ports)
            port = await self.start_service("store", host=self.place.service_host, ports=ports)
            store_address = self.announce(port)
        else:
            store_address = await self._store_address
        own_env = await self._start_timers()
        count, will_heal = self._assigned.replica_count, self._assigned.will_heal
        command, code = self.place.command(count), self.place.code(self._assigned.snapshot)
        fills_it_in = any("{replica_count}" in value for value in config.env.values())
        # Nothing tells whether a program with no hooks reads the variable.
        if fills_it_in or config.no_python or command != self.place.command(count + 1):
            self.report(events.GroupCountUsed(**self.whose))
        own_env["FTJOBS_WILL_HEAL"] = str(int(will_heal))
        if self._assigned.final_step is not None:
            command = self.place.command(count, as_group=0)
            own_env |= self.place.env_as_first_group(count)
        for rank in self.place.ranks:
            env = self.place.rank_env(rank, self.number, count, store_address, relay_url)
            task = {
                "run": "worker",
                "protocol": PROTOCOL,
                **asdict(command),
                "rank": rank,
                "env": env | own_env,
                "socket": self.links.address,
                "code": asdict(code),
                "title": f"{self.place.title} rank {rank}: {os.path.basename(command.target)}",
                "warm": self.place.starts_warm,
                "hooks": asdict(self.place.hook_settings(self._assigned)),
            }
            self.workers[rank] = await self.forks.spawn(task, self.logs / f"rank-{rank}.log")
            self._vitals[rank] = vitals.RankVitals(self.workers[rank].pid, time.monotonic())

    async def end_workers(self, stop: wire.Stop) -> None:
        if self.relay and stop.failed:
            await self.relay.close()
        if stop.dump_stacks:
            for rank in self.workers:
                path = self.logs / f"flight-recorder-{rank}"
                self.links.send(rank, messages.DumpFlightRecorder(str(path)))
            await self.dump_stacks()
            await self.dump_stacks(DUMP_ALL_STACKS)  # last, when a crash loses nothing
        number, deadline = signal.Signals[stop.signal], time.monotonic() + stop.grace_secs
        self.links.broadcast(messages.AgentLeaves())
        if self._can_save and self.workers and await self._is_to_save(stop):
            # A script with a handler of its own needs some of the time too.
            has_all = all(self._is_deferred(rank, number) for rank in self.workers)
            secs = (deadline - time.monotonic()) / (1 if has_all else 2)
            await self._saves.save_before_the_end(self.workers, secs)
        for rank in self.workers:
            self._signal(rank, number)
        if self.relay:  # such a script may want to end its step
            self.relay.pause(False)
        if exits := [worker.exit for worker in self.workers.values()]:
            await asyncio.wait(exits, timeout=max(0, deadline - time.monotonic()))

    async def _is_to_save(self, stop: wire.Stop) -> bool:
        """After a signal, only the runner knows whether another group will keep the state."""
        if stop.save is not None:
            return stop.save
        await asyncio.wait([self._runners_stop], timeout=_RUNNERS_WORD_SECS)
        return not self._runners_stop.done() or bool(self._runners_stop.result().save)

    def _is_deferred(self, rank: int, number: signal.Signals) -> bool:
        pulse = self._vitals[rank].pulse if rank in self._vitals else None
        return pulse is not None and number in pulse.deferred_signals

    def _signal(self, rank: int, number: signal.Signals) -> None:
        # A shell passes no signal on. But a script needs its DataLoader's processes while it saves.
        to_group = number == signal.SIGTERM and self.place.config.no_python
        worker = self.workers[rank]
        worker.send(signal.SIGKILL if self._is_deferred(rank, number) else number, to_group)
        worker.send(signal.SIGCONT, to_group=True)

    async def dump_stacks(self, number: int = DUMP_MAIN_STACK) -> None:
        """Has each rank write to its log. A stopped rank is continued, and writes first."""
        if not self.place.config.no_python:
            for worker in self.workers.values():
                if not worker.exit.done():
                    signal_main_thread(worker.pid, number)
                    worker.send(signal.SIGCONT)
            await asyncio.sleep(_DUMP_SECS)

    async def sweep(self, spare: list[int]) -> None:
        if self.relay:
            await self.relay.close()
        await super().sweep(spare)
        await self._curves.close()
        if self._timer_file:
            with contextlib.suppress(OSError):
                os.unlink(self._timer_file)

    def handle_message(self, rank: int, message: object) -> None:
        match message:
            case messages.Pulse() if rank in self._vitals:
                self._vitals[rank].note_pulse(message)
            case messages.RoundEnded():
                self._rounds.round_ended(message)
            case messages.RoundsFail():
                error = self._first_line(message.error)
                self.report(events.RoundsFailing(**self.whose, rank=rank, error=error))
            case messages.GaveBadGradients():
                self.report(events.BadGradients(**self.whose, rank=rank, **vars(message)))
            case messages.Spiked():
                self.report(events.GradientSpiked(**self.whose, rank=rank, **vars(message)))
            case messages.FoundNotFinite():
                self.report(events.StateNotFinite(**self.whose, rank=rank, **vars(message)))
            case messages.LoadedCheckpoint() if rank == 0:
                name = self.place.redact(message.name)
                self.report(events.CheckpointLoaded(**self.whose, name=name))
            case messages.UsesCode():
                self.report(events.CodeSeen(**self.whose, files=message.files))
            case messages.Fetched():
                self.report(events.StateFetched(**self.whose, rank=rank, **vars(message)))
            case messages.Fingerprinted():
                self.report(wire.Fingerprint(**self.whose, **vars(message)))
            case messages.CountsSteps():
                self.report(events.OwnCountSeen(**self.whose, **vars(message)))
            case messages.LacksTorchft():
                self.report(events.NoTorchftSeen(**self.whose))
            case messages.ReadsGroupCount():
                self.report(events.GroupCountUsed(**self.whose))
            case messages.FoundSave():
                self.report(events.SaveFound(**self.whose, step=message.step))
            case messages.BeganSave():
                self._saves.note_progress()
                if rank == 0:
                    self.report(events.SaveBegan(**self.whose, step=message.step))
            case messages.Saved():
                self.report(events.StateSaved(**self.whose, **vars(message)))
            case messages.CouldNotSave():
                error = self._first_line(message.error)
                self.report(events.SaveFailed(**self.whose, step=message.step, error=error))
            case messages.Settled():
                self._saves.note_settled(rank, message)
                message.error = message.error and self._first_line(message.error)
                if rank == 0:
                    self.report(events.SaveSettled(**self.whose, **vars(message)))
            case messages.ReachedEnd():
                self.report(events.EndReached(**self.whose, step=message.step))
            case messages.SprangTrap():
                self.report(wire.TrapSprung(**self.whose, number=message.number))
            case messages.Leads():
                self._rounds.leads = message.leads
                self.report(events.LeadChanged(**self.whose, leads=message.leads))
            case messages.Logged():
                self._curves.note_logged(message.step, message.values)
            case messages.Hooked():
                self._can_save = "saves" in message.hooks
                self._send_settings()  # it may have been set since this rank started
                if rank == 0:
                    self._rounds.hooks_report_rounds = "rounds" in message.hooks
                    self._rounds.leads = self.place.group == 0 if "loop" in message.hooks else None
                    self.report(events.HooksInstalled(**self.whose, **vars(message)))
            case messages.Failing() if rank in self.workers and not self.stopping:
                # Python waits for its threads at exit, and torchft's can be waiting for a quorum.
                grace = wire.Stop.after_failure(self.place.config.recovery).grace_secs
                self.failing[rank] = message.has_traceback
                loop = asyncio.get_running_loop()
                loop.call_later(grace, self.workers[rank].send, signal.SIGKILL)
            case messages.FaultOutcome(missed=str(reason)):
                self.report(events.FaultMissed(fault=message.fault, reason=reason))
            case messages.FaultOutcome():
                self.report(events.FaultDelivered(fault=message.fault))
            case _:
                super().handle_message(rank, message)

    def _first_line(self, error: str) -> str:
        return self.place.redact(error).partition("\n")[0][:_MAX_ERROR_CHARACTERS]

    def _send_settings(self) -> None:
        times = self.place.config.recovery
        settings = times.hang_timeout_secs, times.checkpoint_secs, self._replica_count
        self.links.broadcast(messages.Reconfigure(*settings))

    def _make_rules(self) -> Rules:
        place, recovery = self.place, self.place.config.recovery
        regroups = recovery.assist and recovery.finish_step is not False
        tag = Tag(**self.whose, floor=0, replica_id="", regroups=regroups)
        # A manager with no relay may come to the user's own lighthouse, and needs the real ids.
        aliased = recovery.assist and not place.config.lighthouse.address
        alias = job_name(place.run.run_id, place.group, place.launch) if aliased else None
        return Rules(tag, alias, self._rounds, place.config.min_replicas)

    async def _start_timers(self) -> dict[str, str]:
        env = {**os.environ, **self.place.config.env}
        if env.get("TORCHELASTIC_ENABLE_FILE_TIMER") != "1":
            return {}
        # Groups can share a node, so a named file gets a suffix too.
        base = env.get(_TIMER_FILE) or os.path.join(tempfile.gettempdir(), "timers")
        self._timer_file = f"{base}-{self.links.address[-12:]}"
        run_id = self.place.run.run_id
        await self.start_service("watchdog", ports=[0], file=self._timer_file, run_id=run_id)
        return {_TIMER_FILE: self._timer_file}

    def _give_up_quorum(self, given_up: messages.GiveUpQuorum) -> None:
        order = wire.Interrupt(**self.whose, **vars(given_up))
        self.interrupt(order)
        if self.place.config.nodes > 1:
            self.report(order)
