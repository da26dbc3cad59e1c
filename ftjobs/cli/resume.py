"""`ftjobs resume`."""

import click

from ftjobs.cli import _attending
from ftjobs.cli._options import run_argument


@click.command()
@run_argument
@click.option("--detach", is_flag=True, help="Run the runner as a job, and return.")
def resume(run: str | None, detach: bool) -> int:
    """Start a new runner for a run whose runner died. It adopts the jobs."""
    from ftjobs.api import Run

    handle = Run(run)
    handle.resume(detach)
    return 0 if detach else _attending.attend(handle)
