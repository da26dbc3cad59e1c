"""`ftjobs list`."""

import json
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
@click.option(
    "--json", "as_json", is_flag=True, help="Print a list of what `status --json` prints."
)
def list_runs(namespace: str | None, as_json: bool) -> None:
    """List the runs in $FTJOBS_HOME (default ~/.ftjobs), the most recently active last."""
    from rich.console import Console
    from rich.text import Text

    from ftjobs import api
    from ftjobs.cli._tables import plain_table

    runs = api.runs() if namespace is None else api.runs(kubernetes=namespace)
    statuses = []
    for run in runs:
        try:
            statuses.append(run.status().model_copy(update={"run_id": run.id}))
        except FtjobsError as error:
            click.echo(f"warning: {error}", err=True)
    if as_json:
        click.echo(json.dumps([status.model_dump(mode="json") for status in statuses], indent=2))
        return
    table = plain_table("RUN", "SCHEDULER", "STATE", "STEP", "GROUPS", "CREATED")
    for status in statuses:
        state = status.state if status.ended or status.runner_alive else "no runner"
        created = time.strftime("%Y-%m-%d %H:%M", time.localtime(status.created_at))
        cells = (status.run_id, status.scheduler, state, status.step, status.replica_count, created)
        table.add_row(*(Text(str(cell)) for cell in cells))
    Console(width=200).print(table)
