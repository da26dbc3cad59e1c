"""`ftjobs report`."""

from pathlib import Path

import click

from ftjobs.cli import api
from ftjobs.cli._options import json_option, open_latest_run, positive_option
from ftjobs.model.errors import EXIT_DIVERGED, EXIT_FAILED


@click.command()
@open_latest_run
@json_option()
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a page.")
@click.option("--against", metavar="RUN", help="Compare curves, step time and goodput with it.")
@positive_option("--min-goodput", help="Exit 1 below this.")
@positive_option("--min-step-efficiency", help="Exit 1 below this.")
@positive_option("--max-stall-secs", help="Exit 1 if an incident stalled longer.")
@positive_option("--max-recovery-secs", help="Exit 1 if a recovery took longer.")
def report(
    run: "api.Run", as_json: bool, html: Path | None, against: str | None, **limits: float | None
) -> int:
    """Say what each failure cost and whether the model stayed correct.

    It exits 4 if the verdict is a fail, and otherwise 1 if the run failed.
    """
    from ftjobs.report import text, thresholds

    figures = run.report(html, against=api.Run(against) if against else None)
    click.echo(figures.model_dump_json(indent=2) if as_json else text.render_text(figures))
    missed = thresholds.missed(figures, **limits)
    for sentence in missed:
        click.echo(sentence, err=True)
    if figures.verdict.result == "fail":
        return EXIT_DIVERGED
    return EXIT_FAILED if missed or figures.outcome == "failed" else 0
