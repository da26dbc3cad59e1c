"""Keeps a runner queued to start when this job ends, by time limit, preemption or node loss."""

import asyncio
from collections.abc import Callable

from torchx.specs import AppState

from ftjobs.history.run_dir import RunnerRecord
from ftjobs.model.errors import RejectedError, UnreachableError
from ftjobs.platforms.backend import Backend
from ftjobs.runner.main_loop import Runner

_CHECK_SECS = 60
_RETRY_SECS = 10


class Succession:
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
                runner.journal.notice(f"the runner has no successor: {error}")
                secs = _RETRY_SECS
            await asyncio.sleep(secs)

    def queue_one(self, check_lease: Callable[[], None] = lambda: None) -> None:
        if not (own := self._backend.own_job()):
            return
        queued = [j.job_id for j in self._backend.runner_jobs() if j.state == AppState.PENDING]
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
