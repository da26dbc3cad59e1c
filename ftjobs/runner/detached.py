"""A runner in a job of its own: its log, and the successor that takes over when the job ends."""

from pathlib import Path

from ftjobs import platforms
from ftjobs.control.narration import Narrator
from ftjobs.history.run_dir import RunDir, has_ended, home
from ftjobs.jobs import handoff
from ftjobs.model import events as ev
from ftjobs.model.errors import EXIT_FAILED, FtjobsError
from ftjobs.model.terminal import printable, say
from ftjobs.platforms.backend import Backend
from ftjobs.runner.in_process import collect_garbage_rarely, host, run_runner
from ftjobs.runner.lease import RunnerAliveError
from ftjobs.runner.main_loop import Runner
from ftjobs.runner.plan import PlannedRun


def serve(run_dir: Path) -> int:
    run = RunDir(run_dir)
    if has_ended(run):
        return 0
    backend = platforms.of_run(run).backend(run, run.config())
    collect_garbage_rarely()
    return host(take_over(backend))


async def take_over(backend: Backend) -> int:
    def prepare(runner: Runner) -> None:
        runner.journal.listeners.append(Narrator(runner.state, say, progress=True))
        try:
            _line_up_successor(runner, backend)
        except FtjobsError as error:
            runner.journal.record(ev.Notice(message=f"the runner has no successor: {error}"))

    try:
        ending = (await run_runner(backend, prepare, say, supervised=True))[0].ending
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
    """Queues a runner to start when this job ends, be it by time limit, preemption or node loss."""
    own, before = backend.own_job(), runner.lease.predecessor
    if own is None:
        return
    jobs = backend.runner_jobs(*([before.job_name] if before and before.job_name else []))
    if before and any(
        j.job_id == before.job_id and j.ended and j.cause == "cancelled" for j in jobs
    ):
        runner.stop("the runner's job was cancelled")
    elif all(job.ended or job.job_id in (own[1], before and before.job_id) for job in jobs):
        backend.launch_runner(after_job=own[1])


def cancel_successors(run_dir: Path) -> None:
    """Called when the runner keeps crashing. A successor would crash too, and queue another."""
    run = RunDir(run_dir)
    platforms.of_run(run).backend(run, run.config()).cancel_other_runners()


def create_or_find(run_id: str) -> Path:
    """For the `train` component. A scheduler that runs its job again gets the same run."""
    config = handoff.unpack()
    run = RunDir(home() / run_id)
    if config and not run.history.exists():
        planned = PlannedRun(config, run_id)
        planned.create(detached=False)
        say(f"run {run_id} on {planned.config.scheduler}, in {run.path}")
    return run.path
