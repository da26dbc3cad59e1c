"""What `run`, `continue`, `demo` and `resume` print as they start a run and stay with it."""

from __future__ import annotations

import contextlib

import click

from ftjobs.cli import api
from ftjobs.model.errors import EXIT_DIVERGED, EXIT_FAILED, EXIT_INTERRUPTED
from ftjobs.model.terminal import printable

_MAX_ROWS = 12


def carry_out(plan: api.Plan, detach: bool, dry_run: bool) -> int:
    run = start(plan, detach, dry_run)
    return attend(run) if run and not detach else 0


def start(plan: api.Plan, detach: bool, dry_run: bool) -> api.Run | None:
    if plan.why_scheduler:
        click.echo(f"scheduler: {plan.scheduler}, because {plan.why_scheduler}", err=True)
    if plan.note:
        click.echo(f"note: {plan.note}", err=True)
    if dry_run:
        click.echo(plan.preview(detach))
        return None
    run = plan.start(detach)
    click.echo(f"run {run.id}, in {run.directory}")
    return run


def attend(run: api.Run, with_verdict: bool = True) -> int:
    """Shows a live table on a terminal, and plain lines anywhere. Returns the exit code."""
    from rich.console import Console
    from rich.live import Live

    from ftjobs.cli._tables import status_table

    console = Console(markup=False, highlight=False, emoji=False)
    live = Live(console=console, auto_refresh=False, transient=True)

    def show(status: api.RunStatus) -> None:
        live.start()
        live.update(status_table(status, _MAX_ROWS), refresh=True)

    try:
        ending = run.attend(
            lambda text: console.print(text, soft_wrap=True), show if console.is_terminal else None
        )
    finally:
        with contextlib.suppress(OSError):
            live.stop()
    if ending is None:
        return EXIT_INTERRUPTED  # by SIGHUP, so there is nobody to tell
    return tell_ending(run, ending, with_verdict)


def tell_ending(run: api.Run, ending: api.Ending, with_verdict: bool = True) -> int:
    """Returns the exit code."""
    if ending.outcome == "failed":
        click.echo(printable(f"{ending.log_tail}\nError: {ending.message}".lstrip()), err=True)
        return EXIT_DIVERGED if ending.has_wrong_model else EXIT_FAILED
    click.echo(printable(f"{run.id}: {ending.message}"))
    if ending.interrupted and ending.outcome == "stopped":
        return EXIT_INTERRUPTED
    if not (with_verdict and ending.verified):
        return 0
    verdict = run.report().verdict
    click.echo(printable(f"verdict: {verdict.result}: {verdict.reason}"))
    return EXIT_DIVERGED if verdict.result == "fail" else 0
