"""`ftjobs logs`."""

import click

from ftjobs.cli._options import NUMBER, run_argument
from ftjobs.model.errors import UsageError
from ftjobs.model.terminal import date_and_time


@click.command()
@run_argument
@click.option("--group", type=NUMBER, metavar="N", help="Only this group.")
@click.option("--attempt", type=NUMBER, metavar="N", help="Only this attempt; the first is 0.")
@click.option("--rank", type=NUMBER, metavar="N", help="Only this rank.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
@click.option("--tail", type=NUMBER, metavar="N", help="Only each rank's last N lines.")
@click.option("--timestamps", is_flag=True, help="Begin each line with its date and time.")
@click.option("--runner", is_flag=True, help="What the runner saw and did, instead.")
def logs(
    run: str | None,
    follow: bool,
    tail: int | None,
    timestamps: bool,
    runner: bool,
    **chosen: int | None,
) -> None:
    """Print the workers' output."""
    from ftjobs.api import Run

    if runner and any(number is not None for number in chosen.values()):
        raise UsageError("--runner: it cannot go with --group, --attempt or --rank")
    if runner:
        for text in Run(run).runner_lines(follow, tail=tail):
            click.echo(text)
        return
    for line in Run(run).log_lines(**chosen, follow=follow, tail=tail, timestamps=timestamps):
        when = date_and_time(line.at) if line.at else "(time not recorded)"
        click.echo(f"{when} {line}" if timestamps else str(line))
