"""A runner in a job of its own: its log, and the successor that takes over when the job ends."""

import asyncio
import contextlib
from pathlib import Path

from ftjobs import platforms
from ftjobs.control.narration import Narrator
from ftjobs.control.status import last_words
from ftjobs.history.run_dir import RunDir, has_ended, home
from ftjobs.jobs import handoff
from ftjobs.model import protocol
from ftjobs.model.errors import (
    EXIT_DIVERGED,
    EXIT_FAILED,
    DiskError,
    FtjobsError,
    RunnerAliveError,
    UnreachableError,
)
from ftjobs.model.terminal import printable, say
from ftjobs.platforms.backend import Backend
from ftjobs.runner.in_process import collect_garbage_rarely, host, run_runner
from ftjobs.runner.lease import SupersededError
from ftjobs.runner.main_loop import Runner
from ftjobs.runner.notifier import why_the_verdict_fails
from ftjobs.runner.plan import PlannedRun
from ftjobs.runner.succession import Succession
from ftjobs.runner.supervisor import CRASHED

_RETRY_SECS = 10


def serve(run_dir: Path) -> int:
    run = RunDir(run_dir)
    if has_ended(run):
        return 0
    protocol.require(run.header())
    backend = platforms.of_run(run).backend(run, run.config())
    collect_garbage_rarely()
    return host(take_over(backend))


async def take_over(backend: Backend) -> int:
    """While the disk is full or the scheduler silent, it waits. Leaving would leave no runner."""
    succession = Succession(backend)

    def prepare(runner: Runner) -> None:
        runner.journal.listeners.append(Narrator(runner.state, say, progress=True))
        runner.chores.append(succession.keep_up(runner))

    last_obstacle = ""
    while True:
        try:
            state, _ = await run_runner(backend, prepare, say, supervised=True)
            break
        except RunnerAliveError as error:
            say(str(error))
            return 0
        except SupersededError as error:
            # The other may have lost its job, so start afresh, and leave only if it has not.
            say(str(error))
            return CRASHED
        except (DiskError, UnreachableError) as error:
            if succession.has_begun:
                raise
            if str(error) != last_obstacle:
                say(last_obstacle := str(error))
            with contextlib.suppress(FtjobsError):
                await asyncio.to_thread(succession.queue_one)
            await asyncio.sleep(_RETRY_SECS)
    if (ending := state.ending) is None:
        say("leaving the run to a successor")
        return 0
    words = f"{ending.log_tail}\n{ending.outcome}: {last_words(state, ending)}"
    say(printable(words.lstrip("\n")))
    in_doubt, run = state.saves.in_doubt, backend.run
    if in_doubt and (why := await asyncio.to_thread(why_the_verdict_fails, run)):
        say(printable(f"the verdict is a fail: {why}"))
        return EXIT_DIVERGED
    return EXIT_FAILED if ending.outcome == "failed" else 0


def create_or_find(run_id: str) -> Path:
    """For the `train` component. A scheduler that runs its job again gets the same run."""
    run = RunDir(home() / run_id)
    if not run.history.exists():
        try:
            planned = PlannedRun(handoff.read(run_id + handoff.OF_A_RUN), run_id)
            planned.create(detached=False)
        finally:  # or a run that was refused would pass for queued
            handoff.discard(run_id + handoff.OF_A_RUN)
        say(f"run {run_id} on {planned.config.scheduler}, in {run.path}")
    return run.path
