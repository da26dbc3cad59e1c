"""How a client reaches a run: its files, its runner, and its jobs when the runner is dead."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ftjobs.history.run_dir import RunDir
from ftjobs.model.client_messages import GetStatus, Inject, Reply, Request
from ftjobs.model.errors import FtjobsError, UnreachableError
from ftjobs.model.job_names import runner_job_name
from ftjobs.network.rpc import call_runner

if TYPE_CHECKING:
    from ftjobs.platforms.backend import Backend

# A status can come from the history instead, and a fault may lie in wait.
_TIMEOUT_SECS = {GetStatus: 3, Inject: 120}
_ORDER_TIMEOUT_SECS = 10


class Access:
    """For a run whose directory is on a file system that this machine has."""

    can_host_runner = True

    def __init__(self, run: RunDir, open_backend: Callable[[], Backend]) -> None:
        self.run = run
        self._open_backend = open_backend

    @cached_property
    def backend(self) -> Backend:
        return self._open_backend()

    def refresh(self, logs: str | None = None) -> None:
        """Updates the history in `run`, and the logs that match a glob. Here they are current."""

    def call(self, request: Request) -> Reply:
        return call_runner_of(self.run, request)

    def why_no_runner(self) -> str:
        """In the scheduler's words, while the runner's job waits."""
        with contextlib.suppress(FtjobsError):
            for job in self.backend.runner_jobs():
                if not job.ended:
                    return f"the runner's job {job.job_id} is {job.reason or 'starting'}"
        return ""

    def runners_last_words(self) -> str:
        with contextlib.suppress(FtjobsError):
            return self.backend.last_words(runner_job_name(self.run.run_id))
        return ""

    def may_have_checkpoints(self) -> bool:
        """False only if it is known to have neither saved state nor the script's own."""
        return self.run.has_checkpoints()

    @contextlib.contextmanager
    def saved_states(self, scratch: Path) -> Iterator[list[str]]:
        """Folders on this machine, the best first. Copies, if any are needed, go into `scratch`."""
        yield self.run.states_to_load(self.run.header())

    def install_snapshot(self, number: int) -> None:
        """Unpacks an archive of this directory where the nodes can read it."""
        from ftjobs.history import snapshots

        snapshots.unpack(self.run, number)

    def remove(self, checkpoints: bool) -> list[Path]:
        """Deletes an ended run's files. Returns its own folders of checkpoints that are left."""
        return self.run.remove(checkpoints)

    def stop_without_runner(self, run_runner_here: Callable[[Backend], None]) -> None:
        run_runner_here(self.backend)

    def clean_up(self) -> None:
        """Called after the end. The runner has cancelled its jobs, so nothing is left here."""


def call_runner_of(run: RunDir, request: Request) -> Reply:
    record = run.runner_record()
    if record is None or record.released:
        raise UnreachableError(f"{run.run_id} has no runner; `ftjobs resume` starts one")
    timeout_secs, protocol = timeout_for(request), run.header().protocol
    return call_runner(record.address, run.token(), request, timeout_secs, protocol)


def timeout_for(request: Request) -> float:
    return _TIMEOUT_SECS.get(type(request), _ORDER_TIMEOUT_SECS)
