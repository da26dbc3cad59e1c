"""The commands that show what runs are doing."""

import json
import time
from collections.abc import Iterator

import click

from ftjobs.cli import api
from ftjobs.cli._options import (
    json_option,
    known_statuses,
    latest_run,
    number_option,
    open_latest_run,
    run_argument,
)
from ftjobs.model.errors import UsageError
from ftjobs.model.terminal import date_and_time

_REFRESH_SECS = 1


@click.command("list")
@click.option(
    "--kubernetes",
    "namespace",
    is_flag=False,
    flag_value="",
    metavar="[NAMESPACE]",
    help="First find the runs that other machines started, in the current context.",
)
@json_option(help="Print a list of what `status --json` prints.")
def list_runs(namespace: str | None, as_json: bool) -> None:
    """List the runs in $FTJOBS_HOME (default ~/.ftjobs), the most recently active last."""
    from ftjobs.cli._tables import print_runs

    runs = api.runs() if namespace is None else api.runs(kubernetes=namespace)
    statuses = [each.model_copy(update={"run_id": run.id}) for run, each in known_statuses(runs)]
    if as_json:
        click.echo(json.dumps([status.model_dump(mode="json") for status in statuses], indent=2))
    else:
        print_runs(statuses)


@click.command()
@run_argument()
@json_option(help="Print JSON; with --watch, an object a line.")
@click.option("--watch", is_flag=True, help="Keep it up to date until the run ends.")
def status(run: str | None, as_json: bool, watch: bool) -> None:
    """Show what each group is doing."""
    if as_json:
        for each in _updates(run, watch):
            click.echo(each.model_dump_json(indent=None if watch else 2))
    else:
        from ftjobs.cli._tables import print_statuses

        print_statuses(_updates(run, watch), watch)


@click.command()
@open_latest_run
@number_option("--group", help="Only this group.")
@number_option("--attempt", help="Only this attempt; the first is 0.")
@number_option("--rank", help="Only this rank.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
@number_option("--tail", help="Only each rank's last N lines.")
@click.option("--timestamps", is_flag=True, help="Begin each line with its date and time.")
@click.option("--runner", is_flag=True, help="What the runner saw and did, instead.")
def logs(
    run: "api.Run",
    follow: bool,
    tail: int | None,
    timestamps: bool,
    runner: bool,
    **chosen: int | None,
) -> None:
    """Print the workers' output."""
    if runner and any(number is not None for number in chosen.values()):
        raise UsageError("--runner: it cannot go with --group, --attempt or --rank")
    if runner:
        for text in run.runner_lines(follow, tail=tail):
            click.echo(text)
        return
    for line in run.log_lines(**chosen, follow=follow, tail=tail, timestamps=timestamps):
        when = date_and_time(line.at) if line.at else "(time not recorded)"
        click.echo(f"{when} {line}" if timestamps else str(line))


def _updates(name: str | None, watch: bool) -> Iterator["api.RunStatus"]:
    while queued := api.queued(name):
        yield queued
        if not watch:
            return
        time.sleep(_REFRESH_SECS)
        name = queued.run_id
    run = latest_run(name)
    while True:
        latest = run.status()
        if not latest.ended and not latest.runner_alive:
            advice = f"no runner answers, so nothing is restarted; see `ftjobs resume {run.id}`"
            latest.message = run.why_no_runner() or advice
        yield latest
        if latest.ended or not watch:
            return
        time.sleep(_REFRESH_SECS)
