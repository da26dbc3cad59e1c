"""A runner in a job of its own: its log, and the successor that takes over when the job ends."""

from __future__ import annotations

from pathlib import Path

from ftjobs import events as ev
from ftjobs.errors import EXIT_FAILED, FtjobsError
from ftjobs.history.rundir import RunDir, has_ended, home
from ftjobs.jobs import apps, handoff
from ftjobs.runner.core import Runner
from ftjobs.runner.creation import create_run, plan_run
from ftjobs.runner.hosting import collect_garbage_rarely, host_runner, tell_story
from ftjobs.runner.lease import RunnerAliveError
from ftjobs.schedulers.base import Backend
from ftjobs.schedulers.choice import open_backend
from ftjobs.terminal import printable, say


def serve(run_dir: Path) -> int:
    run = RunDir(run_dir)
    if has_ended(run):
        return 0
    backend = open_backend(run, run.config())
    collect_garbage_rarely()

    def prepare(runner: Runner) -> None:
        tell_story(runner, backend, say, progress=True)
        try:
            _line_up_successor(runner, backend)
        except FtjobsError as error:
            runner.journal.record(ev.Notice(message=f"the runner has no successor: {error}"))

    try:
        ending = host_runner(backend, prepare, supervised=True).state.ending
    except RunnerAliveError as error:
        say(str(error))
        return 0
    if ending and ending.log_tail:
        say(printable(ending.log_tail))
    say(
        printable(f"{ending.outcome}: {ending.message}")
        if ending
        else "leaving the run to a successor"
    )
    return EXIT_FAILED if ending and ending.outcome == "failed" else 0


def _line_up_successor(runner: Runner, backend: Backend) -> None:
    """A queued job that starts when this one ends covers time limits, preemption and node loss."""
    own, before = backend.own_job(), runner.lease.predecessor
    if own is None:
        return
    name = apps.runner_job_name(backend.run.run_id)
    jobs = backend.find({name, (before and before.job_name) or name})
    if before and any(
        j.job_id == before.job_id and j.ended and j.cause == "cancelled" for j in jobs
    ):
        runner.stop("the runner's job was cancelled")
    elif all(job.ended or job.job_id in (own[1], before and before.job_id) for job in jobs):
        backend.launch(apps.runner_app(backend.run, backend.config, after_job=own[1]))


def cancel_successors(run_dir: Path) -> None:
    """After crashes in a row. A successor would fare no better, and would submit another."""
    run = RunDir(run_dir)
    backend = open_backend(run, run.config())
    successors = backend.find([apps.runner_job_name(run.run_id)])
    if waiting := [job.job_id for job in successors if (job.name, job.job_id) != backend.own_job()]:
        backend.cancel_all(waiting)


def create_or_find(run_id: str) -> Path:
    """For the `train` component. A scheduler that runs its job again gets the same run."""
    config = handoff.unpack()
    run = RunDir(home() / run_id)
    if config and not run.history.exists():
        backend = plan_run(config, run_id)
        create_run(backend, detached=False)
        say(f"run {run_id} on {backend.config.scheduler}, in {run.path}")
    return run.path
