"""The numbers that the workers printed, by step, and how they compare with another run's."""

import statistics
from collections import defaultdict

from ftjobs.model.events import CurvesRead
from ftjobs.report.model import Against, Curve, CurveGap, Report


class Curves:
    def __init__(self) -> None:
        self._points: defaultdict[str, dict[int, float | None]] = defaultdict(dict)

    def add(self, event: CurvesRead) -> None:
        for name, value in event.values.items():
            self._points[name][event.step] = value

    def roll_back(self, step: int) -> None:
        for name, points in self._points.items():
            self._points[name] = {at: value for at, value in points.items() if at <= step}

    def by_name(self) -> dict[str, Curve]:
        return {name: sorted(points.items()) for name, points in self._points.items() if points}


def compare(report: Report, other: Report) -> Against:
    shared = (name for name in report.curves if name in other.curves)
    gaps = {name: _gap(report.curves[name], other.curves[name]) for name in shared}
    return Against(
        run_id=other.run_id,
        steps=other.steps,
        step_secs=other.step_secs,
        goodput=other.goodput,
        incidents=len(other.incidents),
        curves=other.curves,
        gaps={name: gap for name, gap in gaps.items() if gap},
    )


def _gap(ours: Curve, theirs: Curve) -> CurveGap | None:
    """Over the last tenth of the shared steps, or as much more as it takes to hold both curves."""
    last = min(ours[-1][0], theirs[-1][0])
    latest = [max((step for step, _ in each if step <= last), default=0) for each in (ours, theirs)]
    if not all(latest):
        return None
    first = min(last - last // 10, *latest)

    def mean(curve: Curve) -> float | None:
        values = [value for step, value in curve if first <= step <= last]
        finite = [value for value in values if value is not None]
        return statistics.mean(finite) if len(finite) == len(values) else None

    return CurveGap(first_step=first, last_step=last, mean=mean(ours), against_mean=mean(theirs))
