"""The report as plain text, short enough to close a run with."""

from collections import Counter

from ftjobs.model.terminal import printable
from ftjobs.report import wording
from ftjobs.report.model import Incident, Percentiles, Report
from ftjobs.report.wording import counted, duration, percent

_MAX_INCIDENTS = 12
_MAX_ANOMALIES = 5
_MAX_HOSTS = 8
_MAX_OTHER_ERRORS = 4
_MAX_MISSED_REASONS = 5
_LOG_LINES = 3
_LINE_WIDTH = 180


def render_text(report: Report) -> str:
    verdict = f"Verdict: {report.verdict.result.upper()}: {report.verdict.reason}"
    warnings = [f"Warning: {warning}" for warning in report.warnings]
    sections = [
        _failure(report),
        _summary(report),
        _table(wording.comparison(report)),
        _incidents(report),
        wording.anomalies(report, _MAX_ANOMALIES),
        _hosts(report),
        _faults(report),
        wording.paths(report),
        warnings,
        [verdict],
        _suspect_hosts(report),
    ]
    return "\n\n".join(
        "\n".join(printable(line, keep="") for line in lines) for lines in sections if lines
    )


def _failure(report: Report) -> list[str]:
    if report.outcome != "failed":
        return []
    last_lines = wording.log_lines(report.outcome_log_tail)[-_LOG_LINES:]
    headline = f"THE RUN FAILED: {report.outcome_message}"
    return [headline, *(f"    | {line}"[:_LINE_WIDTH] for line in last_lines)]


def _summary(report: Report) -> list[str]:
    is_news = report.outcome_message and report.outcome != "failed"
    message = f": {report.outcome_message}" if is_news else ""
    note = wording.goodput_note(report)
    steps = f"{report.steps:,}"
    if report.step_secs is not None:
        steps += f", {duration(report.step_secs)} each"
    if report.steps_lost:
        steps += f", {report.steps_lost:,} lost to rollbacks"
    incidents = wording.incident_tally(report)
    if report.incidents and report.stall_secs is not None:
        incidents += f"; training stalled for {duration(report.stall_secs)}"
    rows = [
        ["goodput", percent(report.goodput) + (f" ({note})" if note else "")],
        ["step efficiency", percent(report.step_efficiency)],
        ["steps", steps],
        ["start-up", duration(report.startup_secs)],
        ["incidents", incidents],
        *([["heals", wording.heal_tally(report)]] if report.heals else []),
        *([["spares", wording.spare_tally(report.spares)]] if report.spares else []),
        ["software", wording.software(report)],
    ]
    title = (
        f"Run {report.run_id} ({counted(report.replica_count, 'group')}, {report.scheduler}, "
        f"{duration(report.duration_secs)}) {report.outcome or 'has not ended'}{message}"
    )
    return [title, *("  " + line for line in _table(rows))]


def _incidents(report: Report) -> list[str]:
    shown = wording.worst(report.incidents, _MAX_INCIDENTS)
    if not shown:
        return []
    columns = ["#", "at", "target", "fault", "cause", "stall", "recovery", "where", "time"]
    header, *rows = _table([columns, *map(_row, shown)])
    lines = [header]
    for incident, row in zip(shown, rows, strict=True):
        lines += [row, *(f"    {note}"[:_LINE_WIDTH] for note in _notes(incident, report))]
    if hidden := len(report.incidents) - len(shown):
        lines.append(f"These are the worst; --json has the other {hidden:,}.")
    return lines


def _row(incident: Incident) -> list[str]:
    when = [str(incident.number), duration(incident.at_secs)]
    what = [wording.target(incident.group), incident.fault or "-", wording.cause(incident)]
    cost = [duration(incident.stall_secs), wording.recovery(incident)]
    return [*when, *what, *cost, wording.place(incident) or "-", wording.clock(incident)]


def _notes(incident: Incident, report: Report) -> list[str]:
    notes = []
    if incident.restarted:
        phases = [f"{phase} {secs:.2f}" for phase, secs in incident.phases if secs is not None]
        notes += [", ".join(phases) + " s"] if phases else []
    if heals := wording.heals_during(incident, report):
        notes.append("healed " + "; then ".join(map(wording.transfer, heals)))
    if incident.steps_lost:
        notes.append(f"the rollback lost {counted(incident.steps_lost, 'step')}")
    if incident.setbacks:
        counts = Counter(setback.fault or setback.cause for setback in incident.setbacks)
        notes.append("setbacks: " + ", ".join(f"{n} {name}" for name, n in counts.items()))
    # An injected fault that was recovered from needs no explaining.
    if not (incident.fault and incident.recovered) or incident.cause == "diverged":
        notes += [incident.detail] if incident.detail else []
        notes += [f"| {line}" for line in wording.log_lines(incident.log_tail)[-_LOG_LINES:]]
    # A later failure in the same outage may have an error of its own.
    others = {
        (each.error or each.detail): each
        for each in incident.setbacks
        if not each.fault and (each.error or each.detail) != (incident.error or incident.detail)
    }
    for what, each in list(others.items())[-_MAX_OTHER_ERRORS:]:
        where = f", {wording.place(each)}" if each.host else ""
        notes.append(f"then at {duration(each.at_secs)}{where}: {what or each.cause}")
    return notes


def _hosts(report: Report) -> list[str]:
    """It is left out unless some host had trouble of its own more than once."""
    hosts = [host for host in report.hosts[:_MAX_HOSTS] if host.troubles]
    if not hosts or sum(hosts[0].troubles.values()) < 2:
        return []
    rows = [[h.host, wording.listed("group", h.groups), wording.troubles(h)] for h in hosts]
    return _table([["host", "ran", "troubles that were not injected"], *rows])


def _suspect_hosts(report: Report) -> list[str]:
    lines = ["Hosts to hand to the administrators:"] if report.suspect_hosts else []
    for host in report.suspect_hosts[:_MAX_HOSTS]:
        lines.append(f"  {host.host}, with {counted(host.count, 'finding')}")
        lines += [f"    {wording.clock(each)}  {each.detail}" for each in host.evidence]
    if hidden := len(report.suspect_hosts[_MAX_HOSTS:]):
        lines.append(f"--json has the other {hidden:,}.")
    return lines


def _faults(report: Report) -> list[str]:
    lines = []
    # With one fault of each kind, the percentiles would only repeat the incidents.
    repeated = any(figures.injected > 1 for figures in report.faults.values())
    if repeated or (report.faults and len(report.incidents) > _MAX_INCIDENTS):
        rows = [["fault", "recovered", "stall p50 / p90 / max", "recovery p50 / p90 / max"]]
        for kind, each in report.faults.items():
            share = f"{each.recovered} of {each.delivered}"
            rows.append([kind, share, _spread(each.stall_secs), _spread(each.total_secs)])
        lines = _table(rows)
    missed = Counter((fault.fault, fault.reason) for fault in report.undelivered_faults)
    for (kind, reason), count in missed.most_common(_MAX_MISSED_REASONS):
        lines.append(f"Not delivered: {count} {kind}: {reason}"[:_LINE_WIDTH])
    if len(missed) > _MAX_MISSED_REASONS:
        lines.append(f"--json has all {len(report.undelivered_faults):,} undelivered faults.")
    return lines


def _spread(secs: Percentiles | None) -> str:
    return f"{secs.p50:.2f} / {secs.p90:.2f} / {secs.max:.2f} s" if secs else "n/a"


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
