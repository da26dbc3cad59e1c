"""The report as one HTML page that needs no network and runs no script."""

import inspect

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ftjobs.model.terminal import printable
from ftjobs.report import charts, wording
from ftjobs.report.incidents import percentiles
from ftjobs.report.model import PHASES, Report

_MAX_INCIDENTS = 30
_MAX_ANOMALIES = 20
_MAX_HOSTS = 30
_MAX_SETBACKS = 5
_MAX_UNDELIVERED = 20


def render_page(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader("ftjobs.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_harmless,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(inspect.getmembers(wording, inspect.isfunction))
    shown = wording.worst(report.incidents, _MAX_INCIDENTS)
    return environment.get_template("page.html.j2").render(
        report=report,
        incidents=shown,
        anomalies=wording.anomalies(report, _MAX_ANOMALIES),
        paths=wording.paths(report),
        hosts=report.hosts[:_MAX_HOSTS],
        suspects=report.suspect_hosts[:_MAX_HOSTS],
        comparison=wording.comparison(report),
        curve_charts={name: Markup(svg) for name, svg in charts.curves(report).items()},
        recovery_secs=percentiles(incident.total_secs for incident in report.incidents),
        timeline_chart=Markup(charts.timeline(report)),
        recoveries_chart=Markup(charts.recoveries(shown)) if shown else None,
        colours=charts.COLOURS,
        phases=PHASES,
        max_setbacks=_MAX_SETBACKS,
        max_undelivered=_MAX_UNDELIVERED,
    )


def _harmless(value: object) -> object:
    """Escaping handles markup, but not control characters or those that reorder text."""
    is_plain_text = isinstance(value, str) and not isinstance(value, Markup)
    return printable(str(value), keep="\n") if is_plain_text else value
