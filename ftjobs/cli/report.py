"""`ftjobs report`."""

from pathlib import Path

import click

from ftjobs.cli._options import POSITIVE, run_argument
from ftjobs.model.errors import EXIT_DIVERGED, EXIT_FAILED


@click.command()
@run_argument
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a page.")
@click.option("--against", metavar="RUN", help="Compare curves, step time and goodput with it.")
@click.option("--min-goodput", type=POSITIVE, help="Exit 1 below this.")
@click.option("--min-step-efficiency", type=POSITIVE, help="Exit 1 below this.")
@click.option("--max-stall-secs", type=POSITIVE, help="Exit 1 if an incident stalled longer.")
@click.option("--max-recovery-secs", type=POSITIVE, help="Exit 1 if a recovery took longer.")
def report(
    run: str | None, as_json: bool, html: Path | None, against: str | None, **limits: float | None
) -> int:
    """Say what each failure cost and whether the model stayed correct. Exit 4 if it did not."""
    from ftjobs.api import Run
    from ftjobs.report import text, thresholds

    figures = Run(run).report(html, against=Run(against) if against else None)
    click.echo(figures.model_dump_json(indent=2) if as_json else text.render_text(figures))
    missed = thresholds.missed(figures, **limits)
    for sentence in missed:
        click.echo(sentence, err=True)
    return EXIT_DIVERGED if figures.verdict.result == "fail" else EXIT_FAILED if missed else 0
