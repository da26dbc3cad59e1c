"""`ftjobs run`."""

from typing import Any

import click

from ftjobs.cli import _attending
from ftjobs.cli._options import ScriptCommand, config_from, job_options, script_argument


@click.command(cls=ScriptCommand)
@script_argument
@job_options
def run(detach: bool, dry_run: bool, **options: Any) -> int:
    """Start a lighthouse and the replica groups, and keep them alive.

    With no script, the bundled trainer runs until it is stopped, or for `-- --steps N`.
    """
    from ftjobs.api import Plan

    return _attending.carry_out(Plan(config_from(options)), detach, dry_run)
