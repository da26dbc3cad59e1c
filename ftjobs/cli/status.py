"""`ftjobs status`."""

import time
from collections.abc import Iterator

import click

from ftjobs.cli._options import run_argument

_REFRESH_SECS = 1


@click.command()
@run_argument
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, an object a line.")
@click.option("--watch", is_flag=True, help="Keep it up to date until the run ends.")
def status(run: str | None, as_json: bool, watch: bool) -> None:
    """Show what each group is doing."""
    from ftjobs.api import Run
    from ftjobs.model.client_messages import RunStatus

    handle = Run(run)

    def updates() -> Iterator[RunStatus]:
        while True:
            latest = handle.status()
            if not latest.ended and not latest.runner_alive:
                latest.message = handle.why_no_runner() or (
                    f"no runner answers, so nothing is restarted; see `ftjobs resume {handle.id}`"
                )
            yield latest
            if latest.ended or not watch:
                return
            time.sleep(_REFRESH_SECS)

    if as_json:
        for each in updates():
            click.echo(each.model_dump_json(indent=None if watch else 2))
        return

    from rich.console import Console
    from rich.live import Live

    from ftjobs.cli._tables import status_table

    console = Console()
    if not console.is_terminal:
        console.width = 400  # a pipe should get each row on one line
    if watch and console.is_terminal:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            for each in updates():
                live.update(status_table(each, console.height - 6), refresh=True)
        console.print(status_table(each))
    else:
        for each in updates():
            console.print(status_table(each))
