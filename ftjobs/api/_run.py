"""A handle on one run."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ftjobs import platforms
from ftjobs.api import _changing, _continuing, _exporting, _logs, _stopping
from ftjobs.api._attending import Ending, Say, Show, attend, ending_of
from ftjobs.control import fold
from ftjobs.control.state import RunState
from ftjobs.control.status import describe
from ftjobs.history.rank_logs import LogLine, LogReader
from ftjobs.history.records import HistoryReader, header_for, read_history, telling_of_progress
from ftjobs.history.run_dir import RunDir, all_runs, find_run, has_ended
from ftjobs.jobs import handoff, workload
from ftjobs.model import errors, protocol
from ftjobs.model.client_messages import GetStatus, Hit, RunStatus, ScaleRun
from ftjobs.model.events import Moment, RunCreated
from ftjobs.platforms.access import Access
from ftjobs.punisher.loop import WARM_UP_STEPS, Punisher
from ftjobs.punisher.mixes import parse_mix
from ftjobs.punisher.schedule import Distribution, Strike, draw_strikes, recorded_strikes
from ftjobs.punisher.targets import Aim

if TYPE_CHECKING:
    from ftjobs.report.model import Report
    from ftjobs.simulate.prediction import Prediction

_POLL_SECS = 0.1


def runs(**places: str) -> list[Run]:
    """The runs in $FTJOBS_HOME, the most recently active last.

    A keyword names a remote platform and a place there, whose runs are made known here first.
    """
    for name, place in places.items():
        platforms.named(name).adopt_runs(place)
    return [Run(run) for run in all_runs()]


def queued(name: str | None = None) -> RunStatus | None:
    """A run that `torchx run` has submitted, and whose runner's job has not started.

    With no `name`, it must be newer than all that has happened in any other run.
    """
    since = 0 if name else max((run.history.stat().st_mtime for run in all_runs()), default=0)
    for run_id, config, at in handoff.waiting_runs():
        if at > since and name in (None, run_id, config.name or workload.default_name(config)):
            header = header_for(run_id, config).model_copy(update={"at": at})
            status = describe(RunState.new(header), runner_alive=False)
            message = "its runner's job has not started yet"
            waiting = {"state": "queued", "message": message, "stale_secs": None}
            return status.model_copy(update=waiting | {"groups": [], "lighthouse": None})
    return None


def remove(*ended: Run, checkpoints: bool = False) -> list[Path]:
    """Deletes the runs, or none if one is live. Returns the checkpoint directories that stay."""
    by_id = {run.id: run for run in ended}
    for run in by_id.values():
        _changing.check_removal(run._access, run.status(), checkpoints, [*by_id])
    return _changing.remove([run._access for run in by_id.values()], checkpoints)


def simulate(run: Run | None = None, *, mtbf_secs: float, **options: Any) -> Prediction:
    """Predicts goodput. Failures cost what they cost in `run`. The options are the command's."""
    from ftjobs.simulate.prediction import predict

    return predict(run.report() if run else None, mtbf_secs=mtbf_secs, **options)


def _find(reference: str | None) -> RunDir:
    with contextlib.suppress(errors.AmbiguousRunError):
        return find_run(reference)
    # The copy of a remote run does not show that the run has ended until it is refreshed.
    for run in all_runs():
        if not has_ended(run):
            with contextlib.suppress(errors.FtjobsError):
                platforms.of_run(run).access(run).refresh()
    return find_run(reference)


