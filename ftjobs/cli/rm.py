"""`ftjobs rm`."""

import time

import click

from ftjobs.cli._options import complete_run
from ftjobs.model.errors import FtjobsError, UsageError


@click.command()
@click.argument("names", nargs=-1, metavar="[RUN]...", shell_complete=complete_run)
@click.option(
    "--older-than-days",
    type=click.FloatRange(min=0),
    metavar="N",
    help="Every run that ended more than N days ago.",
)
@click.option("--checkpoints", is_flag=True, help="Those inside the runs' directories too.")
def rm(names: tuple[str, ...], older_than_days: float | None, checkpoints: bool) -> None:
    """Delete ended runs' histories, logs and snapshots. Checkpoints stay."""
    from ftjobs import api

    if bool(names) == (older_than_days is not None):
        raise UsageError("name the runs to remove, or give --older-than-days")
    chosen = [api.Run(name) for name in names]
    for run in api.runs() if older_than_days is not None else ():
        try:
            status = run.status()
        except FtjobsError as error:
            click.echo(f"warning: {error}", err=True)
            continue
        if status.ended_at and time.time() - status.ended_at > (older_than_days or 0) * 86400:
            chosen.append(run)
    kept = api.remove(*chosen, checkpoints=checkpoints)
    for run in chosen:
        click.echo(f"removed {run.id}")
    for directory in kept:
        click.echo(f"kept the checkpoints in {directory}")
