"""`ftjobs restart`."""

import click

from ftjobs.cli._options import NUMBER, run_argument


@click.command()
@run_argument
@click.option("--group", "groups", type=NUMBER, multiple=True, metavar="N", help="Only these.")
@click.option("--new-code", is_flag=True, help="Onto a new snapshot of the workspace.")
def restart(run: str | None, groups: tuple[int, ...], new_code: bool) -> None:
    """Restart groups one at a time, and revive any that were given up.

    Each trains again before the next goes. It stops at the first that fails, with exit 1.
    The runner does the work, so Ctrl-C only ends the watching.
    """
    from ftjobs.api import Run

    handle = Run(run)
    handle.restart(groups, new_code=new_code, say=click.echo)
    click.echo(f"{handle.id}: restarted")
