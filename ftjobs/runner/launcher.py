"""Makes the scheduler's jobs match the launches in the state, and reports what became of them.

No name is ever submitted twice. When a submit's outcome is unknown the name is looked up, and if
it is not there the policy asks for a new launch. A job that turns up late is cancelled while it
is queued, or finds itself superseded when it starts.
"""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from torchx.specs import AppState

from ftjobs.control import adoption
from ftjobs.control.journal import Journal
from ftjobs.control.launches import Launch
from ftjobs.model import events as ev
from ftjobs.model.errors import RejectedError, RejectedForNowError, UnreachableError
from ftjobs.model.job_names import job_name, launch_named
from ftjobs.platforms.backend import Backend, JobInfo
from ftjobs.runner import job_news
from ftjobs.runner.spreading import Spreader

A = TypeVar("A")
R = TypeVar("R")

_MAX_BACKOFF_SECS = 60
# A job that is already ending is left alone this long, so that the scheduler can say why.
_VERDICT_SECS = 10
_RECANCEL_SECS = 30
_SWEEP_SECS = 120
# A cancelled job on a dead node can clean up for minutes, which is the scheduler's affair.
_CLEANUP_SECS = 5
_CHANGES = (ev.LaunchRequested, ev.LaunchRetired, ev.SpareTaken, ev.AttemptEnded, ev.AgentSilent)


@dataclass
class _Backoff:
    """Each kind of call has its own, so that one that keeps failing holds up no other."""

    errors: int = 0
    failing_since: float = 0.0
    retry_at: float = 0.0


