"""`ftjobs run`."""

from typing import Any

import click

from ftjobs.cli import _attending
from ftjobs.cli._options import ScriptCommand, config_from, job_options


@click.command(cls=ScriptCommand)
@job_options
def run(detach: bool, dry_run: bool, **options: Any) -> int:
    """Start a lighthouse and the replica groups, and keep them alive.

    With no script, the bundled trainer runs until it is stopped, or for `-- --steps N`.
    """
    from ftjobs.api import Plan

    plan = Plan(config_from(options))
    _attending.explain_scheduler(plan)
    if dry_run:
        click.echo(plan.preview(detach))
        return 0
    started = _attending.start(plan, detach)
    return 0 if detach else _attending.attend(started)
