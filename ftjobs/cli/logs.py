"""`ftjobs logs`."""

import click

from ftjobs.cli._options import NUMBER, run_argument


@click.command()
@run_argument
@click.option("--group", type=NUMBER, metavar="N", help="Only this group.")
@click.option("--attempt", type=NUMBER, metavar="N", help="Only this attempt; the first is 0.")
@click.option("--rank", type=NUMBER, metavar="N", help="Only this rank.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
def logs(
    run: str | None, group: int | None, attempt: int | None, rank: int | None, follow: bool
) -> None:
    """Print the workers' output."""
    from ftjobs.api import Run

    for line in Run(run).log_lines(group, attempt, rank, follow):
        click.echo(str(line))