class Launcher:
    def __init__(
        self, journal: Journal, backend: Backend, persist: Callable[[], object], is_first: bool
    ) -> None:
        """`persist` puts the history on disk, and raises if another runner has taken over."""
        self._journal = journal
        self._state = journal.state
        self._backend = backend
        self._persist = persist
        self._spreader = Spreader(journal.state, backend)
        self._wake = asyncio.Event()
        self._polled_at = 0.0
        self._submitted_at = 0.0
        self._changed_at = self._swept_at = journal.now()
        self._backoffs = defaultdict[str, _Backoff](_Backoff)
        self._cancelled_at: dict[tuple[int, int], float] = {}
        self._submitted: set[tuple[int, int]] = set()
        # For each job, how many of its nodes have been given back.
        self._given_back: dict[tuple[int, int], int] = {}
        self._listed: set[tuple[int, int]] = set()
        # An earlier runner may have submitted jobs that its history does not tell of.
        self._knows_all_jobs = is_first
        # When the latest poll that was answered began.
        self.polled_from = 0.0
        self.last_error = ""
        journal.listeners.append(self._note_change)

    @property
    def unreachable_since(self) -> float | None:
        failing = [self._backoffs[kind] for kind in ("cancel", "poll")]
        return min((each.failing_since for each in failing if each.errors), default=None)

    async def run(self) -> None:
        while True:
            self._wake.clear()
            if not await self._try_one_thing():
                await self._wake.wait()

    def wake(self, poll_now: bool = False) -> None:
        self._wake.set()
        if poll_now:
            self._polled_at = 0.0

    async def cancel(self, launch: Launch) -> None:
        """Cancels its jobs for the punisher. The runner finds out as if a stranger had done it."""
        job_ids = [job.id for job in launch.jobs if job.id]
        await asyncio.to_thread(self._backend.cancel_all, job_ids)

    def _note_change(self, event: ev.Event) -> None:
        if isinstance(event, _CHANGES):
            self._changed_at = event.at
            self._wake.set()

    async def _try_one_thing(self) -> bool:
        now = self._journal.now()
        for launch in list(self._state.launches()):
            if launch.job.released and not launch.job.gone and self._ends_with_no_job(launch):
                self._journal.record(ev.JobEnded(**launch.whose, cause=launch.job.released.cause))
        for kind, call in self._due_calls(now):
            backoff = self._backoffs[kind]
            if now < backoff.retry_at:
                continue
            try:
                await call()
                backoff.errors = 0
            except UnreachableError as error:
                secs = self._backend.busy_poll_secs * 2 ** min(backoff.errors, 10)
                backoff.retry_at = self._journal.now() + min(secs, _MAX_BACKOFF_SECS)
                backoff.failing_since = backoff.failing_since if backoff.errors else now
                backoff.errors += 1
                self.last_error = str(error)
                self._journal.notice(f"the scheduler does not answer: {error}")
            return True
        return False

    def _ends_with_no_job(self, launch: Launch) -> bool:
        if launch.job.inside is None:
            return self._knows_all_jobs and not (launch.job.id or launch.job.unconfirmed)
        host = self._state.find_launch(*launch.job.inside)
        in_use = self._state.groups[launch.group].has_attempt_in(launch)
        return not (host and in_use) or host.all_jobs_gone

    def _due_calls(self, now: float) -> Iterator[tuple[str, Callable[[], Awaitable[None]]]]:
        launches = [e for e in self._state.launches() if not (e.job.gone or e.job.inside)]
        if to_cancel := [launch for launch in launches if self._should_cancel(launch, now)]:
            yield "cancel", lambda: self._cancel_retired(to_cancel)
        else:
            self._backoffs["cancel"].errors = 0
        if not self._knows_all_jobs:
            yield "poll", self._adopt_jobs
            return
        to_poll = [launch for launch in launches if launch.job.id or launch.job.unconfirmed]
        unsent = [launch for launch in launches if not (launch.job.id or launch.job.unconfirmed)]
        if to_poll and now >= self._polled_at + self._poll_gap(launches, now):
            yield "poll", lambda: self._poll(to_poll)
        if unsent:
            yield "submit", lambda: self._submit(unsent[0])
        if to_shrink := next(filter(self._should_shrink, launches), None):
            yield "shrink", lambda: self._shrink(to_shrink)
        if now >= self._swept_at + _SWEEP_SECS:
            yield "sweep", self._cancel_late_jobs

    def _poll_gap(self, launches: list[Launch], now: float) -> float:
        """Agents report failures, so polls matter only for jobs that they do not account for."""
        backend = self._backend
        if all(
            (each.serves or each.is_ready) and not each.job.released and each.key in self._listed
            for each in launches
        ):
            return backend.quiet_poll_secs
        secs = (now - self._changed_at) / 10
        if self._state.ending:
            return min(backend.busy_poll_secs, 0.5 + secs)
        return min(backend.quiet_poll_secs, max(backend.busy_poll_secs, secs))

    def _should_cancel(self, launch: Launch, now: float) -> bool:
        if launch.job.released is None or launch.job.id is None:
            return False
        if launch.job in launch.jobs and self._state.owner(launch.group).has_attempt_in(launch):
            return False  # its agents are stopping the workers in order
        if launch.job.was_signalled and now - launch.job.released.at < _VERDICT_SECS:
            return False
        return now - self._cancelled_at.get(launch.key, 0) > _RECANCEL_SECS

    def _should_shrink(self, launch: Launch) -> bool:
        if not (launch.vacant or launch.stand_ins) or launch.job.released or not launch.job.id:
            return False
        is_stopping = launch.vacant and self._state.groups[launch.group].has_attempt_in(launch)
        return not is_stopping and len(_dropped(launch)) > self._given_back.get(launch.key, 0)

    async def _order(self, call: Callable[[A], R], argument: A) -> R:
        """A successor must know of the decision, even if this node dies right after the call."""

        def persist_and_call() -> R:
            self._persist()
            return call(argument)

        return await asyncio.to_thread(persist_and_call)

    async def _cancel_retired(self, launches: list[Launch]) -> None:
        await self._order(self._backend.cancel_all, [each.job.id or "" for each in launches])
        self._cancelled_at.update({launch.key: self._journal.now() for launch in launches})

    async def _shrink(self, launch: Launch) -> None:
        dropped = _dropped(launch)
        keep = [host for node, host in launch.hosts.items() if node not in dropped]
        await self._order(functools.partial(self._backend.shrink, launch.job.id or ""), keep)
        self._given_back[launch.key] = len(dropped)

    async def _cancel_late_jobs(self) -> None:
        """They count against a site's limit on jobs, and can keep out those that we need."""
        self._swept_at = self._journal.now()
        jobs = await asyncio.to_thread(self._backend.run_jobs)
        known = {launch.key for launch in self._state.launches() if not launch.job.gone}
        late = [
            job.job_id
            for job in jobs
            if job.state == AppState.PENDING
            and (key := launch_named(self._state.plan.run_id, job.name))
            and key not in known
        ]
        if late:
            await self._order(self._backend.cancel_all, late)

    async def _submit(self, launch: Launch) -> None:
        whose, backend = launch.whose, self._backend
        await asyncio.sleep(self._submitted_at + backend.submit_gap_secs - self._journal.now())
        self._submitted_at = self._journal.now()
        apart_from = await self._spreader.hosts_to_leave_alone(launch)
        app = backend.app_for(*launch.key, avoid=launch.job.exclude + apart_from)
        try:
            job_id = await self._order(backend.launch, app)
        except (RejectedError, UnreachableError) as error:
            rejected = isinstance(error, RejectedError)
            for_now = isinstance(error, RejectedForNowError)
            self._journal.record(
                ev.SubmitFailed(**whose, message=str(error), rejected=rejected, for_now=for_now)
            )
            if not rejected:
                raise
        else:
            self._submitted.add(launch.key)
            submitted = ev.LaunchSubmitted(**whose, job_id=job_id, apart_from=apart_from or None)
            self._journal.record(submitted)

    async def _adopt_jobs(self) -> None:
        jobs = await asyncio.to_thread(self._backend.run_jobs)
        named = {launch_named(self._state.plan.run_id, job.name): job for job in jobs}
        for group, number in sorted(filter(None, named)):
            job = named[group, number]
            if group < self._state.replica_count or not job.ended:
                self._journal.record_all(adoption.adopt_launch(self._state, group, number))
            if (launch := self._state.find_launch(group, number)) and not launch.job.id:
                self._journal.record(ev.LaunchSubmitted(**launch.whose, job_id=job.job_id))
        self._knows_all_jobs = True

    async def _poll(self, launches: list[Launch]) -> None:
        by_name, began_at = {self._name(launch): launch for launch in launches}, self._journal.now()
        jobs = await asyncio.to_thread(self._backend.find, list(by_name))
        self.polled_from, self._polled_at = began_at, self._journal.now()
        found = {job.name: job for job in jobs}
        for name, launch in by_name.items():
            self._observe(launch, found.get(name))

    def _observe(self, launch: Launch, job: JobInfo | None) -> None:
        key, now = launch.key, self._polled_at
        if job and launch.job.id is None:
            self._journal.record(ev.LaunchSubmitted(**launch.whose, job_id=job.job_id))
        cancelled_secs = now - self._cancelled_at.get(key, now)
        if job is None or job.ended or (job.cleaning_up and cancelled_secs > _CLEANUP_SECS):
            end = job_news.end_of(
                launch,
                job,
                self._last_words(launch),
                submitted_by_us=key in self._submitted,
                cancelled_by_us=self._cancelled_at.pop(key, None) is not None,
                training_goes_on=bool(self._state.holders()),
            )
            self._listed.discard(key)
            self._submitted.discard(key)
            self._given_back.pop(key, None)
            self._journal.record(end)
            return
        if job.state == AppState.RUNNING:
            self._listed.add(key)
        if not launch.job.released and (change := job_news.change_of(launch, job, now)):
            self._journal.record(change)
        waits_for_a_node = launch.hosts and self._lacks_agents(launch) and not launch.job.released
        if waits_for_a_node and (dead := self._backend.dead_node(job)):
            words, others_train = self._last_words(launch), bool(self._state.holders())
            self._journal.record(job_news.failed_start(launch, *dead, words, others_train))

    def _lacks_agents(self, launch: Launch) -> bool:
        return launch.lacks_agents and not (launch.serves or launch.stand_ins)

    def _last_words(self, launch: Launch) -> str:
        """Only its log can say why an agent never started."""
        if launch.job.released or not self._lacks_agents(launch):
            return ""
        return self._backend.last_words(self._name(launch), launch.job.id)

    def _name(self, launch: Launch) -> str:
        return job_name(self._state.plan.run_id, *launch.key)


def _dropped(launch: Launch) -> set[int]:
    """The nodes of its own job that it no longer uses."""
    return {*launch.vacant, *launch.stand_ins}
