"""One run on a simulated cluster: the real runner and agents, with everything around them faked."""

import asyncio
import contextlib
import math
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import grpc

from ftjobs.agent import health, node, serving
from ftjobs.agent.attempts import base, lighthouse, training, vitals
from ftjobs.history import files, records, run_dir
from ftjobs.jobs import gpus
from ftjobs.model import events as ev
from ftjobs.model import urls
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import FtjobsError, UnreachableError
from ftjobs.model.job_names import job_name, launch_named, runner_job_name
from ftjobs.network import addresses, rpc
from ftjobs.runner import detached, in_process, lease
from ftjobs.runner.main_loop import Runner
from ftjobs.runner.supervisor import CRASHED
from tests.simulation.checkers import Checkers, Violation
from tests.simulation.disk import Disk
from tests.simulation.network import Network
from tests.simulation.processes import Process, VirtualLoop, current
from tests.simulation.scheduler import Scheduler, SimulatedBackend
from tests.simulation.state_checkers import StateCheckers
from tests.simulation.training import Forks, Links, Training

LOGIN = "login"
RUN_ID = "run-abc123"
_EPOCH = 1_000_000.0
_START_SECS = 0.5
_ROUTINE = (ev.StepCommitted, ev.HooksInstalled)


@dataclass
class Site:
    """The shape of a cluster, and of the run on it."""

    groups: int = 3
    most_groups: int = 3
    min_replicas: int = 1
    nodes: int = 1
    # One process stands for all of a node's ranks, but each has its own allreduces.
    ranks_per_node: int = 1
    step_secs: float = 2
    detached: bool = False
    hosts: int = 8
    # Jobs that fit on one host.
    slots: int = 1
    # Jobs that a user may have, queued ones included.
    job_limit: int | None = None
    time_limit_secs: float | None = None
    node_timeout_secs: float = 60
    disk_over_the_network: bool = False
    spare_nodes: int = 0
    # How long the health check takes, if there is one.
    check_secs: float | None = None
    # Whether ftjobs saves the state, and whether the script does.
    saves: bool = False
    has_own_checkpoints: bool = True


