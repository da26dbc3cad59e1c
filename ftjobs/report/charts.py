"""The page's charts, as inline SVG. No text from the run goes into them, only ftjobs' own words."""

import io
import math
from collections import defaultdict
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator

from ftjobs.model.events import LIGHTHOUSE
from ftjobs.report import wording
from ftjobs.report.model import PHASES, Activity, Curve, Incident, Report

COLOURS: dict[Activity, str] = {
    "up": "#cfe8dc",
    "starting": "#dfe3ea",
    "disturbed": "#8d99ae",
    "detect": "#d1495b",
    "teardown": "#f08a4b",
    "schedule": "#f2c14e",
    "start": "#5aa9e6",
    "join": "#3a5fcd",
    "heal": "#8e5bd0",
}
_INK, _MUTED, _RULE, _LINE = "#1b2430", "#5d6877", "#e4e7ec", "#17795e"
_WIDTH = 11.0
_MAX_NAMED_LANES = 32
_MAX_NAMED_MARKS = 24
# Beyond this many shapes, an embedded bitmap is smaller than the vectors.
_MAX_VECTOR_SHAPES = 1500


def timeline(report: Report) -> str:
    """Lanes, steps and contributing groups on one time axis."""
    groups = {span.group for span in report.timeline.spans} | {i.group for i in report.incidents}
    groups.update(range(report.replica_count))
    lanes = sorted(groups, key=lambda group: LIGHTHOUSE - 1 if group is None else group)
    heights = [min(0.42 * len(lanes) + 0.2, 5.0), 1.25, 1.0]
    figure = Figure(figsize=(_WIDTH, sum(heights) + 0.7), layout="constrained")
    top, middle, bottom = figure.subplots(3, sharex=True, height_ratios=heights)
    _draw_lanes(top, report, lanes)
    _draw_progress(middle, bottom, report)
    for axes in (top, middle, bottom):
        _tidy(axes)
    bottom.set_xlim(0, max(report.duration_secs, 1))
    _label_time(bottom, report.duration_secs)
    return _svg(figure, "timeline")


def recoveries(incidents: list[Incident]) -> str:
    """One bar for each incident, split into the phases that finished."""
    figure = Figure(figsize=(_WIDTH, 0.3 * len(incidents) + 0.55), layout="constrained")
    axes = figure.subplots()
    longest = 0.001
    for row, incident in enumerate(incidents):
        left = 0.0
        for phase in PHASES:
            if secs := getattr(incident.phases, phase):
                colour = COLOURS[phase if incident.restarted else "disturbed"]
                axes.barh(row, secs, left=left, height=0.62, color=colour, linewidth=0)
                left += secs
        longest = max(longest, left)
        colour = _INK if incident.recovered else COLOURS["detect"]
        _write(axes, wording.recovery(incident), left, row, va="center", fontsize=9, color=colour)
    axes.set_yticks(range(len(incidents)), [_title(incident) for incident in incidents])
    axes.set(ylim=(len(incidents) - 0.5, -0.5), xlim=(0, longest * 1.12))
    _tidy(axes)
    _label_time(axes, longest)
    return _svg(figure, "recoveries")


def curves(report: Report) -> dict[str, str]:
    """A chart for each curve, by step, over that of the run that this one is compared with."""
    theirs = report.against.curves if report.against else {}
    names = dict.fromkeys([*report.curves, *theirs])
    return {
        name: _svg(_draw_curve(report, report.curves.get(name, []), theirs.get(name, [])), f"c{i}")
        for i, name in enumerate(names)
    }


def _draw_curve(report: Report, ours: Curve, theirs: Curve) -> Figure:
    figure = Figure(figsize=(_WIDTH, 2.4), layout="constrained")
    axes = figure.subplots()
    for curve, colour in ((theirs, COLOURS["disturbed"]), (ours, _LINE)):
        # matplotlib cannot scale an axis near the largest float.
        values = [math.nan if v is None else max(-1e300, min(v, 1e300)) for _, v in curve]
        dots = "." if len(curve) < 100 else ""
        axes.plot([step for step, _ in curve], values, color=colour, linewidth=1.3, marker=dots)
    along_the_top = axes.get_xaxis_transform()
    marks = [
        ("v", _INK, {each.step for each in report.incidents if each.fault}),
        ("X", COLOURS["detect"], {each.step for each in report.incidents if not each.fault}),
        ("s", COLOURS["teardown"], {step for step, value in ours if value is None}),
    ]
    for marker, colour, steps in marks:
        style: dict[str, Any] = {"color": colour, "transform": along_the_top}
        style["rasterized"] = len(steps) > 300
        axes.plot(sorted(steps), [1] * len(steps), marker, markersize=5, clip_on=False, **style)
        if len(steps) <= 100:
            axes.vlines(sorted(steps), 0, 1, linewidth=0.6, alpha=0.35, **style)
    axes.set_xlim(0, max([1, report.steps, *(step for step, _ in theirs[-1:])]))
    axes.xaxis.set_major_locator(MaxNLocator(10, integer=True))
    axes.set_xlabel("step", color=_MUTED, fontsize=9)
    _tidy(axes)
    axes.grid(axis="x", visible=False)
    axes.grid(axis="y", color=_RULE, linewidth=0.7)
    return figure


def _title(incident: Incident) -> str:
    who, what = wording.target(incident.group), incident.fault or incident.cause
    return f"#{incident.number} {who}" + ("" if what == who else f", {what}")


