"""`ftjobs report` and `ftjobs simulate`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ftjobs.cli.options import POSITIVE, run_argument
from ftjobs.errors import EXIT_DIVERGED, EXIT_FAILED, UsageError


@click.command()
@run_argument
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a page.")
@click.option("--min-goodput", type=POSITIVE, help="Exit 1 below this.")
@click.option("--min-step-efficiency", type=POSITIVE, help="Exit 1 below this.")
@click.option("--max-stall-secs", type=POSITIVE, help="Exit 1 if an incident stalled longer.")
@click.option("--max-recovery-secs", type=POSITIVE, help="Exit 1 if a recovery took longer.")
def report(run: str | None, as_json: bool, html: Path | None, **limits: float | None) -> int:
    """Say what each failure cost and whether the model stayed correct. Exit 4 if it did not."""
    from ftjobs.api import Run
    from ftjobs.report import text, thresholds

    figures = Run(run).report()
    click.echo(figures.model_dump_json(indent=2) if as_json else text.render_text(figures))
    if html:
        from ftjobs.report.page import render_page

        try:
            html.write_text(render_page(figures), encoding="utf-8")
        except OSError as error:
            raise UsageError(f"--html: cannot write {html}: {error.strerror}") from None
    missed = thresholds.missed(figures, **limits)
    for sentence in missed:
        click.echo(sentence, err=True)
    return EXIT_DIVERGED if figures.verdict.result == "fail" else EXIT_FAILED if missed else 0


@click.command()
@run_argument
@click.option(
    "--mtbf-secs", type=POSITIVE, required=True, help="Between failures, over the whole job."
)
@click.option(
    "--replica-count", type=click.IntRange(min=1), metavar="N", help="Default: the run's."
)
@click.option(
    "--min-replicas", type=click.IntRange(min=1), default=1, metavar="N", help="Default: 1."
)
@click.option("--step-secs", type=POSITIVE, help="Default: the run's.")
@click.option(
    "--phase",
    "phases",
    multiple=True,
    metavar="NAME=SECS",
    help="stall, detect, teardown, schedule, start, join or heal. Default: the run's, or 0.",
)
@click.option(
    "--checkpoint-secs", type=POSITIVE, default=30, show_default=True, help="To write one."
)
@click.option("--checkpoint-interval-secs", type=POSITIVE, help="Default: the best for this MTBF.")
@click.option(
    "--restart-secs", type=POSITIVE, help="Of the whole job. Default: the run's start-up."
)
@click.option("--duration-secs", type=POSITIVE, help="Default: 300 times the MTBF.")
@click.option("--seed", type=int, default=0, help="For the failures' times and targets.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def simulate(run: str | None, as_json: bool, **given: Any) -> None:
    """Predict goodput at a size and MTBF that you cannot afford to try.

    Failures cost what they cost in RUN. With --step-secs and --phase, no run is needed.
    """
    from ftjobs.api import Run
    from ftjobs.cli.prediction import predict

    self_contained = run is None and given["step_secs"] and given["phases"]
    prediction = predict(None if self_contained else Run(run).report(), **given)
    click.echo(prediction.model_dump_json(indent=2) if as_json else prediction.as_text())
