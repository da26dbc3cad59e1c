"""Ending a run: through its runner, as its runner, or, if nothing else works, job by job."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ftjobs import platforms
from ftjobs.control import fold
from ftjobs.control.journal import closing_records
from ftjobs.history.files import warn_of_damage
from ftjobs.history.records import HistoryReader, HistoryWriter
from ftjobs.model.client_messages import RunStatus, StopIfSaved, StopRun
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import (
    DamagedFileError,
    DiskError,
    FtjobsError,
    RunnerAliveError,
    UnreachableError,
)
from ftjobs.model.events import RunEnding
from ftjobs.platforms.access import Access

if TYPE_CHECKING:
    from ftjobs.platforms.backend import Backend

_POLL_SECS = 0.1
_RETRY_SECS = 5
# A live runner rewrites its own damaged files within this long.
_REPAIR_SECS = 15


def stop(access: Access, status: Callable[[], RunStatus], force: bool) -> RunStatus:
    asked_at = None
    while not (latest := status()).ended or latest.runner_alive:
        if asked_at and latest.stop_refused and not force:
            run_id = access.run.run_id
            advice = f"it trains on, and `ftjobs stop {run_id} --force` stops it anyway"
            raise FtjobsError(f"{latest.stop_refused}; {advice}")
        is_overdue = asked_at and time.monotonic() - asked_at > _RETRY_SECS
        if asked_at is None or (is_overdue and not latest.runner_alive):
            try:
                request_stop(access, may_refuse=latest.runner_alive and not force)
            except DiskError as error:
                _cancel_jobs(access.backend)
                warning = f"{error}; its jobs are gone, and another `ftjobs stop` can record that"
                return latest.model_copy(update={"state": "stopped", "warnings": [warning]})
            asked_at = time.monotonic()
        time.sleep(_POLL_SECS)
    access.clean_up()
    return latest


def request_stop(access: Access, may_refuse: bool = False) -> None:
    deadline = time.monotonic() + _REPAIR_SECS
    while True:
        with contextlib.suppress(UnreachableError, DamagedFileError):
            access.call(StopIfSaved() if may_refuse else StopRun())
            return
        try:
            return _stop_without_runner(access)
        except RunnerAliveError as error:  # it has started meanwhile, or cannot be reached
            if time.monotonic() > deadline:
                raise UnreachableError(f"{error}, which does not answer") from None
        time.sleep(1)


def _stop_without_runner(access: Access) -> None:
    from ftjobs.runner.in_process import stop_run

    try:
        if access.can_host_runner:
            access.run.token()  # before a generation is claimed for nothing
        access.stop_without_runner(stop_run)
    except DamagedFileError as error:
        _stop_damaged_run(access, error)


def _stop_damaged_run(access: Access, error: DamagedFileError) -> None:
    """No runner can be made for it. Its agents save the state when their jobs are cancelled."""
    from ftjobs.runner.lease import claim

    run = access.run
    asyncio.run(claim(run, lambda runner: False))
    try:
        backend = access.backend
    except DamagedFileError:
        warn_of_damage(run.path / "config.json", "its jobs are sought with default settings")
        backend = platforms.of_run(run).backend(run, RunConfig(scheduler=run.header().scheduler))
    _cancel_jobs(backend)
    reader = HistoryReader(run.history)
    state = fold.replay(*reader.read_from_start())
    ending = RunEnding(outcome="stopped", message=f"stopped by request; {error}")
    with run.writing(), contextlib.closing(HistoryWriter(run.history, reader.offset)) as history:
        for record in closing_records(state, ending, time.time()):
            history.append(record)


def _cancel_jobs(backend: "Backend") -> None:
    while backend.cancel_the_rest():
        time.sleep(backend.busy_poll_secs)