def _draw_lanes(axes: Axes, report: Report, lanes: list[int | None]) -> None:
    row_of = {group: row for row, group in enumerate(lanes)}
    named = len(lanes) <= _MAX_NAMED_LANES
    half = 0.24 if named else 0.5
    boxes = defaultdict(list)
    for group, activity, start, end in report.timeline.spans:
        low, high = row_of[group] - half, row_of[group] + half
        boxes[activity].append([(start, low), (end, low), (end, high), (start, high)])
    crowded = len(report.timeline.spans) > _MAX_VECTOR_SHAPES
    for activity, colour in COLOURS.items():
        shapes = PolyCollection(
            boxes[activity], facecolors=colour, linewidths=0, antialiaseds=named, rasterized=crowded
        )
        axes.add_collection(shapes)

    hits = [(hit, row_of[each.group] - half) for each in report.incidents for hit in each.hits]
    marks = [(hit.at_secs, edge, hit.fault, hit.fault or hit.cause) for hit, edge in hits]
    few = len(marks) <= _MAX_NAMED_MARKS
    for injected, marker, colour in ((True, "v", _INK), (False, "X", COLOURS["detect"])):
        chosen = [(at, row) for at, row, fault, _ in marks if bool(fault) == injected]
        axes.scatter(
            [at for at, _ in chosen],
            [row for _, row in chosen],
            s=42 if few else 18 if len(marks) < 300 else 5,
            marker=marker,
            color=colour,
            linewidths=0,
            zorder=3,
            clip_on=False,
            rasterized=len(marks) > _MAX_VECTOR_SHAPES,
        )
    if few and len(lanes) <= _MAX_NAMED_LANES // 2:
        _name_marks(axes, [(at, row, name) for at, row, _, name in marks], report.duration_secs)

    if named:
        axes.set_yticks(range(len(lanes)), [wording.target(group) for group in lanes])
    else:
        round_numbers = MaxNLocator(10, integer=True).tick_values(0, lanes[-1] or 0)
        ticks = [int(group) for group in round_numbers if group in row_of]
        axes.set_yticks([row_of[g] for g in ticks], [wording.target(g) for g in ticks])
    axes.set_ylim(len(lanes) - 0.5, -0.8)


def _name_marks(axes: Axes, marks: list[tuple[float, float, str]], duration: float) -> None:
    """Name each mark, unless the name would run into its neighbour's or off the chart."""
    taken_until: dict[float, float] = {}
    for at, row, name in sorted(marks):
        end = at + duration * 0.0075 * (len(name) + 1)
        if at >= taken_until.get(row, 0) and end <= duration:
            taken_until[row] = end
            _write(axes, name, at, row, va="bottom", fontsize=8, color=_INK)


def _write(axes: Axes, text: str, x: float, y: float, **style: Any) -> None:
    axes.annotate(text, (x, y), xytext=(5, 0), textcoords="offset points", **style)


def _draw_progress(steps: Axes, groups: Axes, report: Report) -> None:
    commits, requested = report.timeline.commits, report.timeline.requested_groups
    times = [at for at, _, _ in commits]
    steps.step(times, [step for _, step, _ in commits], where="post", color=_LINE, linewidth=1.5)
    steps.set_ylabel("step", color=_MUTED, fontsize=9)
    steps.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    steps.yaxis.set_major_formatter(EngFormatter(sep=""))

    counts = [count for _, _, count in commits]
    groups.fill_between(times, counts, step="post", color=COLOURS["up"], linewidth=0)
    groups.step(times, counts, where="post", color=_LINE, linewidth=1.2)
    wanted = [count for _, count in requested] + [report.replica_count]
    changes = [at for at, _ in requested] + [report.duration_secs]
    groups.step(changes, wanted, where="post", color=_MUTED, linewidth=0.8, linestyle=(0, (4, 3)))
    groups.set_ylabel("participants", color=_MUTED, fontsize=9)
    # In a large run the loss of one group is invisible on an axis that starts at 0.
    high = max(1, *wanted, *counts)
    low = max(0, min(counts, default=0) - 1) if high > _MAX_NAMED_LANES else 0
    groups.set_ylim(low, high + (high - low) * 0.12)
    groups.set_yticks(sorted({low, (low + high) // 2, high}))


def _label_time(axes: Axes, longest: float) -> None:
    unit, secs = ("s", 1) if longest < 600 else ("min", 60) if longest < 14400 else ("h", 3600)
    low, high = axes.get_xlim()
    ticks = MaxNLocator(10, steps=[1, 2, 5, 10]).tick_values(low / secs, high / secs)
    axes.set_xticks([tick * secs for tick in ticks if tick * secs <= high])
    axes.xaxis.set_major_formatter(FuncFormatter(lambda at, _: f"{at / secs:g} {unit}"))


def _tidy(axes: Axes) -> None:
    for side, spine in axes.spines.items():
        spine.set(visible=side == "bottom", color=_RULE)
    axes.tick_params(length=0, labelsize=9, labelcolor=_MUTED, pad=5)
    axes.grid(axis="x", color=_RULE, linewidth=0.7)
    axes.set_axisbelow(True)


def _svg(figure: Figure, name: str) -> str:
    out = io.StringIO()
    # Text stays text, and the salt makes ids repeatable, yet different between the charts.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": name, "svg.image_inline": True}):
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(out, format="svg", dpi=130, transparent=True, metadata=metadata)
    svg = out.getvalue()
    return svg[svg.index("<svg") :]
