"""How a client reaches a run: its files, its runner, and its jobs when the runner is dead."""

from __future__ import annotations

import contextlib

from ftjobs.errors import UnreachableError
from ftjobs.history.rundir import RunDir
from ftjobs.schedulers.kubernetes.layout import SETTINGS_FILE
from ftjobs.wire.control import Reply, Request, StopRun
from ftjobs.wire.rpc import call_runner

_STATUS_TIMEOUT_SECS = 3
_INJECT_TIMEOUT_SECS = 120


class Access:
    """For a run whose directory is on a file system that this machine has."""

    def __init__(self, run: RunDir) -> None:
        self.run = run

    def refresh(self, logs: str | None = None) -> None:
        """Updates the history in `run`, and the logs that match a glob. Here they are current."""

    def call(self, request: Request) -> Reply:
        record = self.run.runner_record()
        if record is None or record.released:
            raise UnreachableError(f"{self.run.run_id} has no runner; `ftjobs resume` starts one")
        return call_runner(record.address, self.run.token(), request, timeout_for(request))

    def start_runner(self) -> None:
        """As a job, so that it outlives this process."""
        from ftjobs.jobs import apps
        from ftjobs.schedulers.choice import open_backend

        config = self.run.config()
        open_backend(self.run, config).launch(apps.runner_app(self.run, config))

    def why_no_runner(self) -> str:
        """In the scheduler's words, while the runner's job waits."""
        from ftjobs.errors import FtjobsError
        from ftjobs.jobs import apps
        from ftjobs.schedulers.choice import open_backend

        with contextlib.suppress(FtjobsError):
            backend = open_backend(self.run, self.run.config())
            for job in backend.find([apps.runner_job_name(self.run.run_id)]):
                if not job.ended:
                    return f"the runner's job {job.job_id} is {job.reason or 'starting'}"
        return ""

    def request_stop(self) -> None:
        """With no runner to ask, becomes the runner for as long as it takes to clean up."""
        try:
            self.call(StopRun())
        except UnreachableError:
            from ftjobs.runner.hosting import host_runner
            from ftjobs.runner.lease import RunnerAliveError
            from ftjobs.schedulers.choice import open_backend

            backend = open_backend(self.run, self.run.config())
            try:
                host_runner(backend, lambda runner: runner.stop("stopped by request"))
            except RunnerAliveError:
                self.call(StopRun())

    def clean_up(self) -> None:
        """After the end. The runner has cancelled its jobs, so nothing is left here."""


def timeout_for(request: Request) -> float:
    return _INJECT_TIMEOUT_SECS if request.type == "inject" else _STATUS_TIMEOUT_SECS


def is_mirror(run: RunDir) -> bool:
    return (run.path / SETTINGS_FILE).exists()


def access_to(run: RunDir) -> Access:
    if is_mirror(run):
        from ftjobs.api._kubernetes import KubernetesAccess

        return KubernetesAccess(run)
    return Access(run)
