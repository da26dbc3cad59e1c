"""The commands that look at a run, or change it, from any shell."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import click

from ftjobs.cli.options import run_argument
from ftjobs.errors import FtjobsError, UsageError

if TYPE_CHECKING:
    from ftjobs.api import Run
    from ftjobs.wire.control import RunStatus

_REFRESH_SECS = 1
_NUMBER = click.IntRange(min=0)


@click.command("list")
@click.option(
    "--kubernetes",
    "namespace",
    is_flag=False,
    flag_value="",
    metavar="[NAMESPACE]",
    help="First find the runs that other machines started, in the current context.",
)
def list_runs(namespace: str | None) -> None:
    """List the runs in $FTJOBS_HOME (default ~/.ftjobs), the most recently active last."""
    from rich.console import Console
    from rich.text import Text

    from ftjobs.api import Run
    from ftjobs.cli.tables import plain_table
    from ftjobs.history.rundir import all_runs

    if namespace is not None:
        from ftjobs.api._kubernetes import adopt_runs

        adopt_runs(namespace)
    table = plain_table("RUN", "SCHEDULER", "STATE", "STEP", "GROUPS", "CREATED")
    for run in all_runs():
        try:
            status = Run(run).status()
        except FtjobsError as error:
            click.echo(f"warning: {error}", err=True)
            continue
        state = status.state if status.ended or status.runner_alive else "no runner"
        created = time.strftime("%Y-%m-%d %H:%M", time.localtime(status.created_at))
        cells = (run.run_id, status.scheduler, state, status.step, status.replica_count, created)
        table.add_row(*(Text(str(cell)) for cell in cells))
    Console(width=200).print(table)


@click.command()
@run_argument
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, an object a line.")
@click.option("--watch", is_flag=True, help="Keep it up to date until the run ends.")
def status(run: str | None, as_json: bool, watch: bool) -> None:
    """Show what each group is doing."""
    from ftjobs.api import Run

    handle = Run(run)
    current = _status_with_runner_note(handle)
    if as_json:
        click.echo(current.model_dump_json(indent=None if watch else 2))
        while watch and not current.ended:
            time.sleep(_REFRESH_SECS)
            click.echo((current := handle.status()).model_dump_json())
        return

    from rich.console import Console
    from rich.live import Live

    from ftjobs.cli.tables import status_table

    console = Console()
    if not console.is_terminal:
        console.width = 400  # a pipe should get each row on one line
    if watch and console.is_terminal:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            while not current.ended:
                live.update(status_table(current, console.height - 6), refresh=True)
                time.sleep(_REFRESH_SECS)
                current = handle.status()
    console.print(status_table(current))
    while watch and not current.ended:
        time.sleep(_REFRESH_SECS)
        console.print(status_table(current := handle.status()))


def _status_with_runner_note(handle: Run) -> RunStatus:
    current = handle.status()
    if not current.ended and not current.runner_alive:
        advice = f"no runner answers, so nothing is restarted; see `ftjobs resume {handle.id}`"
        current.message = handle._access.why_no_runner() or advice
    return current


@click.command()
@run_argument
@click.option("--group", type=_NUMBER, metavar="N", help="Only this group.")
@click.option("--attempt", type=_NUMBER, metavar="N", help="Only this attempt; the first is 0.")
@click.option("--rank", type=_NUMBER, metavar="N", help="Only this rank.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
def logs(
    run: str | None, group: int | None, attempt: int | None, rank: int | None, follow: bool
) -> None:
    """Print the workers' output."""
    from ftjobs.api import Run
    from ftjobs.history.logs import LogReader

    handle = Run(run)
    reader = LogReader(handle._dir, group, attempt, rank)
    count = handle.status().replica_count
    found = False
    while True:
        final = not follow or handle.status().ended
        handle._access.refresh(logs=reader.pattern)
        for line in reader.read(final):
            found = True
            click.echo(str(line))
        if not found and group is not None and group >= count:
            raise UsageError(f"there is no group {group}; the run has groups 0 to {count - 1}")
        if final:
            return
        time.sleep(_REFRESH_SECS / 2)


@click.command()
@run_argument
@click.option("--replica-count", type=int, required=True, help="The new number of groups.")
def scale(run: str | None, replica_count: int) -> None:
    """Add groups, or remove the highest-numbered ones, while training goes on."""
    from ftjobs.api import Run

    handle = Run(run)
    handle.scale(replica_count)
    click.echo(f"{handle.id}: scaling to {replica_count} group(s)")


@click.command()
@run_argument
def stop(run: str | None) -> None:
    """End a run and all its jobs, even if its runner is dead."""
    from ftjobs.api import Run

    handle = Run(run)
    click.echo(f"{handle.id}: {handle.stop().state}")
