"""What can be done with a job before it runs."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ftjobs.api import _continuing
from ftjobs.api._run import Run
from ftjobs.jobs import workload
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UsageError
from ftjobs.model.findings import Finding

# The CLI passes a RunConfig, because its errors must say which flag or file was wrong.
Job = str | os.PathLike[str] | RunConfig | None


class Plan:
    """A checked job that has not been started, from a job file, job-file keys, or both."""

    __slots__ = ("_planned", "note", "runs_bundled_trainer", "scheduler", "why_scheduler")

    def __init__(
        self,
        job_file: Job = None,
        /,
        *,
        continues: Run | None = None,
        new_code: bool = False,
        **keys: Any,
    ) -> None:
        """With `continues`, the job goes on top of that run's settings, code and checkpoints."""
        from ftjobs.runner.plan import PlannedRun

        config = config_of(job_file, keys, continues.settings() if continues else None)
        if continues:
            run, state = continues._dir, continues._replayed()
            _continuing.require_checkpoints(run, state, config)
            code = None if new_code else _continuing.code_of(run, state, config)
            planned = PlannedRun(config, inherited=_continuing.inherited_by(run, state), code=code)
            self.note = _continuing.note_on_code(code, config) if code else ""
        else:
            planned = PlannedRun(config)
            self.note = _continuing.note_on_earlier_run(planned.config.name, planned.checkpoints)
        self._planned = planned
        self.scheduler = planned.config.scheduler
        self.why_scheduler = planned.why_scheduler  # empty unless `auto` chose it
        self.runs_bundled_trainer = workload.is_bundled(planned.config)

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
                    Run(planned.run).stop(force=True)
                raise
        return Run(planned.run)


def start(job_file: Job = None, /, **keys: Any) -> Run:
    """Starts a detached run from a job file, from job-file keys, or from both.

    With `continues=run`, it goes on from an ended run.
    """
    return Plan(job_file, **keys).start()


def doctor(job_file: Job = None, /, *, wait_secs: float = 300, **keys: Any) -> Iterator[Finding]:
    """Checks the software, the timeouts and, with a tiny job, the cluster."""
    from ftjobs.doctor.checkup import examine

    return examine(config_of(job_file, keys), wait_secs)


def config_of(job: Job, keys: dict[str, Any], defaults: dict[str, Any] | None = None) -> RunConfig:
    from ftjobs.model.config_loading import load_config

    if isinstance(job, RunConfig):
        return job
    flags = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in keys.items()}
    return load_config(Path(job) if job else None, flags=flags, defaults=defaults)
