"""`ftjobs simulate`."""

from typing import Any

import click

from ftjobs.cli._options import POSITIVE, run_argument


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
@click.option(
    "--queue-secs", type=POSITIVE, help="A group's wait for a job. Each failure then takes a node."
)
@click.option("--spare-queue-secs", type=POSITIVE, help="One node's wait. Default: --queue-secs.")
@click.option(
    "--spare-nodes", type=click.IntRange(min=0), default=0, metavar="K", help="Default: 0."
)
@click.option(
    "--nodes", type=click.IntRange(min=1), metavar="N", help="Per group. Default: the run's."
)
@click.option("--duration-secs", type=POSITIVE, help="Default: 300 times the MTBF.")
@click.option("--seed", type=int, default=0, help="For the failures' times and targets.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def simulate(run: str | None, as_json: bool, **given: Any) -> None:
    """Predict goodput at a size and MTBF that you cannot afford to try.

    Failures cost what they cost in RUN. With --step-secs and --phase, no run is needed.
    """
    from ftjobs import api

    self_contained = run is None and given["step_secs"] and given["phases"]
    prediction = api.simulate(None if self_contained else api.Run(run), **given)
    click.echo(prediction.model_dump_json(indent=2) if as_json else prediction.as_text())
