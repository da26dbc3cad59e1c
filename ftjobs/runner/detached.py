"""A runner in a job of its own: its log, and the successor that takes over when the job ends."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from torchx.specs import AppState

from ftjobs import platforms
from ftjobs.control.narration import Narrator
from ftjobs.history.run_dir import RunDir, RunnerRecord, has_ended, home
from ftjobs.jobs import handoff
from ftjobs.model import events as ev
from ftjobs.model.errors import EXIT_FAILED, DiskError, FtjobsError, RejectedError, UnreachableError
from ftjobs.model.terminal import printable, say
from ftjobs.platforms.backend import Backend
from ftjobs.runner.in_process import collect_garbage_rarely, host, run_runner
from ftjobs.runner.lease import RunnerAliveError
from ftjobs.runner.main_loop import Runner
from ftjobs.runner.plan import PlannedRun

_CHECK_SECS = 60
_RETRY_SECS = 10


def serve(run_dir: Path) -> int:
    run = RunDir(run_dir)
    if has_ended(run):
        return 0
    backend = platforms.of_run(run).backend(run, run.config())
    collect_garbage_rarely()
    return host(take_over(backend))


async def take_over(backend: Backend) -> int:
    """While the disk is full or the scheduler silent, it waits. Leaving would leave no runner."""
    succession = _Succession(backend)

    def prepare(runner: Runner) -> None:
        runner.journal.listeners.append(Narrator(runner.state, say, progress=True))
        runner.chores.append(succession.keep_up(runner))

    last_obstacle = ""
    while True:
        try:
            ending = (await run_runner(backend, prepare, say, supervised=True))[0].ending
            break
        except RunnerAliveError as error:
            say(str(error))
            return 0
        except (DiskError, UnreachableError) as error:
            if succession.has_begun:
                raise
            if str(error) != last_obstacle:
                say(last_obstacle := str(error))
            with contextlib.suppress(FtjobsError):
                await asyncio.to_thread(succession.queue_one)
            await asyncio.sleep(_RETRY_SECS)
    if ending and ending.log_tail:
        say(printable(ending.log_tail))
    say(
        printable(f"{ending.outcome}: {ending.message}")
        if ending
        else "leaving the run to a successor"
    )
    return EXIT_FAILED if ending and ending.outcome == "failed" else 0


class _Succession:
    """Keeps a runner queued to start when this job ends, by time limit, preemption or node loss."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.has_begun = False

    async def keep_up(self, runner: Runner) -> None:
        self.has_begun, before = True, runner.lease.predecessor
        while self._backend.own_job():
            try:
                if await asyncio.to_thread(self._was_cancelled, before):
                    runner.stop("the runner's job was cancelled")
                before = None
                if not runner.state.ending:
                    await asyncio.to_thread(self.queue_one, runner.lease.renew)
                secs = _CHECK_SECS
            except (RejectedError, UnreachableError) as error:
                runner.journal.record(ev.Notice(message=f"the runner has no successor: {error}"))
                secs = _RETRY_SECS
            await asyncio.sleep(secs)

    def queue_one(self, check_lease: Callable[[], None] = lambda: None) -> None:
        if not (own := self._backend.own_job()):
            return
        queued = [
            job.job_id for job in self._backend.runner_jobs() if job.state == AppState.PENDING
        ]
        check_lease()
        if not queued:
            self._backend.launch_runner(after_job=own[1])
        elif queued[1:]:  # from submits that got no answer, and they count against a job limit
            self._backend.cancel_all(queued[1:])

    def _was_cancelled(self, runner: RunnerRecord | None) -> bool:
        if runner is None or runner.job_name is None:
            return False
        jobs = self._backend.find([runner.job_name])
        return any(j.job_id == runner.job_id and j.ended and j.cause == "cancelled" for j in jobs)


def create_or_find(run_id: str) -> Path:
    """For the `train` component. A scheduler that runs its job again gets the same run."""
    config = handoff.unpack()
    run = RunDir(home() / run_id)
    if config and not run.history.exists():
        planned = PlannedRun(config, run_id)
        planned.create(detached=False)
        say(f"run {run_id} on {planned.config.scheduler}, in {run.path}")
    return run.path
