"""What a back end adds to TorchX's Scheduler: one query for many jobs, and why a job ended."""

import abc
import contextlib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchx import specs
from torchx.runner import Runner
from torchx.schedulers.api import DescribeAppResponse, ListAppResponse, Scheduler

from ftjobs.history.run_dir import RunDir
from ftjobs.jobs import apps, redaction
from ftjobs.model.causes import Cause
from ftjobs.model.config import RunConfig
from ftjobs.model.job_names import launch_named, runner_job_name

_LOG_TAIL_BYTES = 2000
_LAST_LINES = 3
_NOT_ITS_OWN = re.compile(r"\s*$|srun: error: \S+ task|.* agent \d+: (connected|starting)")


@dataclass(frozen=True)
class JobInfo:
    name: str
    job_id: str
    # UNKNOWN counts as alive.
    state: specs.AppState
    # In the scheduler's words: why it waits, or how it ended.
    reason: str = ""
    cause: Cause = "job-failed"
    time_left_secs: float | None = None
    time_limit_secs: float | None = None
    # It will not run again, but the scheduler has not yet said how it ended.
    cleaning_up: bool = False
    # If it has failed, the node on which that began.
    host: str | None = None

    @property
    def ended(self) -> bool:
        return specs.is_terminal(self.state)


@dataclass(frozen=True)
class Forecast:
    # It can be years off, so it is only of use beside another forecast.
    start_at: float
    hosts: list[str]


class Backend(Scheduler[Any]):
    """Serves one run. A method raises UnreachableError when the outcome is unknown.

    `schedule` raises RejectedError when the job was refused.
    """

    # The time between polls: short while some job's agents are missing, and long otherwise.
    busy_poll_secs: float
    quiet_poll_secs: float
    submit_gap_secs: float

    def __init__(self, run: RunDir, config: RunConfig) -> None:
        Scheduler.__init__(self, config.scheduler, "ftjobs")
        self.run = run
        self.config = config

    @abc.abstractmethod
    def find(self, names: Collection[str]) -> list[JobInfo]:
        """The jobs with exactly these names, in one query. Those long gone are left out."""

    @abc.abstractmethod
    def run_jobs(self) -> list[JobInfo]:
        """Every job whose name begins with the run's id."""

    @abc.abstractmethod
    def cancel_all(self, job_ids: Collection[str]) -> None:
        """Asks the jobs to end, and does not wait."""

    def check(self, app: specs.AppDef) -> None:
        """Raises RejectedError if the scheduler would refuse `app`. Submits nothing."""

    def forecast(self, app: specs.AppDef) -> Forecast | None:
        """When and where `app` would start, if the scheduler can tell. Submits nothing."""
        return None

    def shrink(self, job_id: str, keep: Collection[str]) -> None:
        """Gives back the job's other hosts, where an agent's exit does not do that by itself."""

    def own_job(self) -> tuple[str, str] | None:
        """The name and id of the job that this process is in, if it needs a successor."""
        return None

    def logs_of(self, name: str, job_id: str | None) -> list[Path]:
        return [self.run.job_log(name)]

    def dead_node(self, job: JobInfo) -> tuple[str, Cause] | None:
        """A host on which a job that still runs has already ended, and why."""
        return None

    def log_tail(self, name: str, job_id: str | None) -> list[str]:
        lines = []
        for log in self.logs_of(name, job_id):
            with contextlib.suppress(OSError), log.open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
                lines += file.read().decode(errors="replace").splitlines()
        return lines

    def last_words(self, name: str, job_id: str | None = None) -> str:
        """The end of a job's output, without routine lines that would crowd out the cause."""
        own = [line for line in self.log_tail(name, job_id) if not _NOT_ITS_OWN.match(line)]
        return redaction.redact("; ".join(own[-_LAST_LINES:]), self.config.env, os.environ)

    def app_for(self, group: int, launch: int, avoid: Sequence[str] = ()) -> specs.AppDef:
        return apps.launch_app(self.run, self.config, group, launch, avoid)

    def launch(self, app: specs.AppDef) -> str:
        return specs.parse_app_handle(self._torchx().run(app, self.backend)).app_id

    def launch_runner(self, after_job: str | None = None) -> None:
        """As a job, so that it outlives this process."""
        self.launch(apps.runner_app(self.run, self.config, after_job))

    def runner_jobs(self) -> list[JobInfo]:
        return self.find([runner_job_name(self.run.run_id)])

    def cancel_the_rest(self) -> bool:
        """Cancels all of the run's jobs but this process's. Returns whether there were any."""
        run_id = self.run.run_id
        others = [
            job.job_id
            for job in self.run_jobs()
            if not job.ended
            and (job.name, job.job_id) != self.own_job()
            and (launch_named(run_id, job.name) or job.name == runner_job_name(run_id))
        ]
        if others:
            self.cancel_all(others)
        return bool(others)

    def preview(self, app: specs.AppDef) -> str:
        return str(self._torchx().dryrun(app, self.backend))

    def _torchx(self) -> Runner:
        # A factory, because a registered plugin would become TorchX's default scheduler.
        return Runner("ftjobs", {self.backend: lambda session_name, **_: self})


class NamedJobsBackend(Backend):
    """TorchX's per-job calls, for a back end that does not inherit them."""

    def describe(self, app_id: str) -> DescribeAppResponse | None:
        for job in self.run_jobs():
            if job.job_id == app_id:
                return DescribeAppResponse(app_id=app_id, state=job.state, msg=job.reason)
        return None

    def _cancel_existing(self, app_id: str) -> None:
        self.cancel_all([app_id])

    def _validate(self, app: specs.AppDef, scheduler: str, cfg: Any) -> None:
        """TorchX's default refuses a role with no resource request; ours may have none."""

    def list(self, cfg: Mapping[str, specs.CfgVal] | None = None) -> list[ListAppResponse]:
        return [ListAppResponse(job.job_id, job.state, name=job.name) for job in self.run_jobs()]
