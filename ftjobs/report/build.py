"""One pass over a history, live or ended, that makes its report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ftjobs.model import events as ev
from ftjobs.model.errors import UsageError
from ftjobs.model.platforms import shares_one_machine
from ftjobs.report.anomalies import Anomalies
from ftjobs.report.commits import Commits
from ftjobs.report.comparisons import Comparisons
from ftjobs.report.curves import Curves
from ftjobs.report.heals import describe_heals
from ftjobs.report.hosts import suspect_hosts, tally_hosts
from ftjobs.report.incidents import describe, figures_by_fault, undelivered
from ftjobs.report.ledger import Ledger
from ftjobs.report.model import Report, Span, Timeline
from ftjobs.report.outages import Outage, find_outages
from ftjobs.report.paths import Paths
from ftjobs.report.progress import Progress
from ftjobs.report.spares import Pool
from ftjobs.report.verdict import judge

_MAX_CODE_CHANGES = 5
_SHARED_HOST = "every group ran on {}, so losing that node would have lost the state"


def build_report(header: ev.RunCreated, events: Iterable[ev.Event]) -> Report:
    run = _Run(header)
    try:
        run.read(events)
        return run.report()
    except OverflowError:
        raise UsageError("the history is damaged: it holds a number that is too large") from None


class _Run:
    def __init__(self, header: ev.RunCreated) -> None:
        self._header = header
        self._commits = Commits()
        self._ledger = Ledger()
        self._comparisons = Comparisons(self._ledger.last_heal)
        self._curves = Curves()
        self._pool, self._paths = Pool(header), Paths(header)
        self._broken_checks: dict[str, str] = {}
        self._transfers: list[ev.StateFetched] = []
        self._requested = [(header.at, header.replica_count)]
        self._versions: defaultdict[str, set[str]] = defaultdict(set)
        self._hooks: set[str] = set()
        self._lost_guarantees: set[str] = set()
        self._changes: list[str] = []
        self._false_counts: dict[str, str] = {}
        self._last_at = header.at

    def read(self, events: Iterable[ev.Event]) -> None:
        add_commit = self._commits.add
        for event in events:
            # Nearly every record is a commit, and isinstance is slow on pydantic's classes.
            if type(event) is ev.StepCommitted:
                add_commit(event)
            else:
                self._add(event)
        self._last_at = max([self._last_at, *self._commits.times[-1:]])
        self._ledger.close()

    def _add(self, event: ev.Event) -> None:
        self._last_at = max(self._last_at, event.at)
        if type(event) not in (ev.StateCompared, ev.CurvesRead):
            self._paths.add(event)
        match event:
            case ev.StateCompared():
                self._comparisons.add(event)
            case ev.StepFailed():
                self._commits.add_failure(event)
            case ev.StateFetched():
                self._transfers.append(event)
            case ev.CurvesRead():
                self._curves.add(event)
            case ev.RollbackEnded():
                self._ledger.roll_back(self._commits.roll_back(event.step))
                self._curves.roll_back(event.step)
                self._comparisons.roll_back()
            case ev.CodeSeen() if event.changed:
                when = f"group {event.group} ran it after step {self._commits.latest_step}"
                self._changes.append(f"{event.detail}; {when}")
            case ev.HooksInstalled():
                self._hooks.update(event.hooks)
                self._lost_guarantees.update(event.losses)
                for package, version in event.versions.items():
                    self._versions[package].add(version)
            case _:
                self._add_to_ledger(event)

    def _add_to_ledger(self, event: ev.Event) -> None:
        """The records that can come at every step stay out, because each check here is slow."""
        self._ledger.add(event)
        match event:
            case ev.Scaled():
                self._requested.append((event.at, event.replica_count))
            case ev.OwnCountSeen() if event.step:
                # After a heal, the groups that have missed no step still know where training ends.
                if event.where or not self._ledger.has_healed(event.group):
                    warning = f"group {event.group}: {event.detail}"
                    self._false_counts.setdefault(event.detail, warning)
            case ev.CheckOverruled():
                self._broken_checks[event.check] = event.detail
            case ev.LaunchEvent():
                self._pool.add(event)

    def report(self) -> Report:
        header, commits, ledger = self._header, self._commits, self._ledger
        origin = header.at
        outages = find_outages(ledger, commits, self._last_at)
        anomalies = Anomalies(ledger, origin, self._last_at)
        waits = [(left.at - left.lag_secs, left.at) for left in ledger.left_behind()]
        troubled = [*(outage.window for outage in outages), *waits]
        progress = Progress(
            commits, self._requested, troubled, anomalies.slowed(), "loop" in self._hooks
        )
        incidents = [
            describe(each, number, origin, commits.step_at(each.start), self._stall(each, progress))
            for number, each in enumerate(outages, 1)
        ]
        stragglers, spikes = anomalies.stragglers(progress), anomalies.spikes()
        return Report(
            run_id=header.run_id,
            name=header.name,
            scheduler=header.scheduler,
            replica_count=self._requested[-1][1],
            nodes=header.nodes,
            outcome=ledger.ending.outcome if ledger.ending else None,
            outcome_message=ledger.ending.message if ledger.ending else "",
            outcome_log_tail=ledger.ending.log_tail if ledger.ending else "",
            verdict=judge(header, ledger, commits, self._comparisons, outages),
            goodput=_rounded(progress.goodput(), 6),
            goodput_confidence=progress.confidence,
            goodput_evidence=progress.evidence,
            step_efficiency=_rounded(progress.step_efficiency(), 6),
            steps=commits.latest_step,
            steps_lost=commits.steps_lost,
            step_secs=_rounded(progress.step_secs, 6),
            startup_secs=round(commits.times[0] - origin, 3) if commits.times else None,
            duration_secs=round(self._last_at - origin, 3),
            stall_secs=_rounded(progress.total_stall(), 3),
            incidents=incidents,
            heals=describe_heals(self._transfers, origin),
            left_behind=anomalies.absences(),
            left_early=anomalies.early_exits(),
            stragglers=stragglers,
            spikes=spikes,
            pauses=anomalies.pauses(progress),
            hosts=tally_hosts(incidents, stragglers, spikes, ledger),
            suspect_hosts=suspect_hosts(ledger, incidents, stragglers, origin),
            spares=self._pool.describe(self._last_at),
            curves=self._curves.by_name(),
            faults=figures_by_fault(ledger.faults.values(), incidents),
            undelivered_faults=undelivered(ledger.faults.values(), outages, origin),
            paths=self._paths.counts(),
            versions={name: ", ".join(sorted(seen)) for name, seen in self._versions.items()},
            hooks=sorted(self._hooks),
            warnings=self._warnings(),
            timeline=self._timeline(outages, progress),
        )

    def _warnings(self) -> list[str]:
        hosts = () if shares_one_machine(self._header.scheduler) else self._ledger.shared_hosts
        shared = [_SHARED_HOST.format(host) for host in sorted(hosts)]
        changes = self._changes[-_MAX_CODE_CHANGES:]
        others = [*self._broken_checks.values(), *self._false_counts.values(), *changes]
        return [*shared, *sorted(self._lost_guarantees), *others]

    def _timeline(self, outages: list[Outage], progress: Progress) -> Timeline:
        origin, spans = self._header.at, self._spans(outages)
        stuck_until = max((o.end for o in outages if o.result != "recovered"), default=None)
        return Timeline(
            [Span(g, doing, a - origin, b - origin) for g, doing, a, b in spans if b > a],
            [(at - origin, step, count) for at, step, count in progress.sample(stuck_until)],
            [(at - origin, count) for at, count in self._requested],
        )

    def _stall(self, outage: Outage, progress: Progress) -> float | None:
        # Without a later commit the last gap is still open, and any figure would be too low.
        over = outage.result == "recovered" or any(t > outage.end for t in self._commits.times[-1:])
        return progress.stall(outage.window) if over else None

    def _spans(self, outages: list[Outage]) -> Iterator[Span]:
        if any(outage.group is None for outage in outages):
            yield Span(None, "up", self._header.at, self._last_at)
        for group, lives in self._ledger.lives.items():
            for life in lives:
                if life.started_at is not None:
                    end = life.stop.at if life.stop else self._last_at
                    up_at = life.ready_at if group == ev.LIGHTHOUSE else life.held_at
                    up_at = end if up_at is None else up_at
                    yield Span(group, "starting", life.started_at, up_at)
                    yield Span(group, "up", up_at, end)
                    for lag in life.lags:
                        yield Span(group, "disturbed", lag.left.at, lag.back_at or end)
        for outage in outages:
            for phase, start, end in outage.spans:
                yield Span(outage.group, phase if outage.restarted else "disturbed", start, end)


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)
