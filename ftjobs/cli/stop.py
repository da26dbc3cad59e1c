"""`ftjobs stop`."""

import click

from ftjobs.cli._options import run_argument


@click.command()
@run_argument
def stop(run: str | None) -> None:
    """End a run and all its jobs, even if its runner is dead."""
    from ftjobs.api import Run

    handle = Run(run)
    if (status := handle.status()).step and not status.ended:
        advice = f"`ftjobs continue {handle.id}` goes on from the script's last checkpoint"
        click.echo(f"stopping at step {status.step}, whose state goes with it; {advice}", err=True)
    status = handle.stop()
    for warning in status.warnings:
        click.echo(f"warning: {warning}", err=True)
    click.echo(f"{handle.id}: {status.state}")
