"""Runs a runner in this process until its run ends, or until it is told to leave."""

from __future__ import annotations

import asyncio
import gc
import resource
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass

from ftjobs import events as ev
from ftjobs.runner.core import Runner
from ftjobs.runner.metrics import serve_metrics
from ftjobs.runner.narration import Narrator
from ftjobs.runner.state import RunState
from ftjobs.schedulers.base import Backend


@dataclass
class Result:
    state: RunState
    interrupted: bool = False


def collect_garbage_rarely() -> None:
    """At Python's usual rate, a thousand agents' messages pause the runner every second."""
    gc.freeze()
    gc.set_threshold(100_000)


def host_runner(
    backend: Backend, prepare: Callable[[Runner], None], supervised: bool = False
) -> Result:
    """SIGINT stops the run, and a second one skips the grace period.

    SIGHUP, as from a dropped connection, leaves it training. SIGTERM stops it, unless this runner
    is in a cluster's job: there it means that the job's time is up, and a successor takes over.
    """

    async def main() -> Result:
        runner = Runner(backend, supervised)
        result = Result(runner.state)

        def interrupt() -> None:
            runner.stop("interrupted", insist=result.interrupted)
            result.interrupted = True

        if threading.current_thread() is threading.main_thread():
            loop = asyncio.get_running_loop()
            hands_over = supervised and backend.config.scheduler != "local"
            loop.add_signal_handler(signal.SIGINT, interrupt)
            loop.add_signal_handler(signal.SIGTERM, runner.leave if hands_over else interrupt)
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
                loop.add_signal_handler(signal.SIGHUP, runner.leave)
        prepare(runner)
        await runner.serve()
        return result

    # One connection for each agent, and a usual soft limit is 1024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return asyncio.run(main())


def tell_story(
    runner: Runner, backend: Backend, say: Callable[[str], None], progress: bool
) -> None:
    """Has the runner's events said as they happen, and starts its metrics if they are wanted."""
    runner.journal.listeners.append(Narrator(runner.state, say, progress))
    if backend.config.metrics_port is not None:
        try:
            say(f"metrics at {serve_metrics(runner, backend.config)}")
        except OSError as error:
            runner.journal.record(ev.Notice(message=f"metrics_port: {error.strerror}"))
