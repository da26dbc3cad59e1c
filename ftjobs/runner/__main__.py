"""The command of a runner's job: a supervisor, and under it the runner that it brings back."""

from __future__ import annotations

import argparse
import contextlib
import signal
import subprocess
import sys
import time
from pathlib import Path

from ftjobs import events as ev
from ftjobs.errors import EXIT_FAILED, FtjobsError
from ftjobs.history.rundir import RunDir, has_ended, home
from ftjobs.jobs import apps, handoff
from ftjobs.runner.core import Runner
from ftjobs.runner.creation import create_run, plan_run
from ftjobs.runner.hosting import collect_garbage_rarely, host_runner, tell_story
from ftjobs.runner.lease import RunnerAliveError
from ftjobs.runner.narration import printable
from ftjobs.schedulers.base import Backend
from ftjobs.schedulers.choice import open_backend
from ftjobs.worker.processes import die_with_parent

_CRASHED = 70
_MAX_QUICK_CRASHES = 5
_QUICK_SECS = 10


def say(line: str) -> None:
    with contextlib.suppress(OSError):  # a full disk must not stop the runner
        print(line, flush=True)


def supervise(run: RunDir) -> int:
    command = [sys.executable, "-m", "ftjobs.runner", f"--run-dir={run.path}", "--supervised"]
    child: subprocess.Popen[bytes] | None = None
    signalled = False

    def pass_on(number: int, frame: object) -> None:
        nonlocal signalled
        signalled = True
        if child:
            child.send_signal(number)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, pass_on)
    quick_crashes = 0
    while quick_crashes < _MAX_QUICK_CRASHES:
        started = time.monotonic()
        child = subprocess.Popen(command, cwd=run.path, preexec_fn=die_with_parent)
        code = child.wait()
        if signalled or (code >= 0 and code != _CRASHED):
            return abs(code)
        is_quick = code == _CRASHED and time.monotonic() - started < _QUICK_SECS
        quick_crashes = quick_crashes + 1 if is_quick else 0
    # Its successor would fare no better, and would submit another.
    backend = open_backend(run, run.config())
    successors = backend.find([apps.runner_job_name(run.run_id)])
    if waiting := [job.job_id for job in successors if (job.name, job.job_id) != backend.own_job()]:
        backend.cancel_all(waiting)
    return EXIT_FAILED


def serve(run: RunDir) -> int:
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


def _create_or_find(run_id: str) -> RunDir:
    """For the `train` component. A scheduler that runs its job again gets the same run."""
    config = handoff.unpack()
    run = RunDir(home() / run_id)
    if config and not run.history.exists():
        backend = plan_run(config, run_id)
        create_run(backend, detached=False)
        say(f"run {run_id} on {backend.config.scheduler}, in {run.path}")
    return run


def main() -> int:
    parser = argparse.ArgumentParser(prog="ftjobs.runner")
    parser.add_argument("--run-dir", type=Path)
    parser.add_argument("--create", metavar="RUN_ID")
    parser.add_argument("--supervised", action="store_true")
    args = parser.parse_args()
    try:
        run = _create_or_find(args.create) if args.create else RunDir(args.run_dir)
        return serve(run) if args.supervised else supervise(run)
    except FtjobsError as error:
        say(f"Error: {error}")
        return error.exit_code
    except Exception:
        sys.excepthook(*sys.exc_info())
        return _CRASHED


if __name__ == "__main__":
    sys.exit(main())
