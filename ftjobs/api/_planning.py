"""What can be done with a job before it runs."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ftjobs.api._run import Run
from ftjobs.jobs import workload
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UsageError
from ftjobs.model.findings import Finding

# The CLI passes a RunConfig, because its errors must say which flag or file was wrong.
Job = str | os.PathLike[str] | RunConfig | None


class Plan:
    """A checked job that has not been started, from a job file, job-file keys, or both."""

    __slots__ = ("_planned", "runs_bundled_trainer", "scheduler", "why_scheduler")

    def __init__(self, job_file: Job = None, /, **keys: Any) -> None:
        from ftjobs.runner.plan import PlannedRun

        self._planned = PlannedRun(_config(job_file, keys))
        self.scheduler = self._planned.config.scheduler
        self.why_scheduler = self._planned.why_scheduler  # empty unless `auto` chose it
        self.runs_bundled_trainer = workload.is_bundled(self._planned.config)

    def preview(self, detach: bool = True) -> str:
        """What would be submitted."""
        return self._planned.preview(detach or self._planned.config.platform.remote)

    def start(self, detach: bool = True) -> Run:
        """Without `detach`, `Run.attend` must follow, or the run may have no runner."""
        planned, remote = self._planned, self._planned.config.platform.remote
        planned.create(detach or remote)
        if detach or remote:
            try:
                planned.platform.start_first_runner(planned.run)
            except UsageError:
                if not remote:  # a remote platform has taken back what it made
                    Run(planned.run).stop()
                raise
        return Run(planned.run)


def start(job_file: Job = None, /, **keys: Any) -> Run:
    """Starts a detached run from a job file, from job-file keys, or from both."""
    return Plan(job_file, **keys).start()


def doctor(job_file: Job = None, /, *, wait_secs: float = 300, **keys: Any) -> Iterator[Finding]:
    """Checks the software, the timeouts and, with a tiny job, the cluster."""
    from ftjobs.doctor.checkup import examine

    return examine(_config(job_file, keys), wait_secs)


def _config(job: Job, keys: dict[str, Any]) -> RunConfig:
    from ftjobs.model.config_loading import load_config

    if isinstance(job, RunConfig):
        return job
    flags = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in keys.items()}
    return load_config(Path(job) if job else None, flags=flags)
