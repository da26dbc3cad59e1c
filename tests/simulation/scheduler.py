"""A small Slurm: a queue, nodes with slots, time limits, and a controller that can be cut off."""

import collections
import signal
from dataclasses import dataclass, field

from torchx.specs import AppState

from ftjobs.jobs import apps
from ftjobs.model.errors import RejectedForNowError, UnreachableError
from ftjobs.platforms.backend import Forecast, JobInfo, NamedJobsBackend
from tests.simulation.processes import current

HEAD = "head"
_KILL_WAIT_SECS = 30
_PURGE_SECS = 300
_CALL_SECS, _CALL_TIMEOUT_SECS = 0.02, 10
_PASS_SECS = 1


@dataclass(eq=False)
class QueuedJob:
    name: str
    job_id: str
    nodes: int
    exclude: list = field(default_factory=list)
    after: str | None = None
    hosts: list = field(default_factory=list)
    processes: list = field(default_factory=list)
    started_at: float | None = None
    # How it is ending, once that is settled.
    cause: str | None = None
    ended_at: float | None = None
    # A fault has struck it.
    hurt: bool = False
    script_failed: bool = False
    made_up_for: bool = False
    last_alive_at: float = 0.0

    @property
    def running(self):
        return self.started_at is not None and self.ended_at is None


class Scheduler:
    def __init__(self, loop, network, site, start_job):
        self._loop, self._network, self._site = loop, network, site
        self._start_job = start_job
        self.hosts = [f"n{number}" for number in range(site.hosts)]
        self.jobs = {}
        # Until when each kind of trouble lasts.
        self.trouble = collections.defaultdict(float)
        # Jobs fail there before their first process starts.
        self.broken_until = collections.defaultdict(float)
        self._answered_at = dict.fromkeys(self.hosts, 0.0)
        self.on_order = self.on_false_start = lambda job: None
        loop.later(_PASS_SECS, self._pass)

    def has(self, trouble):
        return self.trouble[trouble] > self._loop.now

    def live_jobs(self):
        return [job for job in self.jobs.values() if job.ended_at is None]

    def add(self, name, nodes=1, exclude=(), after=None):
        job_id = str(next(self._loop.numbers))
        job = self.jobs[job_id] = QueuedJob(name, job_id, nodes, list(exclude), after)
        return job

    def end(self, job, cause):
        if job.ended_at is not None or job.cause:
            return
        job.cause = cause
        if job.started_at is None or cause == "node-lost":
            job.ended_at = self._loop.now
        self._signal(job, signal.SIGTERM)
        self._loop.later(_KILL_WAIT_SECS, self._signal, job, signal.SIGKILL)

    def shrink(self, job, keep):
        leaving = [host for host in job.hosts[1:] if host not in keep]
        job.hosts = [host for host in job.hosts if host not in leaving]
        self._signal(job, signal.SIGKILL, leaving)

    def make_up_for_idle_batch_hosts(self):
        """The documented limit: a job keeps its first node, so a tight cluster needs one more."""
        for job in self.live_jobs():
            if job.processes[1:] and not job.processes[0].alive and not job.made_up_for:
                job.made_up_for = True
                self.hosts.append(host := f"n{len(self.hosts)}")
                self._answered_at[host] = self._loop.now

    def free_hosts(self, exclude=()):
        """As Slurm does, it fills the first node before it uses the second."""
        used = collections.Counter(
            h for job in self.jobs.values() if job.running for h in job.hosts
        )
        return [
            host
            for host in self.hosts
            if used[host] < self._site.slots
            and host not in exclude
            and self._answered_at[host] > self._loop.now - 2 * _PASS_SECS
        ]

    def view(self, job):
        if job.ended_at is not None:
            cause = job.cause or "job-failed"
            return JobInfo(
                job.name, job.job_id, AppState.FAILED, cause, cause, host=[*job.hosts, None][0]
            )
        if job.started_at is None:
            return JobInfo(job.name, job.job_id, AppState.PENDING, "PENDING")
        if job.cause:
            return JobInfo(job.name, job.job_id, AppState.RUNNING, "COMPLETING", cleaning_up=True)
        limit = self._site.time_limit_secs
        left = limit and max(0, job.started_at + limit - self._loop.now)
        return JobInfo(job.name, job.job_id, AppState.RUNNING, "", "job-failed", left, limit)

    def _signal(self, job, number, hosts=None):
        for process in (each for each in job.processes if hosts is None or each.host in hosts):
            self._network.send(
                lambda p=process: self._network.connects(HEAD, p.host) or not p.alive,
                lambda p=process: p.signal(number),
            )

    def _pass(self):
        self._loop.later(_PASS_SECS, self._pass)
        now = self._loop.now
        for host in self.hosts:
            if self._network.connects(HEAD, host):
                self._answered_at[host] = now
        if self.has("controller down"):
            return
        for job in list(self.jobs.values()):
            if job.running:
                self._watch(job, now)
            elif job.ended_at is None:
                self._try_to_start(job)
            elif job.ended_at < now - _PURGE_SECS and not any(p.alive for p in job.processes):
                del self.jobs[job.job_id]

    def _watch(self, job, now):
        if self._site.spare_nodes:  # with --no-kill, a job needs only its batch host
            timeout = self._site.node_timeout_secs
            job.hosts[1:] = [h for h in job.hosts[1:] if now - self._answered_at[h] <= timeout]
        silence = now - min(self._answered_at[host] for host in job.hosts)
        limit = self._site.time_limit_secs
        if silence > self._site.node_timeout_secs:
            job.hurt = True
            self.end(job, "node-lost")
            job.ended_at = now
        elif not silence and not any(process.alive for process in job.processes):
            job.ended_at = now
        elif limit and now > job.started_at + limit and job.processes:
            job.hurt = True
            self.end(job, "time-limit")

    def _try_to_start(self, job):
        before = self.jobs.get(job.after)
        if self.has("busy") or self.has("drained") or (before and before.ended_at is None):
            return
        hosts = self.free_hosts(job.exclude)[: job.nodes]
        if len(hosts) == job.nodes:
            job.hosts, job.started_at = hosts, self._loop.now
            if self.broken_until[hosts[0]] > self._loop.now:
                job.hurt = True
                self.on_false_start(job)
            else:
                self._start_job(job)


