"""`ftjobs list`."""

import time

import click

from ftjobs.model.errors import FtjobsError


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

    from ftjobs import api
    from ftjobs.cli._tables import plain_table

    runs = api.runs() if namespace is None else api.runs(kubernetes=namespace)
    table = plain_table("RUN", "SCHEDULER", "STATE", "STEP", "GROUPS", "CREATED")
    for run in runs:
        try:
            status = run.status()
        except FtjobsError as error:
            click.echo(f"warning: {error}", err=True)
            continue
        state = status.state if status.ended or status.runner_alive else "no runner"
        created = time.strftime("%Y-%m-%d %H:%M", time.localtime(status.created_at))
        cells = (run.id, status.scheduler, state, status.step, status.replica_count, created)
        table.add_row(*(Text(str(cell)) for cell in cells))
    Console(width=200).print(table)
