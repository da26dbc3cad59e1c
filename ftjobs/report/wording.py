"""Words and number formats that the text, the page and the verdict have in common."""

import math
import re

from rich import filesize

from ftjobs.model.events import group_label
from ftjobs.model.terminal import printable
from ftjobs.report.model import Absence, Heal, Incident, Report


def log_lines(log_tail: str) -> list[str]:
    lines = re.split(r"\r*\n", log_tail) if log_tail else []
    return [printable(line.expandtabs()) for line in lines]


def target(group: int | None) -> str:
    return "runner" if group is None else group_label(group)


def counted(count: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith("ry") else noun + "s"
    return f"{count:,} {noun if count == 1 else plural}"


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def duration(secs: float | None) -> str:
    if secs is None:
        return "n/a"
    if 0 < secs < 0.1:
        return f"{secs * 1000:.0f} ms"
    if secs < 600:
        return f"{secs:.2f} s" if secs < 10 else f"{secs:.1f} s"
    return f"{secs / 60:.1f} min" if secs < 7200 else f"{secs / 3600:.1f} h"


def size(count: int | None) -> str:
    return "n/a" if count is None else filesize.decimal(count)


def transfer(heal: Heal) -> str:
    return f"{size(heal.bytes)} in {duration(heal.secs)}, {size(heal.bytes_per_sec)}/s"


def heals_during(incident: Incident, report: Report) -> list[Heal]:
    end = incident.at_secs + (math.inf if incident.total_secs is None else incident.total_secs)
    own = (heal for heal in report.heals if heal.group == incident.group)
    return [heal for heal in own if incident.at_secs <= heal.at_secs <= end]


def heal_tally(report: Report) -> str:
    median = sorted(report.heals, key=lambda heal: heal.secs)[(len(report.heals) - 1) // 2]
    return f"{len(report.heals):,}; the median took {transfer(median)}"


def absences(report: Report, limit: int) -> list[str]:
    """The longest, in order of time."""
    longest = sorted(report.left_behind, key=lambda absence: -absence.secs)[:limit]
    lines = list(map(_absence, sorted(longest, key=lambda absence: absence.at_secs)))
    if len(report.left_behind) > limit:
        lines.append(f"The JSON report has all {len(report.left_behind):,} times.")
    return lines


def _absence(absence: Absence) -> str:
    return (
        f"Left behind: {target(absence.group)} at step {absence.step:,}, for "
        f"{duration(absence.secs)}{'' if absence.came_back else ', and it did not come back'}: "
        f"{absence.detail}"
    )


def recovery(incident: Incident) -> str:
    if incident.recovered:
        return duration(incident.total_secs)
    return "unfinished" if incident.unfinished else "not recovered"


def cause(incident: Incident) -> str:
    if incident.cause != "fault":
        return f"{incident.cause} (planned)" if incident.planned else incident.cause
    if incident.group is None:
        return "killed"
    return "survived" if incident.recovered else "no restart"


def incident_tally(report: Report) -> str:
    recovered = sum(incident.recovered for incident in report.incidents)
    unfinished = sum(incident.unfinished for incident in report.incidents)
    counts = {
        "recovered": recovered,
        "unfinished": unfinished,
        "not recovered": len(report.incidents) - recovered - unfinished,
    }
    return ", ".join(f"{count:,} {label}" for label, count in counts.items() if count) or "none"


def software(report: Report) -> str:
    parts = [f"{package} {version}" for package, version in report.versions.items()]
    hooks = f"hooks: {', '.join(report.hooks) or 'none'}"
    return f"{', '.join(parts)}; {hooks}" if parts else hooks


def worst(incidents: list[Incident], limit: int) -> list[Incident]:
    """Picks the unrecovered incidents, then the unfinished, then the longest. Sorts by time."""
    ranked = sorted(incidents, key=lambda i: (i.recovered, i.unfinished, -(i.total_secs or 0)))
    return sorted(ranked[:limit], key=lambda incident: incident.number)
