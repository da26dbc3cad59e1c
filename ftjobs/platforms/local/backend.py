"""TorchX's local scheduler, changed so that jobs outlive the runner and can be adopted."""

from __future__ import annotations

import contextlib
import io
import os
import re
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import psutil
from torchx import specs
from torchx.schedulers.local_scheduler import CWDImageProvider, LocalScheduler, PopenRequest

from ftjobs.history.run_dir import RunDir
from ftjobs.model.causes import Cause
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import RejectedError
from ftjobs.model.job_names import job_name, runner_job_name
from ftjobs.platforms.backend import Backend, JobInfo

_KILL_MARGIN_SECS = 5


@dataclass
class _LocalJob:
    job_id: str
    processes: list[psutil.Process] = field(default_factory=list)
    # Empty for an adopted job, whose exit codes only its parent can learn.
    children: list[subprocess.Popen[bytes]] = field(default_factory=list)
    cancelled_at: float | None = None


class LocalBackend(LocalScheduler, Backend):
    busy_poll_secs = 0.2
    quiet_poll_secs = 1
    submit_gap_secs = 0

    def __init__(self, run: RunDir, config: RunConfig) -> None:
        # Not LocalScheduler's, which takes over SIGINT and SIGTERM.
        Backend.__init__(self, run, config)
        self._image_provider_class = CWDImageProvider
        self._extra_paths = []
        self._jobs: dict[str, _LocalJob] = {}
        self._adopted = False

    def schedule(self, dryrun_info: specs.AppDryRunInfo[PopenRequest, Any]) -> str:
        assert dryrun_info.app is not None
        name = dryrun_info.app.name
        job = self._jobs[name] = _LocalJob(job_id="")
        try:
            with io.FileIO(self._log_path(name), "ab") as log:
                for replicas in dryrun_info.request.role_params.values():
                    for replica in replicas:
                        env = self._get_replica_env(replica)
                        child = self.run_local_job(replica.args, env, log, log, str(self.run.path))
                        job.children.append(child)
                        job.processes.append(psutil.Process(child.pid))
        except OSError as error:
            _send(job, signal.SIGKILL)
            raise RejectedError(f"cannot start {name}: {error}") from None
        job.job_id = str(job.children[0].pid)
        return job.job_id

    def find(self, names: Collection[str]) -> list[JobInfo]:
        if not self._adopted:
            self._adopt()
        jobs = [self._inspect(name, self._jobs[name]) for name in names if name in self._jobs]
        for job in jobs:
            if job.ended:
                del self._jobs[job.name]
        return jobs

    def run_jobs(self) -> list[JobInfo]:
        self._adopt()
        return [self._inspect(name, job) for name, job in self._jobs.items()]

    def cancel_all(self, job_ids: Collection[str]) -> None:
        if not self._adopted:
            self._adopt()
        for job in list(self._jobs.values()):  # the punisher cancels from another thread
            if job.job_id in job_ids and job.cancelled_at is None:
                job.cancelled_at = time.monotonic()
                _send(job, signal.SIGTERM)
                _send(job, signal.SIGCONT)

    def dead_node(self, job: JobInfo) -> tuple[str, Cause] | None:
        has_failed = any(child.poll() for child in self._jobs[job.name].children)
        return (socket.gethostname(), "job-failed") if has_failed else None

    def preview(self, app: specs.AppDef) -> str:
        request = self._torchx().dryrun(app, self.backend).request
        replicas = [replica for role in request.role_params.values() for replica in role]
        return "\n".join(shlex.join(replica.args) for replica in replicas)

    def close(self) -> None:
        """Leaves the jobs running."""

    def _get_app_log_dir(self, app_id: str, cfg: Any) -> str:
        return str(self.run.logs / "jobs")

    def _log_path(self, name: str) -> str:
        try:
            self.run.job_log(name).touch()
        except OSError:
            return os.devnull  # a full disk must not stop a restart
        return str(self.run.job_log(name))

    def _inspect(self, name: str, job: _LocalJob) -> JobInfo:
        codes = [child.poll() for child in job.children]
        if any(map(_is_alive, job.processes)) or None in codes:
            patience = self.config.recovery.stop_grace_secs + _KILL_MARGIN_SECS
            if job.cancelled_at is not None and time.monotonic() > job.cancelled_at + patience:
                _send(job, signal.SIGKILL)
            return JobInfo(name, job.job_id, specs.AppState.RUNNING)
        if job.cancelled_at is not None:
            return JobInfo(name, job.job_id, specs.AppState.CANCELLED, "cancelled", "cancelled")
        code = next((code for code in codes if code), 0)
        if code < 0:
            reason = f"the agent was killed by signal {-code}"
            return JobInfo(name, job.job_id, specs.AppState.FAILED, reason, "agent-died")
        return JobInfo(name, job.job_id, specs.AppState.FAILED, "the agent exited")

    def _adopt(self) -> None:
        """Finds an earlier runner's jobs by their command, which even a cut-off submit leaves."""
        run_id, directory = self.run.run_id, f"--run-dir={self.run.path}"
        known = set(self._jobs)
        for process in psutil.process_iter(["cmdline"]):
            argv = process.info["cmdline"] or []
            if directory not in argv[3:]:
                continue
            argv = argv[argv.index(directory, 3) - 3 :]  # `setup` or a wrapper may come first
            numbers = re.fullmatch(r"--group=(-?\d+) --launch=(\d+)", " ".join(argv[4:6]))
            if argv[1:4] == ["-m", "ftjobs.agent", directory] and numbers:
                name = job_name(run_id, int(numbers[1]), int(numbers[2]))
            elif argv[1:] == ["-m", "ftjobs.runner", directory] and process.pid != os.getppid():
                name = runner_job_name(run_id)
            else:
                continue
            if name not in known:
                job = self._jobs.setdefault(name, _LocalJob(job_id=str(process.pid)))
                job.processes.append(process)
        self._adopted = True


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _send(job: _LocalJob, number: signal.Signals) -> None:
    for process in job.processes:
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            # Its own group has what `setup` or a wrapper has started. A reused pid is not running.
            if process.is_running() and os.getpgid(process.pid) == process.pid:
                os.killpg(process.pid, number)
            else:
                process.send_signal(number)


BACKEND = LocalBackend
