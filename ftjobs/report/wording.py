"""Words and number formats that the text, the page and the verdict have in common."""

import math
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from rich import filesize

from ftjobs.model.events import group_label
from ftjobs.model.terminal import printable
from ftjobs.report import model

_Anomaly = TypeVar(
    "_Anomaly",
    model.Absence,
    model.EarlyExit,
    model.Pause,
    model.Spike,
    model.Straggler,
    model.Swap,
)
_MAX_LISTED = 8


def log_lines(log_tail: str) -> list[str]:
    lines = re.split(r"\r*\n", log_tail) if log_tail else []
    return [printable(line.expandtabs()) for line in lines]


def target(group: int | None) -> str:
    return "runner" if group is None else group_label(group)


def counted(count: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith("ry") else noun + "s"
    return f"{count:,} {noun if count == 1 else plural}"


def listed(noun: str, numbers: Sequence[int]) -> str:
    names = [str(number) for number in numbers[:_MAX_LISTED]]
    names += [f"{len(numbers) - _MAX_LISTED:,} more"] if numbers[_MAX_LISTED:] else []
    return f"{noun}s {', '.join(names[:-1])} and {names[-1]}" if names[1:] else f"{noun} {names[0]}"


def place(where: model.Setback | model.Spike | model.Straggler) -> str:
    rank = "" if where.rank is None else f"rank {where.rank}"
    return " on ".join(filter(None, [rank, where.host]))


def clock(when: model.Incident | model.Evidence) -> str:
    """In the reader's time zone."""
    return f"{when.time.astimezone():%Y-%m-%d %H:%M:%S %Z}" if when.time else ""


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


def transfer(heal: model.Heal) -> str:
    return f"{size(heal.bytes)} in {duration(heal.secs)}, {size(heal.bytes_per_sec)}/s"


def heals_during(incident: model.Incident, report: model.Report) -> list[model.Heal]:
    end = incident.at_secs + (math.inf if incident.total_secs is None else incident.total_secs)
    own = (heal for heal in report.heals if heal.group == incident.group)
    return [heal for heal in own if incident.at_secs <= heal.at_secs <= end]


def paths(report: model.Report) -> list[str]:
    taken = ", ".join(f"{name} ({count:,})" for name, count in report.paths.items() if count)
    never = ", ".join(name for name, count in report.paths.items() if not count)
    return [f"Recovery paths taken: {taken or 'none'}", *[f"Never taken: {never}"] * bool(never)]


def heal_tally(report: model.Report) -> str:
    median = sorted(report.heals, key=lambda heal: heal.secs)[(len(report.heals) - 1) // 2]
    return f"{len(report.heals):,}; the median took {transfer(median)}"


def spare_tally(spares: model.Spares) -> str:
    text = f"{spares.wanted:,}, idle for {duration(spares.idle_node_secs)} of node time; "
    if not spares.swaps:
        return text + "none was needed"
    saved = duration(spares.saved_node_secs)
    return text + f"{counted(len(spares.swaps), 'swap')} saved about {saved} of node time"


def goodput_note(report: model.Report) -> str:
    if report.goodput_confidence in (None, "high"):
        return ""
    return f"{report.goodput_confidence} confidence: a healthy step is {report.goodput_evidence}"


def anomalies(report: model.Report, limit: int) -> list[str]:
    """The worst of each kind, in order of time."""

    def lines(
        found: list[_Anomaly], size: Callable[[_Anomaly], float], say: Callable[[_Anomaly], str]
    ) -> list[str]:
        largest: list[_Anomaly] = sorted(found, key=size, reverse=True)[:limit]
        more: list[str] = [f"The JSON report has all {len(found):,} times."]
        return [*(say(each) for each in found if each in largest), *(more if found[limit:] else [])]

    return [
        *lines(report.left_early, lambda each: -each.step, _early_exit),
        *lines(report.stragglers, lambda each: each.cost_secs or 0, _straggler),
        *lines(report.spikes, lambda each: each.ratio, _spike),
        *lines(report.pauses, lambda each: each.secs, _pause),
        *lines(report.left_behind, lambda each: each.secs, _absence),
        *lines(report.spares.swaps if report.spares else [], lambda each: each.at_secs, _swap),
    ]


def troubles(host: model.Host) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in host.troubles.items()) or "none"


def comparison(report: model.Report) -> list[list[str]]:
    """A table of this run beside the one that it is compared with."""
    if not (other := report.against):
        return []

    def number(value: float | None) -> str:
        return "not finite" if value is None else f"{value:.5g}"

    def change(ours: float | None, theirs: float | None) -> str:
        return f"{(ours - theirs) / abs(theirs):+.1%}" if ours is not None and theirs else ""

    figures: list[tuple[str, float | None, float | None, Callable[[float | None], str]]] = [
        ("goodput", report.goodput, other.goodput, percent),
        ("healthy step", report.step_secs, other.step_secs, duration),
        *(
            (f"{name}, steps {g.first_step:,} to {g.last_step:,}", g.mean, g.against_mean, number)
            for name, g in other.gaps.items()
        ),
    ]
    return [
        ["", report.run_id, other.run_id, "difference"],
        ["steps", f"{report.steps:,}", f"{other.steps:,}", ""],
        ["incidents", f"{len(report.incidents):,}", f"{other.incidents:,}", ""],
        *([label, say(a), say(b), change(a, b)] for label, a, b, say in figures),
    ]


def _early_exit(exit: model.EarlyExit) -> str:
    return f"Left early: {target(exit.group)} exited with code 0 at step {exit.step:,}"


def _straggler(slow: model.Straggler) -> str:
    return (
        f"Straggler: {target(slow.group)}, {place(slow)}, was {slow.slowdown:.1f} times slower "
        f"than its peers for {duration(slow.secs)}, which cost the run {duration(slow.cost_secs)}"
    )


def _spike(spike: model.Spike) -> str:
    fate = "that try was dropped" if spike.dropped else "it was not blocked"
    return (
        f"Spike: {target(spike.group)}, {place(spike)}, had a gradient {spike.ratio:,.7g} times "
        f"its peers' in step {spike.step:,}; {fate}"
    )


def _pause(pause: model.Pause) -> str:
    return f"Pause: step {pause.step:,} came {duration(pause.secs)} late, with no incident"


def _absence(absence: model.Absence) -> str:
    return (
        f"Left behind: {target(absence.group)} at step {absence.step:,}, for "
        f"{duration(absence.secs)}{'' if absence.came_back else ', and it did not come back'}: "
        f"{absence.detail}"
    )


def _swap(swap: model.Swap) -> str:
    waited = f", after a wait of {duration(swap.waited_secs)}" if swap.waited_secs else ""
    return (
        f"Spare: at {duration(swap.at_secs)}, {swap.spare_host or 'one'} took the place of "
        f"{swap.host or f'node {swap.node}'} in {target(swap.group)} ({swap.cause}){waited}"
    )


def recovery(incident: model.Incident) -> str:
    if incident.recovered:
        return duration(incident.total_secs)
    return "unfinished" if incident.unfinished else "not recovered"


def cause(incident: model.Incident) -> str:
    if incident.cause != "fault":
        return f"{incident.cause} (planned)" if incident.planned else incident.cause
    if incident.group is None:
        return "killed"
    return "survived" if incident.recovered else "no restart"


def incident_tally(report: model.Report) -> str:
    recovered = sum(incident.recovered for incident in report.incidents)
    unfinished = sum(incident.unfinished for incident in report.incidents)
    counts = {
        "recovered": recovered,
        "unfinished": unfinished,
        "not recovered": len(report.incidents) - recovered - unfinished,
    }
    return ", ".join(f"{count:,} {label}" for label, count in counts.items() if count) or "none"


def software(report: model.Report) -> str:
    parts = [f"{package} {version}" for package, version in report.versions.items()]
    hooks = f"hooks: {', '.join(report.hooks) or 'none'}"
    return f"{', '.join(parts)}; {hooks}" if parts else hooks


def worst(incidents: list[model.Incident], limit: int) -> list[model.Incident]:
    """Picks the unrecovered incidents, then the unfinished, then the longest. Sorts by time."""
    ranked = sorted(incidents, key=lambda i: (i.recovered, i.unfinished, -(i.total_secs or 0)))
    return sorted(ranked[:limit], key=lambda incident: incident.number)