class Run:
    """As a context manager, it stops the run on the way out."""

    def __init__(self, run: str | RunDir | None = None) -> None:
        """Opens a run by id, name or directory. None means the only one that it can mean."""
        self._dir = run if isinstance(run, RunDir) else _find(run)
        self._reader = HistoryReader(self._dir.history)
        self._state: RunState | None = None

    @cached_property
    def _access(self) -> Access:
        return platforms.of_run(self._dir).access(self._dir)

    @cached_property
    def _header(self) -> RunCreated:
        return self._dir.header()

    @property
    def id(self) -> str:
        return self._dir.run_id

    @property
    def directory(self) -> Path:
        return self._dir.path

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(force=True)

    def status(self) -> RunStatus:
        """From the runner if it answers, and otherwise from the history."""
        obstacle = protocol.obstacle(self._header)
        damage = None
        # Someone else's token cannot be read.
        with contextlib.suppress(errors.UnreachableError, errors.UsageError):
            try:
                if not obstacle and (status := self._access.call(GetStatus()).status):
                    return status
            except errors.DamagedFileError as error:
                damage = str(error)
        state = self._replayed()
        status = describe(state, runner_alive=False, now=time.time())
        if not state.ended:
            status.warnings += filter(None, [obstacle, damage])
        never_ran = state.generation == 0 and not state.ended
        if never_ran and (words := self._access.runners_last_words()):
            status.warnings.append(f"the runner's job said: {words}")
        return status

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
                raise errors.FtjobsError(f"{self.id} has {status.state}: {status.message}")
            waited = time.monotonic() - started
            if timeout_secs is not None and waited > timeout_secs:
                raise TimeoutError(f"{self.id} is still {status.state} after {timeout_secs:g} s")
            time.sleep(min(1, _POLL_SECS + waited / 100))

    def ending(self) -> Ending | None:
        """None until the run has ended."""
        return ending_of(self._replayed())

    def settings(self) -> dict[str, Any]:
        """An ended run's job-file keys, as a run that continues it gets them."""
        return _continuing.settings_of(self._dir, self._replayed())

    def why_no_runner(self) -> str:
        """In the scheduler's words, while the runner's job waits. Otherwise empty."""
        return self._access.why_no_runner()

    def resume(self, detach: bool = True, *, say: Say | None = None) -> None:
        """Gives a run whose runner died a new one. Without `detach`, `attend` must follow."""
        with telling_of_progress(say):
            if self._require_live().runner_alive:
                raise errors.UsageError(f"{self.id} already has a live runner")
        if self._access.can_host_runner:
            self._dir.require_writable()
        if detach or not self._access.can_host_runner:
            self._access.backend.launch_runner()

    def attend(self, say: Say = print, show: Show | None = None) -> Ending | None:
        """Is the run's runner until it ends or, on a remote platform, follows it.

        `say` gets the run's story and one live group's output, and `show` its status a few times a
        second. SIGINT stops the run. After SIGHUP it returns None, and the run goes on.
        """
        protocol.require(self._header)
        return attend(self._access, self.status, say, show)

    def scale(self, replica_count: int) -> None:
        self._require_live()
        self._access.call(ScaleRun(replica_count=replica_count))

    def restart(
        self, groups: Sequence[int] = (), *, new_code: bool = False, say: Say | None = None
    ) -> None:
        """One group at a time, or all by default. It raises at the first that fails."""
        self._require_live()
        _changing.restart(self._access, self.status, groups, new_code, say or (lambda line: None))

    def set(self, *settings: str, **sections: Any) -> None:
        """As in `set("recovery.max_restarts=9")` or `set(recovery={"max_restarts": 9})`."""
        self._require_live()
        _changing.change(self._access, settings, sections)

    def stop(self, force: bool = False) -> RunStatus:
        """Saves the state, and returns once every job is gone. It works with a dead runner too.

        If steps would be lost, it raises and leaves the run going, unless `force` is given.
        """
        return _stopping.stop(self._access, self.status, force)

    def export(self, to: str | os.PathLike[str]) -> int:
        """Writes the latest saved state for `torch.load`, and returns its step."""
        return _exporting.export(self._access, Path(to))

    def punish(
        self,
        fault: str = "cancel",
        *,
        groups: Sequence[int] = (),
        protect: Sequence[int] = (),
        node: int | None = None,
        rank: int | None = None,
        burst: int | None = 1,
        during: Moment | None = None,
        at_step: int | None = None,
        fault_secs: float | None = None,
        allow_last_holder: bool = False,
        mtbf_secs: float | None = None,
        distribution: Distribution = "exponential",
        num_failures: int | None = 1,
        duration_secs: float | None = None,
        seed: int | None = None,
        replay: Run | None = None,
        say: Say | None = None,
    ) -> list[Hit]:
        """One fault now or, with `mtbf_secs`, a kill loop. The arguments mirror `ftjobs punish`."""
        aim = Aim(
            groups, protect, node, rank, burst, during, fault_secs, allow_last_holder, at_step
        )
        spread = distribution if mtbf_secs else "fixed"
        strikes: Iterable[Strike] = draw_strikes(
            parse_mix(fault.lower()), mtbf_secs or 0, spread, seed
        )
        from_step = WARM_UP_STEPS if mtbf_secs else 0
        if replay:
            replay._access.refresh()
            strikes, from_step = recorded_strikes(read_history(replay._dir.history)[1]), 1
            if not strikes:
                raise errors.UsageError(f"--replay: no fault was injected into {replay.id}")
        self._require_live()
        punisher = Punisher(self._access.call, self.status, say or (lambda line: None))
        return punisher.punish(strikes, aim, num_failures, duration_secs, from_step)

    def logs(
        self, group: int | None = None, attempt: int | None = None, rank: int | None = None
    ) -> list[str]:
        reader = LogReader(self._dir, group, attempt, rank)
        self._access.refresh(logs=reader.pattern)
        return [line.text for line in reader.read(final=True)]

    def log_lines(
        self,
        group: int | None = None,
        attempt: int | None = None,
        rank: int | None = None,
        follow: bool = False,
        *,
        tail: int | None = None,
        timestamps: bool = False,
    ) -> Iterator[LogLine]:
        """Each line with its group, attempt and rank. With `follow`, until the run ends."""
        chosen = (group, attempt, rank)
        return _logs.workers_lines(self._access, self.status, chosen, follow, tail, timestamps)

    def runner_lines(self, follow: bool = False, *, tail: int | None = None) -> Iterator[str]:
        """What the runner saw and did, with the date and time."""
        return _logs.runners_lines(self._access, follow, tail)

    def report(
        self, html: str | os.PathLike[str] | None = None, *, against: Run | None = None
    ) -> Report:
        """With `html`, it also writes a page there. With `against`, it compares the two runs."""
        from ftjobs.report.build import build_report
        from ftjobs.report.curves import compare

        self._access.refresh()
        report = build_report(*read_history(self._dir.history))
        if against:
            report.against = compare(report, against.report())
        if html:
            from ftjobs.report.page import render_page

            try:
                Path(html).write_text(render_page(report), encoding="utf-8")
            except OSError as error:
                raise errors.UsageError(f"--html: cannot write {html}: {error.strerror}") from None
        return report

    def _require_live(self) -> RunStatus:
        if (status := self.status()).ended:
            raise errors.UsageError(f"{self.id} is over: it has {status.state}")
        protocol.require(self._header)
        return status

    def _replayed(self) -> RunState:
        self._access.refresh()
        if self._state is None:
            self._state = fold.replay(*self._reader.read_from_start())
        for event in self._reader.read():
            fold.apply(self._state, event)
        return self._state
