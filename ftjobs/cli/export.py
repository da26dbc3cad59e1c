"""`ftjobs export`."""

from pathlib import Path

import click

from ftjobs.cli import api
from ftjobs.cli._options import open_latest_run


@click.command()
@open_latest_run
@click.option(
    "--to", type=click.Path(path_type=Path), required=True, metavar="FILE", help="To write."
)
def export(run: "api.Run", to: Path) -> None:
    """Write a run's latest saved state for `torch.load`, with shards made whole."""
    click.echo(f"wrote step {run.export(to)} of {run.id} to {to}")
