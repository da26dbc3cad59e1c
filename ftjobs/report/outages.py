"""Joins a group's failures, faults and restarts into outages, and splits each into phases."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from ftjobs.model import lifecycle
from ftjobs.model.causes import CAUSES, Cause, Reason
from ftjobs.model.events import LIGHTHOUSE, FaultKind, StateHeld
from ftjobs.model.faults import FAULTS
from ftjobs.report.commits import Commits
from ftjobs.report.ledger import Fault, Ledger, Life
from ftjobs.report.model import IncidentCause, Phase

Result = Literal["recovered", "unfinished", "not-recovered"]

_LOG_LINES = 60
_LOG_CHARACTERS = 6000


@dataclass
class Hit:
    """A failure, a fault, or a fault and the failure that it led to."""

    at: float
    until: float
    cause: IncidentCause
    fault: Fault | None = None
    detail: str = ""
    log_tail: str = ""
    host: str | None = None
    rank: int | None = None
    signalled: bool = False


@dataclass
class Outage:
    group: int | None
    start: float
    end: float
    phase: Phase = "detect"
    result: Result = "unfinished"
    restarted: bool = True
    steps_lost: int = 0
    hits: list[Hit] = field(default_factory=list)
    spans: list[tuple[Phase, float, float]] = field(default_factory=list)

    @property
    def window(self) -> tuple[float, float]:
        return min(self.start, *(hit.at for hit in self.hits)), self.end

    def enter(self, phase: Phase, at: float | None) -> None:
        """Time only moves on, so that clock jitter makes no phase negative."""
        if at is not None:
            at = max(at, self.end)
            self.spans.append((self.phase, self.end, at))
            self.phase, self.end = phase, at

    def close(self, result: Result, at: float) -> Outage:
        self.enter(self.phase, at)
        self.result = result
        return self


def find_outages(ledger: Ledger, commits: Commits, last_at: float) -> list[Outage]:
    """Every fault that was delivered is in exactly one hit of one outage."""
    finder = _Finder(ledger, commits, last_at)
    outages = [*finder.of_runner()]
    for group, lives in ledger.lives.items():
        outages += finder.of_group(group, lives)
    return sorted(outages, key=lambda outage: (outage.start, outage.group or 0))


class _Finder:
    def __init__(self, ledger: Ledger, commits: Commits, last_at: float) -> None:
        self._ledger = ledger
        self._commits = commits
        self._ending = ledger.ending
        self._end = ledger.over_at or last_at

    def of_runner(self) -> Iterator[Outage]:
        for fault in self._ledger.faults.values():
            if fault.injected.group is not None or fault.missed is not None:
                continue
            if fault.survived_at is not None:
                yield _without_restart(_fault_hit(fault, fault.survived_at), "start", "recovered")
            # A killed runner cannot confirm its fault. If the run has no end either, the kill
            # happened.
            elif fault.delivered or not self._ending:
                result, at = self._cut_short(None)
                yield _without_restart(_fault_hit(fault, at), "start", result)

    def of_group(self, group: int, lives: list[Life]) -> Iterator[Outage]:
        outage: Outage | None = None
        healthy_since = float("-inf")
        for life in lives:
            if outage and self._follow_restart(outage, life):
                yield outage
                healthy_since, outage = outage.end, None

            faults = [fault for fault in life.faults if fault.missed is None]
            yield from self._rejected_steps(group, life, faults)
            yield from self._repairs(group, life, faults)
            for fault in faults:
                if (until := fault.survived_at) is not None:
                    yield _without_restart(_fault_hit(fault, until, life), "heal", "recovered")
            faults = [fault for fault in faults if fault.survived_at is None]

            stop = life.stop
            if stop is None or self._is_final(life, stop):
                result, at = self._cut_short(stop)
                hits = [_fault_hit(fault, at, life) for fault in faults if fault.delivered]
                if outage:
                    outage.hits += hits
                    if stop:
                        yield outage.close(result, at)
                        outage = None
                else:
                    yield from (_without_restart(hit, "detect", result) for hit in hits)
                continue

            hits = self._hits(group, life, stop, faults)
            if stop.cause == "rollback" and (outage or not faults):
                # This restart is part of the failure that lost the state, and is no failure of its
                # own.
                del hits[0]
            elif outage:
                outage.enter("detect", hits[0].at)
            else:
                start = max(hits[0].at, healthy_since)
                outage = Outage(group, start, start)
            if outage:
                outage.hits += hits
                outage.steps_lost += life.steps_lost
                outage.enter("teardown", stop.at)
                outage.enter("schedule", life.reached.get(lifecycle.Phase.ENDED))
        if outage:
            yield outage.close(*self._cut_short(None))

    def _rejected_steps(self, group: int, life: Life, faults: list[Fault]) -> Iterator[Outage]:
        """Bad gradients that cost no restart. A fault that caused some is taken out of `faults`."""
        for _, tries in groupby(life.poisonings, key=lambda each: each.step):
            first, stop = next(tries), life.stop
            back_at = self._commits.first_after(first.at)
            if stop and stop.cause == "bad-gradients" and first.step == life.poisonings[-1].step:
                life.observe(first.at)
                return
            result, until = self._cut_short(None)
            if back_at is not None:
                result, until = "recovered", back_at
            hit = Hit(first.at, until, "bad-gradients", detail=first.detail, rank=first.rank)
            hit.host = life.launch.host_of(first.rank)
            _blame(hit, "nan", faults)
            yield _without_restart(hit, "heal", result, group)

    def _repairs(self, group: int, life: Life, faults: list[Fault]) -> Iterator[Outage]:
        """Differences that cost no restart. A fault that caused one is taken out of `faults`."""
        for found in life.differences:
            later = [each for each in life.heals if each.step >= found.step and each.at > found.at]
            back = next((each for each in later if isinstance(each, StateHeld)), None)
            if not back and life.stop and life.stop.cause == "diverged":
                life.observe(found.at)
                return
            result, until = self._cut_short(None)
            if back:
                result, until = "recovered", back.at
            last = later[0].step if later else found.step
            detail = f"{found.detail}; it may have touched steps {found.since + 1} to {last}"
            hit = Hit(found.at, until, "diverged", detail=detail, rank=found.rank)
            hit.host = life.launch.host_of(found.rank)
            _blame(hit, "corrupt", faults)
            yield _without_restart(hit, "heal", result, group)

    def _follow_restart(self, outage: Outage, life: Life) -> bool:
        """Return whether this life ended the outage."""
        outage.enter("start", life.started_at)
        if outage.group == LIGHTHOUSE:
            outage.enter("join", life.ready_at)
            back_at = None if life.ready_at is None else self._commits.first_after(life.ready_at)
            if life.stop and back_at is not None and back_at > life.stop.at:
                back_at = None
        else:
            outage.enter("join", life.reached.get(lifecycle.Phase.ASKING))
            outage.enter("heal", life.reached.get(lifecycle.Phase.JOINED))
            back_at = life.held_at
        if back_at is not None:
            outage.close("recovered", back_at)
        return back_at is not None

    def _is_final(self, life: Life, stop: Reason) -> bool:
        after_the_end = self._ending is not None and _noticed_at(life, stop) > self._end
        return CAUSES[stop.cause].final or after_the_end

    def _cut_short(self, stop: Reason | None) -> tuple[Result, float]:
        if stop and stop.cause == "abandoned":
            return "not-recovered", stop.at
        if stop and stop.cause == "scaled-down":
            return "unfinished", stop.at
        failed = self._ending is not None and self._ending.outcome == "failed"
        return "not-recovered" if failed else "unfinished", self._end

    def _hits(self, group: int, life: Life, stop: Reason, faults: list[Fault]) -> list[Hit]:
        """The failure, with the fault that is to blame if any, and then the other faults."""
        suspects = [fault for fault in faults if fault.injected.at <= stop.at]
        blamed = None
        at = _noticed_at(life, stop)
        if suspects and not CAUSES[stop.cause].deliberate:
            blamed = max(suspects, key=lambda fault: FAULTS[fault.injected.kind].ends_attempt)
            at = blamed.injected.at
        elif CAUSES[stop.cause].silent and life.held_at is not None:
            rejoined_at = max(event.at for event in life.heals if isinstance(event, StateHeld))
            at = min(at, self._commits.last_with(group, rejoined_at, at))
        until = life.reached.get(lifecycle.Phase.ENDED, stop.at)
        cause, detail = _explain(life, stop)
        log = (life.failure and life.failure.log_tail) or life.exit_log
        failure = Hit(at, until, cause, blamed, detail, _last_lines(log))
        failure.signalled = bool(life.failure and life.failure.signalled)
        failure.host, failure.rank = _locate(life, stop, blamed)
        return [failure, *(_fault_hit(f, until, life) for f in faults if f is not blamed)]


def _blame(hit: Hit, kind: FaultKind, faults: list[Fault]) -> None:
    for fault in faults:
        if fault.injected.kind == kind and fault.injected.at <= hit.at:
            hit.fault, hit.at = fault, fault.injected.at
            faults.remove(fault)
            return


def _locate(life: Life, stop: Reason, fault: Fault | None) -> tuple[str | None, int | None]:
    """The host and the rank."""
    rank, node = stop.rank, life.node
    if fault and fault.injected.node is not None:
        rank, node = fault.injected.rank, fault.injected.node
    job = life.launch.ended
    return life.host or life.launch.host_of(rank, node) or (job.suspect_host if job else None), rank


def _noticed_at(life: Life, stop: Reason) -> float:
    return stop.at if life.observed_at is None else min(life.observed_at, stop.at)


def _explain(life: Life, stop: Reason) -> tuple[Cause, str]:
    job = life.launch.ended
    if (
        job is None
        or not CAUSES[stop.cause].vague
        or life is not life.launch.last_life
        or CAUSES[job.cause].final
        or job.cause == life.launch.retired_for
    ):
        return stop.cause, stop.detail
    return job.cause, job.detail or stop.detail


def _fault_hit(fault: Fault, until: float, life: Life | None = None) -> Hit:
    aim = fault.injected
    host = life.launch.host_of(aim.rank, aim.node) if life else None
    return Hit(aim.at, until, "fault", fault, host=host, rank=aim.rank)


def _without_restart(hit: Hit, phase: Phase, result: Result, group: int | None = None) -> Outage:
    group = hit.fault.injected.group if hit.fault else group
    outage = Outage(group, hit.at, hit.at, phase, restarted=False, hits=[hit])
    return outage.close(result, hit.until)


def _last_lines(log: str) -> str:
    return "\n".join(log[-_LOG_CHARACTERS:].rstrip().split("\n")[-_LOG_LINES:])
