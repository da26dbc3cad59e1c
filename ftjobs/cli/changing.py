"""The commands that change a run, end it or remove it."""

import time

import click

from ftjobs.cli import api
from ftjobs.cli._options import complete_run, known_statuses, number_option, open_run
from ftjobs.model.errors import UsageError


@click.command()
@open_run
@click.option("--replica-count", type=int, required=True, help="The new number of groups.")
def scale(run: "api.Run", replica_count: int) -> None:
    """Add groups, or remove the highest-numbered ones, while training goes on."""
    run.scale(replica_count)
    click.echo(f"{run.id}: scaling to {replica_count} group(s)")


@click.command()
@open_run
@number_option("--group", "groups", multiple=True, help="Only these.")
@click.option("--new-code", is_flag=True, help="Onto the code as it is now.")
def restart(run: "api.Run", groups: tuple[int, ...], new_code: bool) -> None:
    """Restart groups one at a time, and revive any that were given up.

    Each trains again before the next goes. It stops at the first that fails, with exit 1.
    The runner does the work, so Ctrl-C only ends the watching.
    """
    run.restart(groups, new_code=new_code, say=click.echo)
    click.echo(f"{run.id}: restarted")


@click.command("set")
@click.argument("words", nargs=-1, required=True, metavar="[RUN] KEY=VALUE...")
def set_keys(words: tuple[str, ...]) -> None:
    """Change a live run's timeouts, budgets and notifications.

    It takes the keys under `notify`, and those under `recovery` that workers are not built on.
    """

    name, settings = (None, words) if "=" in words[0] else (words[0], words[1:])
    run = api.Run(name)
    run.set(*settings)
    click.echo(f"{run.id}: set {', '.join(each.partition('=')[0] for each in settings)}")


@click.command()
@open_run
@click.option("--force", is_flag=True, help="Even if its state cannot be saved.")
def stop(run: "api.Run", force: bool) -> None:
    """Save a run's state, and end it and all its jobs, even if its runner is dead.

    If steps would be lost because the save fails, it exits 1 and leaves the run going.
    """
    status = run.stop(force)
    for warning in status.warnings:
        click.echo(f"warning: {warning}", err=True)
    if status.state == "stopped" and status.step:
        lost = f"; {status.steps_at_risk} later step(s) are not saved" * bool(status.steps_at_risk)
        start = f"step {status.saved_step}" if status.saved_step else "the script's checkpoint"
        click.echo(f"`ftjobs continue {run.id}` goes on from {start}{lost}", err=True)
    click.echo(f"{run.id}: {status.state}")


@click.command()
@click.argument("names", nargs=-1, metavar="[RUN]...", shell_complete=complete_run)
@click.option(
    "--older-than-days",
    type=click.FloatRange(min=0),
    metavar="N",
    help="Every run that ended more than N days ago.",
)
@click.option("--checkpoints", is_flag=True, help="Those inside the runs' directories too.")
def rm(names: tuple[str, ...], older_than_days: float | None, checkpoints: bool) -> None:
    """Delete ended runs' histories, logs and copies of code. Checkpoints and saved state stay."""

    if bool(names) == (older_than_days is not None):
        raise UsageError("name the runs to remove, or give --older-than-days")
    chosen = [api.Run(name) for name in names]
    if older_than_days is not None:
        before = time.time() - older_than_days * 86400
        chosen = [r for r, s in known_statuses(api.runs()) if s.ended_at and s.ended_at < before]
    kept = api.remove(*chosen, checkpoints=checkpoints)
    for run in chosen:
        click.echo(f"removed {run.id}")
    for directory in kept:
        click.echo(f"kept the checkpoints in {directory}")
