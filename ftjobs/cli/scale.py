"""`ftjobs scale`."""

import click

from ftjobs.cli._options import run_argument


@click.command()
@run_argument
@click.option("--replica-count", type=int, required=True, help="The new number of groups.")
def scale(run: str | None, replica_count: int) -> None:
    """Add groups, or remove the highest-numbered ones, while training goes on."""
    from ftjobs.api import Run

    handle = Run(run)
    handle.scale(replica_count)
    click.echo(f"{handle.id}: scaling to {replica_count} group(s)")