class World(contextlib.ExitStack):
    def __init__(self, site, seed=0, say=print):
        """`say` gets the trace. pytest shows what was printed if a test fails."""
        super().__init__()
        self._say = say
        self.site, self.random = site, random.Random(seed)
        self.loop = VirtualLoop()
        self.network = Network(self.loop)
        self.disk = Disk(self.loop, self.network, site.disk_over_the_network)
        self.scheduler = Scheduler(self.loop, self.network, site, self._start_job)
        self.training = Training(self, seed)
        self.checkers = Checkers(self)
        self.state_checkers = StateCheckers(self)
        self.scheduler.on_order = self.disk.on_history_write = self.checkers.runner_acts
        self.scheduler.on_false_start = self.checkers.job_fails_to_start
        self.config = RunConfig.model_validate(
            {
                "scheduler": "slurm",
                "replica_count": site.groups,
                "min_replicas": site.min_replicas,
                "nodes": site.nodes,
                "nproc_per_node": 1,
                "spare_nodes": site.spare_nodes,
                "health_check": site.check_secs and "simulated",
                "lighthouse": {"heartbeat_timeout_secs": 2},
                "recovery": {
                    "hang_timeout_secs": 150,
                    "startup_timeout_secs": 300,
                    "spare_wait_secs": 200,
                    "allow_restart_from_zero": True,
                    "checkpoints": site.saves,
                },
            }
        )
        # Its name begins as the run's jobs do.
        self.strangers_job = self.scheduler.add(f"{RUN_ID}-notes", after="never", nodes=10**6)
        self.processes, self.events = [], []
        self.stopping = False
        # Until when the health check fails on each host.
        self.unfit_until = {}
        # While this is set, the user resumes a run that has no runner.
        self.attended = True
        self._runners = []

    def __enter__(self):
        directory = tempfile.mkdtemp(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
        self.callback(shutil.rmtree, directory)
        self._patch()
        self.callback(self.loop.close)
        self.callback(setattr, self.checkers, "watching", False)
        self.run = run_dir.RunDir(self.disk.path(directory) / RUN_ID)
        self.run.create(self.config)
        self.disk.synced_size = self.run.history.stat().st_size
        self.note(self.site)
        self._play_the_user()
        return self

    def note(self, line):
        self._say(f"{self.loop.time():8.2f} {line}")

    def wait(self, secs):
        self.loop.advance(secs)

    def wait_until(self, condition, what, secs=900):
        deadline = self.loop.now + secs
        while not condition():
            if self.loop.now > deadline:
                raise Violation(f"{what}: not within {secs} s")
            self.wait(0.5)

    def wait_training(self, secs=900):
        """Until every group has committed a new step, and a runner knows that they all train."""
        since = self.loop.now

        def all_train():
            if self.site.spare_nodes:
                self.scheduler.make_up_for_idle_batch_hosts()
            state, checkers = self.runner and self.runner.state, self.checkers
            return state and (
                state.ending
                or (
                    checkers.step_at > since
                    and sorted(team.group for team in checkers.members if team.alive)
                    == [group.number for group in state.trainers()]
                    == [group.number for group in state.holders()]
                )
            )

        self.wait_until(all_train, "every group trains again", secs)

    def stop(self):
        self.stopping = True
        self.wait_ended()

    def wait_ended(self, secs=900):
        self.wait_until(
            lambda: (
                self.scheduler.live_jobs() == [self.strangers_job]
                and not any(process.alive for process in self.processes)
                and run_dir.has_ended(self.run)
            ),
            "nothing is left once the run ends",
            secs,
        )

    @property
    def runner(self):
        """The newest runner, if it is alive."""
        return self._runners[-1] if self._runners and self._runners[-1].process.alive else None

    def recorded(self, kind, **fields):
        events = (event for event in self.events if isinstance(event, kind))
        return [e for e in events if all(getattr(e, k) == v for k, v in fields.items())]

    def team(self, group):
        return next((t for t in reversed(self.training.live_teams()) if t.group == group), None)

    def job_of(self, group, launch):
        name = job_name(RUN_ID, group, launch)
        return next((job for job in self.scheduler.jobs.values() if job.name == name), None)

    def has_had_agents(self, host, since):
        return any(
            host in job.hosts and not _is_runner(job) and (job.ended_at or since) >= since
            for job in self.scheduler.jobs.values()
        )

    def spawn(self, name, host, main, job=None, parent=None):
        async def report_errors():
            await asyncio.sleep(_START_SECS)
            try:
                return await main()
            except FtjobsError as error:
                self.note(f"{name} on {host} fails: {error}")
                return 1

        process = Process(self.loop, name, host, parent)
        process.job = job
        self.processes = [each for each in self.processes if each.alive] + [process]
        return process.run(report_errors())

    def _start_job(self, job):
        self.note(f"job {job.job_id}, {job.name}, starts on {','.join(job.hosts)}")
        if _is_runner(job):
            job.processes = [self.spawn("supervisor", job.hosts[0], lambda: self._supervise(job))]
            job.processes[0].job = job
            job.processes[0].on_exit.append(lambda: setattr(job, "last_alive_at", self.loop.now))
            return
        for number, host in enumerate(job.hosts):
            place = (self.run, (*launch_named(RUN_ID, job.name), number))
            serve = lambda place=place: serving.serve_run(*place)  # noqa: E731
            job.processes.append(self.spawn("agent", host, serve, job))

    async def _check_health(self, place):
        await asyncio.sleep(self.site.check_secs)
        if self.unfit_until.get(current().host, 0) > self.loop.now:
            self.checkers.found_unfit(current())
            return "simulated"

    async def _start_guest(self, *command):
        numbers = [int(word.rpartition("=")[2]) for word in command[4:] if word != "--inside"]
        serve = lambda: serving.serve_run(self.run, tuple(numbers[:3]), tuple(numbers[3:]))  # noqa: E731
        self.spawn("agent", current().host, serve, current().job, parent=current())
        return SimpleNamespace(wait=asyncio.Future)

    async def _supervise(self, job):
        """What `ftjobs.runner.supervisor` does with real processes."""
        supervisor, signalled = current(), []

        async def serve():
            if not run_dir.has_ended(self.run):
                return await detached.take_over(SimulatedBackend(self, job))

        while True:
            child, exited = (
                self.spawn("runner", supervisor.host, serve, job, supervisor),
                asyncio.Event(),
            )
            child.on_exit.append(exited.set)
            supervisor.handlers[signal.SIGTERM] = (
                lambda child=child: (signalled.append(1), child.signal(signal.SIGTERM)),
            )
            await exited.wait()
            if signalled or 0 <= child.code != CRASHED:
                return child.code

    def _play_the_user(self):
        """Starts the run, resumes it whenever it has no runner, and stops it when it is time."""
        self.loop.later(self.random.uniform(1, 20), self._play_the_user)
        if self.stopping and self.runner:
            self.runner.process.soon(self.runner.stop, "stopped by request")
        jobs = [job for job in self.scheduler.jobs.values() if _is_runner(job)]
        at_work = any(p.alive and p.name != "agent" for p in self.processes)
        if at_work or not self.attended or run_dir.has_ended(self.run):
            return
        backend = SimulatedBackend(self)

        async def attend():
            stop = lambda runner: self.stopping and runner.stop("stopped by request")  # noqa: E731
            await in_process.run_runner(backend, stop)

        if self.stopping or not self.site.detached:
            self.spawn("runner", LOGIN, attend)
        elif all(job.ended_at is not None for job in jobs):
            if ran := [job for job in jobs if job.started_at is not None]:
                self.checkers.no_runner_is_left(max(ran, key=lambda job: job.ended_at))
            self.note("the user starts a runner")
            self.scheduler.add(runner_job_name(RUN_ID))

    def _watch_runner(self, runner):
        def note(event):
            self.events.append(event)
            if not isinstance(event, _ROUTINE):
                fields = event.model_dump(exclude={"at", "type"}, exclude_defaults=True)
                self.note(f"runner {runner.lease.generation}: {event.type} {fields}")
            self.checkers.recorded(event)

        runner.process = current()
        runner.process.generation = runner.lease.generation
        runner.journal.listeners.append(note)
        self._runners = [runner]
        if runner.lease.generation > 1:
            self.state_checkers.note_trouble(0)
        self.checkers.runner_started(runner)
        self.note(f"runner {runner.lease.generation} starts on {runner.process.host}")

    def _patch(self):
        loop, serve, renew = self.loop, Runner.serve, lease.Lease.renew
        clock = SimpleNamespace(monotonic=loop.time, time=lambda: _EPOCH + loop.time())
        host = SimpleNamespace(gethostname=lambda: current().host)

        def watched_serve(runner):
            self._watch_runner(runner)
            return serve(runner)

        def renew_in_order(held):
            renew(held)
            if loop.lag > 1:  # it saw the disk as it was before the stall, and not after it
                held._renewed_at = -math.inf

        def ask_for_status(address, *_):
            there, port = urls.split_host_port(address)
            server = self.network.servers.get(port)
            reached = server and self.network.connects(current().host, there)
            if not (reached and server.process.paused_until <= loop.now):
                loop.lag += 2
                raise UnreachableError("no answer")

        def started(pid):
            return next((1.0 for p in self.processes if p.pid == pid and p.alive), None)

        stand_ins = [
            (asyncio, "create_subprocess_exec", self._start_guest),
            (grpc.aio, "server", self.network.server),
            (grpc.aio, "insecure_channel", self.network.channel),
            (rpc, "dial", lambda address, *_: self.network.channel(address)),
            (addresses, "advertised_host", lambda config: current().host),
            (addresses, "is_loopback", lambda host: False),
            (gpus, "visible_gpus", lambda config: []),
            (health, "command_problem", self._check_health),
            (records, "os", self.disk.os_for_the_history()),
            (files, "open", self.disk.open),
            (files, "os", self.disk.os_for_files()),
            (serving, "socket", host),
            (node, "ForkClient", lambda *_: Forks(self.training)),
            (base, "WorkerLinks", lambda handle: Links(self.training, handle)),
            (training, "signal_main_thread", lambda *_: None),
            (vitals.RankVitals, "note_writes", lambda *_: None),
            (lighthouse.LighthouseAttempt, "in_use", lambda attempt: not attempt.exited),
            (lease.Lease, "renew", renew_in_order),
            (lease, "socket", host),
            (lease, "os", SimpleNamespace(getpid=lambda: current().pid)),
            (lease, "call_runner", ask_for_status),
            (lease, "_machine", lambda: current().host),
            (lease, "_started", started),
            (detached, "say", lambda line: None),
            (Runner, "serve", watched_serve),
        ]
        ours = [module for name, module in sys.modules.items() if name.startswith("ftjobs.")]
        stand_ins += [(each, "time", clock) for each in ours if vars(each).get("time") is time]
        for owner, name, value in stand_ins:
            self.enter_context(mock.patch.object(owner, name, value))
        self.enter_context(mock.patch.dict(os.environ, clear=True))


def _is_runner(job):
    return job.name == runner_job_name(RUN_ID)
