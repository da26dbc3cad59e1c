"""A handle on one run."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ftjobs.api._access import access_to, is_mirror
from ftjobs.errors import AmbiguousRunError, FtjobsError, UnreachableError, UsageError
from ftjobs.events import RunCreated
from ftjobs.history.log import HistoryReader, read_history
from ftjobs.history.logs import LogReader
from ftjobs.history.rundir import RunDir, all_runs, find_run, has_ended
from ftjobs.punisher.loop import WARM_UP_STEPS, Punisher
from ftjobs.punisher.mixes import parse_mix
from ftjobs.punisher.schedule import Distribution, Strike, draw_strikes
from ftjobs.punisher.targets import Aim
from ftjobs.runner import fold
from ftjobs.runner.state import RunState
from ftjobs.runner.status import describe
from ftjobs.wire.control import GetStatus, Hit, RunStatus, ScaleRun

if TYPE_CHECKING:
    from ftjobs.report.model import Report
    from ftjobs.schedulers.base import Backend

_POLL_SECS = 0.1
_STOP_RETRY_SECS = 5


def start(job_file: str | os.PathLike[str] | None = None, /, **keys: Any) -> Run:
    """Starts a detached run from a job file, from job-file keys, or from both."""
    from ftjobs.config.loading import load_config
    from ftjobs.runner.creation import plan_run

    flags = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in keys.items()}
    return start_detached(plan_run(load_config(Path(job_file) if job_file else None, flags=flags)))


def start_detached(backend: Backend) -> Run:
    from ftjobs.runner.creation import create_run

    create_run(backend, detached=True)
    if backend.config.scheduler == "kubernetes":
        from ftjobs.api._kubernetes import start_in_cluster

        start_in_cluster(backend)
        return Run(backend.run)
    run = Run(backend.run)
    try:
        run._access.start_runner()
    except UsageError:
        run.stop()
        raise
    return run


def _find(reference: str | None) -> RunDir:
    with contextlib.suppress(AmbiguousRunError):
        return find_run(reference)
    # A mirror does not know that its run has ended until it is refreshed.
    for run in all_runs():
        if is_mirror(run) and not has_ended(run):
            with contextlib.suppress(FtjobsError):
                access_to(run).refresh()
    return find_run(reference)


class Run:
    """As a context manager, it stops the run on the way out."""

    def __init__(self, run: str | RunDir | None = None) -> None:
        """Opens a run by id, name or directory. None means the only one that it can mean."""
        self._dir = run if isinstance(run, RunDir) else _find(run)
        self._access = access_to(self._dir)
        self._reader = HistoryReader(self._dir.history)
        self._state: RunState | None = None

    @property
    def id(self) -> str:
        return self._dir.run_id

    @property
    def directory(self) -> Path:
        return self._dir.path

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def status(self) -> RunStatus:
        """From the runner if it answers, and otherwise from the history."""
        try:
            if status := self._access.call(GetStatus()).status:
                return status
        except (UnreachableError, UsageError):  # someone else's token cannot be read
            pass
        return describe(self._replayed(), runner_alive=False)

    def wait(
        self, until: Callable[[RunStatus], bool] | None = None, timeout_secs: float | None = None
    ) -> RunStatus:
        """For a condition, or for the end. Raises if the time or the run ends first."""
        started = time.monotonic()
        while True:
            status = self.status()
            if until(status) if until else status.ended and not status.runner_alive:
                return status
            if until and status.ended:
                raise FtjobsError(f"{self.id} has {status.state}: {status.message}")
            waited = time.monotonic() - started
            if timeout_secs is not None and waited > timeout_secs:
                raise TimeoutError(f"{self.id} is still {status.state} after {timeout_secs:g} s")
            time.sleep(min(1, _POLL_SECS + waited / 100))

    def scale(self, replica_count: int) -> None:
        self._require_live()
        self._access.call(ScaleRun(replica_count=replica_count))

    def stop(self) -> RunStatus:
        """Returns once every job is gone. It works with a dead runner too."""
        asked_at = None
        while not (status := self.status()).ended or status.runner_alive:
            overdue = asked_at is None or time.monotonic() - asked_at > _STOP_RETRY_SECS
            if asked_at is None or (overdue and not status.runner_alive):
                self._access.request_stop()
                asked_at = time.monotonic()
            time.sleep(_POLL_SECS)
        self._access.clean_up()
        return status

    def punish(
        self,
        fault: str = "cancel",
        *,
        groups: Sequence[int] = (),
        protect: Sequence[int] = (),
        node: int | None = None,
        rank: int | None = None,
        burst: int = 1,
        during: Literal["heal", "heal-source"] | None = None,
        fault_secs: float | None = None,
        allow_last_holder: bool = False,
        mtbf_secs: float | None = None,
        distribution: Distribution = "exponential",
        num_failures: int | None = 1,
        duration_secs: float | None = None,
        seed: int | None = None,
    ) -> list[Hit]:
        """One fault now or, with `mtbf_secs`, a kill loop. The arguments mirror `ftjobs punish`."""
        aim = Aim(groups, protect, node, rank, burst, during, fault_secs, allow_last_holder)
        spread = distribution if mtbf_secs else "fixed"
        strikes = draw_strikes(parse_mix(fault), mtbf_secs or 0, spread, seed)
        from_step = WARM_UP_STEPS if mtbf_secs else 0
        return self._punish(strikes, aim, lambda line: None, num_failures, duration_secs, from_step)

    def logs(
        self, group: int | None = None, attempt: int | None = None, rank: int | None = None
    ) -> list[str]:
        reader = LogReader(self._dir, group, attempt, rank)
        self._access.refresh(logs=reader.pattern)
        return [line.text for line in reader.read(final=True)]

    def report(self) -> Report:
        from ftjobs.report.build import build_report

        self._access.refresh()
        return build_report(*read_history(self._dir.history))

    def _punish(
        self,
        strikes: Iterable[Strike],
        aim: Aim,
        say: Callable[[str], None],
        num_failures: int | None,
        duration_secs: float | None = None,
        from_step: int = 0,
    ) -> list[Hit]:
        self._require_live()
        punisher = Punisher(self._access.call, self.status, say)
        return punisher.punish(strikes, aim, num_failures, duration_secs, from_step)

    def _require_live(self) -> None:
        if (status := self.status()).ended:
            raise UsageError(f"{self.id} is over: it has {status.state}")

    def _replayed(self) -> RunState:
        self._access.refresh()
        for event in self._reader.read():
            if self._state:
                fold.apply(self._state, event)
            elif isinstance(event, RunCreated):
                self._state = RunState.new(event)
        if self._state is None:
            raise UsageError(f"{self._dir.history} holds no whole record")
        return self._state
