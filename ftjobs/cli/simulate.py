"""`ftjobs simulate`."""

from typing import Any

import click

from ftjobs.cli import api
from ftjobs.cli._options import (
    count_option,
    json_option,
    latest_run,
    number_option,
    positive_option,
    run_argument,
)


@click.command()
@run_argument()
@positive_option("--mtbf-secs", required=True, help="Between failures, over the whole job.")
@count_option("--replica-count", help="Default: the run's.")
@count_option("--min-replicas", default=1, help="Default: 1.")
@positive_option("--step-secs", help="Default: the run's.")
@click.option(
    "--phase",
    "phases",
    multiple=True,
    metavar="NAME=SECS",
    help="stall, detect, teardown, schedule, start, join or heal. Default: the run's, or 0.",
)
@positive_option("--checkpoint-secs", default=30, show_default=True, help="To write one.")
@positive_option("--checkpoint-interval-secs", help="Default: the best for this MTBF.")
@positive_option("--restart-secs", help="Of the whole job. Default: the run's start-up.")
@positive_option("--queue-secs", help="A group's wait for a job. Each failure then takes a node.")
@positive_option("--spare-queue-secs", help="One node's wait. Default: --queue-secs.")
@number_option("--spare-nodes", default=0, metavar="K", help="Default: 0.")
@count_option("--nodes", help="Per group. Default: the run's.")
@positive_option("--duration-secs", help="Default: 300 times the MTBF.")
@click.option("--seed", type=int, default=0, help="For the failures' times and targets.")
@json_option()
def simulate(run: str | None, as_json: bool, **given: Any) -> None:
    """Predict goodput at a size and MTBF that you cannot afford to try.

    Failures cost what they cost in RUN. With --step-secs and --phase, no run is needed.
    """

    self_contained = run is None and given["step_secs"] and given["phases"]
    prediction = api.simulate(None if self_contained else latest_run(run), **given)
    click.echo(prediction.model_dump_json(indent=2) if as_json else prediction.as_text())
