"""`ftjobs stop`."""

import click

from ftjobs.cli._options import run_argument


@click.command()
@run_argument
def stop(run: str | None) -> None:
    """End a run and all its jobs, even if its runner is dead."""
    from ftjobs.api import Run

    handle = Run(run)
    status = handle.stop()
    for warning in status.warnings:
        click.echo(f"warning: {warning}", err=True)
    click.echo(f"{handle.id}: {status.state}")
