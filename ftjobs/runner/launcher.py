"""Makes the scheduler's jobs match the launches in the state, and reports what became of them.

No name is ever submitted twice. When a submit's outcome is unknown the name is looked up, and if
it is not there the policy asks for a new launch. A job that turns up late finds itself superseded.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from torchx.specs import AppState

from ftjobs.control.journal import Journal
from ftjobs.control.state import Launch
from ftjobs.jobs import apps
from ftjobs.model import events as ev
from ftjobs.model.causes import CAUSES, Cause
from ftjobs.model.errors import RejectedError, UnreachableError
from ftjobs.platforms.backend import Backend, Job

_MAX_BACKOFF_SECS = 60
# A job that is already ending is left alone this long, so that the scheduler can say why.
_VERDICT_SECS = 10
_RECANCEL_SECS = 30
# A cancelled job on a dead node can clean up for minutes, which is the scheduler's affair.
_CLEANUP_SECS = 5
_EXPIRY_TOLERANCE_SECS = 15
_JOB_LOG_TAIL_BYTES = 600


class Launcher:
    def __init__(self, journal: Journal, backend: Backend, persist: Callable[[], None]) -> None:
        self._journal = journal
        self._state = journal.state
        self._backend = backend
        self._persist = persist
        self._wake = asyncio.Event()
        self._polled_at = 0.0
        self._submitted_at = 0.0
        self._changed_at = journal.now()
        self._errors = 0
        self._retry_at = 0.0
        self._cancelled_at: dict[tuple[int, int], float] = {}
        self._listed: set[tuple[int, int]] = set()
        # Jobs whose submit had no answer and that were never found. The run's end looks for them
        # again.
        self._doubtful: set[str] = set()
        self.unreachable_since: float | None = None
        self.last_error = ""
        journal.listeners.append(self._note_change)

    async def run(self) -> None:
        while True:
            self._wake.clear()
            if self._journal.now() < self._retry_at or not await self._try_one_thing():
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), 0.1)

    async def cancel_strays(self) -> None:
        """Cancels queued runners, and jobs that turned up after their submit was given up."""
        await asyncio.to_thread(self._backend.cancel_other_runners, *self._doubtful)

    async def cancel(self, launch: Launch) -> None:
        """Cancels a job for the punisher. The runner finds out as if a stranger had done it."""
        assert launch.job_id is not None
        await asyncio.to_thread(self._backend.cancel_all, [launch.job_id])

    def _note_change(self, event: ev.Event) -> None:
        if isinstance(event, ev.LaunchRequested | ev.LaunchRetired | ev.AttemptEnded):
            self._changed_at = event.at
            self._wake.set()

    async def _try_one_thing(self) -> bool:
        now = self._journal.now()
        launches = [launch for launch in self._state.launches() if not launch.gone]
        try:
            if to_cancel := [launch for launch in launches if self._should_cancel(launch, now)]:
                await self._cancel_retired(to_cancel)
            elif now >= self._polled_at + self._poll_gap(launches, now) and (
                to_poll := [launch for launch in launches if launch.job_id or launch.unconfirmed]
            ):
                await self._poll(to_poll)
            elif unsent := [each for each in launches if not each.job_id and not each.unconfirmed]:
                await self._submit(unsent[0])
            else:
                return False
        except UnreachableError as error:
            self._errors += 1
            backoff = self._backend.busy_poll_secs * 2 ** min(self._errors - 1, 10)
            self._retry_at = self._journal.now() + min(backoff, _MAX_BACKOFF_SECS)
            self.unreachable_since = self.unreachable_since or now
            self.last_error = str(error)
            self._journal.record(ev.Notice(message=f"the scheduler does not answer: {error}"))
        return True

    def _poll_gap(self, launches: list[Launch], now: float) -> float:
        """Agents report failures, so polls matter only for jobs that they do not account for."""
        backend = self._backend
        if all(
            self._state.is_ready(each) and not each.retired and _key(each) in self._listed
            for each in launches
        ):
            return backend.quiet_poll_secs
        if self._state.ending:
            return min(backend.busy_poll_secs, 0.5 + (now - self._changed_at) / 10)
        return min(
            backend.quiet_poll_secs, max(backend.busy_poll_secs, (now - self._changed_at) / 10)
        )

    def _should_cancel(self, launch: Launch, now: float) -> bool:
        if launch.retired is None or launch.job_id is None:
            return False
        if self._state.groups[launch.group].has_attempt_in(launch):
            return False  # its agents are stopping the workers in order
        if launch.retired.cause == "terminated" and now - launch.retired.at < _VERDICT_SECS:
            return False
        return now - self._cancelled_at.get(_key(launch), 0) > _RECANCEL_SECS

    async def _cancel_retired(self, launches: list[Launch]) -> None:
        await asyncio.to_thread(self._backend.cancel_all, [each.job_id or "" for each in launches])
        self._cancelled_at.update(dict.fromkeys(map(_key, launches), self._journal.now()))

    async def _submit(self, launch: Launch) -> None:
        whose: dict[str, Any] = {"group": launch.group, "launch": launch.number}
        if launch.retired:
            self._journal.record(ev.JobEnded(**whose, cause=launch.retired.cause))
            return
        await asyncio.sleep(
            self._submitted_at + self._backend.submit_gap_secs - self._journal.now()
        )
        self._submitted_at = self._journal.now()
        backend = self._backend
        app = apps.launch_app(backend.run, backend.config, *_key(launch), launch.exclude)
        # A successor must know of this job, even if this node dies right after the submit.
        await asyncio.to_thread(self._persist)
        try:
            job_id = await asyncio.to_thread(backend.launch, app)
        except (RejectedError, UnreachableError) as error:
            rejected = isinstance(error, RejectedError)
            self._journal.record(ev.SubmitFailed(**whose, message=str(error), rejected=rejected))
            if not rejected:
                raise
        else:
            self._errors = 0
            self._journal.record(ev.LaunchSubmitted(**whose, job_id=job_id))

    async def _poll(self, launches: list[Launch]) -> None:
        by_name = {self._name(launch): launch for launch in launches}
        jobs = await asyncio.to_thread(self._backend.find, list(by_name))
        self._polled_at = self._journal.now()
        self._errors, self.unreachable_since = 0, None
        found = {job.name: job for job in jobs}
        for name, launch in by_name.items():
            self._observe(launch, found.get(name))

    def _observe(self, launch: Launch, job: Job | None) -> None:
        whose: dict[str, Any] = {"group": launch.group, "launch": launch.number}
        if job and launch.job_id is None:
            self._journal.record(ev.LaunchSubmitted(**whose, job_id=job.job_id))
        cancelled_secs = self._polled_at - self._cancelled_at.get(_key(launch), self._polled_at)
        if job is None or job.ended or (job.cleaning_up and cancelled_secs > _CLEANUP_SECS):
            cause, detail = self._explain_end(launch, job)
            self._cancelled_at.pop(_key(launch), None)
            self._listed.discard(_key(launch))
            self._journal.record(ev.JobEnded(**whose, cause=cause, detail=detail))
            return
        if job.state == AppState.UNKNOWN:
            running = launch.running_since is not None
        else:
            running = job.state == AppState.RUNNING or bool(launch.connected)
        if job.state == AppState.RUNNING:
            self._listed.add(_key(launch))
        expires_at = None if job.time_left_secs is None else self._polled_at + job.time_left_secs
        moved = abs((expires_at or 0) - (launch.expires_at or 0)) > _EXPIRY_TOLERANCE_SECS
        changed = (running, job.reason) != (launch.running_since is not None, launch.waiting_reason)
        if (moved or changed) and not launch.retired:
            self._journal.record(
                ev.JobSeen(
                    **whose,
                    running=running,
                    reason=job.reason,
                    expires_at=expires_at,
                    time_limit_secs=job.time_limit_secs,
                )
            )

    def _explain_end(self, launch: Launch, job: Job | None) -> tuple[Cause, str]:
        if job is None and launch.job_id is None:
            self._doubtful.add(self._name(launch))
            return "not-submitted", launch.waiting_reason or "its submit was cut short"
        cause, detail = (job.cause, job.reason) if job else ("job-failed", "its job is gone")
        if launch.retired:
            by_someone_else = cause == "cancelled" and _key(launch) not in self._cancelled_at
            telling = CAUSES[cause].authoritative or by_someone_else
            return (cause, detail) if telling else (launch.retired.cause, "")
        if cause == "job-failed" and not launch.hosts:  # only its log can say why it never started
            with contextlib.suppress(OSError):
                log = self._backend.run.job_log(self._name(launch)).read_bytes()
                last_words = log[-_JOB_LOG_TAIL_BYTES:].decode(errors="replace").splitlines()
                detail = "; ".join([detail, *last_words[-3:]])
        return cause, detail

    def _name(self, launch: Launch) -> str:
        return apps.job_name(self._state.plan.run_id, *_key(launch))


def _key(launch: Launch) -> tuple[int, int]:
    return launch.group, launch.number