class SimulatedBackend(NamedJobsBackend):
    busy_poll_secs, quiet_poll_secs, submit_gap_secs = 2, 60, 0.1

    def __init__(self, world, job=None):
        super().__init__(world.run, world.config)
        self._world, self._scheduler, self._job = world, world.scheduler, job

    def _submit_dryrun(self, app, cfg):
        raise NotImplementedError

    def schedule(self, dryrun_info):
        raise NotImplementedError

    def launch(self, app):
        scheduler, (role,) = self._scheduler, app.roles
        self._reach()
        scheduler.on_order(None)
        limit = self._world.site.job_limit
        ours = [job for job in scheduler.live_jobs() if job is not self._world.strangers_job]
        if scheduler.has("drained") or (limit and len(ours) >= limit):
            raise RejectedForNowError("Required partition not available (inactive or drain)")
        request = (
            app.name,
            role.num_replicas,
            role.metadata.get(apps.AVOID_HOSTS, ()),
            role.metadata.get(apps.START_AFTER_JOB),
        )
        if scheduler.has("replies lost"):
            self._world.loop.later(self._world.random.choice([0, 5, 30]), scheduler.add, *request)
            self._time_out()
        return scheduler.add(*request).job_id

    def forecast(self, app):
        self._reach()
        (role,) = app.roles
        hosts = self._scheduler.free_hosts(role.metadata[apps.AVOID_HOSTS])[: role.num_replicas]
        return Forecast(0, hosts) if len(hosts) == role.num_replicas else None

    def find(self, names):
        return [job for job in self.run_jobs() if job.name in names]

    def run_jobs(self):
        self._reach()
        jobs = self._scheduler.jobs.values()
        return [self._scheduler.view(j) for j in jobs if j.name.startswith(f"{self.run.run_id}-")]

    def cancel_all(self, job_ids):
        self._reach()
        if self._scheduler.has("cancels fail"):
            raise UnreachableError("scancel failed")
        for job_id in job_ids:
            if job := self._scheduler.jobs.get(job_id):
                self._scheduler.on_order(job)
                self._scheduler.end(job, "cancelled")

    def shrink(self, job_id, keep):
        self._reach()
        if job := self._scheduler.jobs.get(job_id):
            self._scheduler.on_order(job)
            self._scheduler.shrink(job, keep)

    def own_job(self):
        return self._job and (self._job.name, self._job.job_id)

    def _reach(self):
        loop, scheduler = self._world.loop, self._scheduler
        if scheduler.has("controller down") or not self._world.network.connects(
            current().host, HEAD
        ):
            self._time_out()
        loop.lag += self._world.random.uniform(1, 8) if scheduler.has("slow") else _CALL_SECS

    def _time_out(self):
        self._world.loop.lag += _CALL_TIMEOUT_SECS
        raise UnreachableError("Socket timed out on send/recv operation")
