"""The commands that start a runner."""

from __future__ import annotations

from typing import Any

import click

from ftjobs.cli.options import ScriptCommand, config_from, job_options, run_argument


@click.command(cls=ScriptCommand)
@job_options
def run(detach: bool, dry_run: bool, **options: Any) -> int:
    """Start a lighthouse and the replica groups, and keep them alive.

    With no script, the bundled trainer runs until it is stopped, or for `-- --steps N`.
    """
    from ftjobs.cli import attached

    return attached.run(config_from(options), detach, dry_run)


@click.command(cls=ScriptCommand)
@job_options
def demo(detach: bool, dry_run: bool, **options: Any) -> int:
    """Train, inject failures, verify, and report.

    It takes the flags of `run`. Its defaults are three groups on this machine, with --verify.
    """
    from ftjobs.cli import demonstration

    return demonstration.run(config_from(options, demonstration.DEFAULTS), detach, dry_run)


@click.command()
@run_argument
@click.option("--detach", is_flag=True, help="Run the runner as a job, and return.")
def resume(run: str | None, detach: bool) -> int:
    """Start a new runner for a run whose runner died. It adopts the jobs."""
    from ftjobs.cli import attached

    return attached.resume(run, detach)
