"""Limits on a report's figures, so that a kill loop can gate a CI job."""

from collections.abc import Callable

from ftjobs.report.model import Incident, Report
from ftjobs.report.progress import MIN_STEP_SAMPLES
from ftjobs.report.wording import target

_NO_STEP_TIME = f"fewer than {MIN_STEP_SAMPLES} steps were timed"


def missed(
    report: Report,
    *,
    min_goodput: float | None = None,
    min_step_efficiency: float | None = None,
    max_stall_secs: float | None = None,
    max_recovery_secs: float | None = None,
) -> list[str]:
    """One sentence for each threshold that was missed. What was not measured misses."""
    sentences = [
        _below("Goodput", report.goodput, min_goodput, _NO_STEP_TIME),
        _below("Step efficiency", report.step_efficiency, min_step_efficiency, "no step was tried"),
        _above("stall", report, lambda incident: incident.stall_secs, max_stall_secs),
        _above("recovery", report, lambda incident: incident.total_secs, max_recovery_secs),
    ]
    return [sentence for sentence in sentences if sentence]


def _below(name: str, value: float | None, minimum: float | None, why_unknown: str) -> str | None:
    if minimum is None:
        return None
    if value is None:
        return f"{name} must be at least {minimum:g}, but is unknown: {why_unknown}."
    return None if value >= minimum else f"{name} is {value:g}, below the minimum of {minimum:g}."


def _above(
    name: str, report: Report, secs_of: Callable[[Incident], float | None], maximum: float | None
) -> str | None:
    if maximum is None or not report.incidents:
        return None
    longest = max(report.incidents, key=lambda incident: secs_of(incident) or 0)
    secs = secs_of(longest)
    if secs is not None and not secs <= maximum:  # so that NaN is never met
        return f"The {name} of {_label(longest)} is {secs:g} s, above the maximum of {maximum:g} s."
    for incident in report.incidents:
        if incident.unfinished:
            problem = "is unfinished"
        elif secs_of(incident) is not None:
            continue
        elif incident.recovered:
            problem = f"has no such figure: {_NO_STEP_TIME}"
        else:
            problem = "was not recovered from"
        return f"Every {name} must be at most {maximum:g} s, but {_label(incident)} {problem}."
    return None


def _label(incident: Incident) -> str:
    return f"incident {incident.number} ({target(incident.group)})"
