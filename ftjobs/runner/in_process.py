"""Runs a runner in this process until its run ends, or until it is told to leave."""

import asyncio
import gc
import resource
import signal
import threading
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from ftjobs.control.state import RunState
from ftjobs.history.run_dir import RunnerRecord
from ftjobs.platforms.backend import Backend
from ftjobs.runner.lease import claim
from ftjobs.runner.main_loop import Runner
from ftjobs.runner.metrics import serve_metrics

T = TypeVar("T")


def collect_garbage_rarely() -> None:
    """At Python's usual rate, a thousand agents' messages pause the runner every second."""
    gc.freeze()
    gc.set_threshold(100_000)


async def run_runner(
    backend: Backend,
    prepare: Callable[[Runner], None],
    say: Callable[[str], None] | None = None,
    supervised: bool = False,
) -> tuple[RunState, bool]:
    """Returns the last state, and whether a signal stopped the run. With `say`, it serves metrics.

    SIGINT stops the run, and a second one skips the grace period. SIGHUP, as from a dropped
    connection, leaves it training. SIGTERM stops it, unless this runner is in a cluster's job:
    there it means that the job's time is up, and a successor takes over.
    """
    generation = await claim(backend.run, partial(_has_lost_its_job, backend))
    runner, interrupted = Runner(backend, generation, supervised), False

    def interrupt() -> None:
        nonlocal interrupted
        runner.stop("interrupted", insist=interrupted)
        interrupted = True

    if threading.current_thread() is threading.main_thread():
        loop = asyncio.get_running_loop()
        hands_over = supervised and not backend.config.platform.one_machine
        loop.add_signal_handler(signal.SIGINT, interrupt)
        loop.add_signal_handler(signal.SIGTERM, runner.leave if hands_over else interrupt)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            loop.add_signal_handler(signal.SIGHUP, runner.leave)
    prepare(runner)
    if say and backend.config.metrics_port is not None:
        try:
            say(f"metrics at {serve_metrics(runner, backend.config)}")
        except OSError as error:
            runner.journal.notice(f"metrics_port: {error.strerror}")
    try:
        await runner.serve()
    finally:
        for problem in await runner.send_last_notifications():
            (say or print)(f"warning: {problem}")
    return runner.state, interrupted


def _has_lost_its_job(backend: Backend, runner: RunnerRecord) -> bool:
    if runner.job_name is None:
        return False
    jobs = backend.find([runner.job_name])
    return not any(job.job_id == runner.job_id and not job.ended for job in jobs)


def host(runner: Coroutine[Any, Any, T]) -> T:
    # Each agent needs a connection, and a usual soft limit is 1024 files.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return asyncio.run(runner)


def stop_run(backend: Backend) -> None:
    """Becomes the runner of a run that has none, for as long as it takes to end it."""
    host(run_runner(backend, lambda runner: runner.stop("stopped by request")))
