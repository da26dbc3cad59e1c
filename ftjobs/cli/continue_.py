"""`ftjobs continue`."""

from typing import Any

import click

from ftjobs.cli import _attending
from ftjobs.cli._options import ScriptCommand, config_from, job_options, run_argument


@click.command("continue", cls=ScriptCommand)
@run_argument
@job_options
@click.option("--new-code", is_flag=True, help="Take a new snapshot, in place of the run's.")
def continue_run(
    run: str | None, detach: bool, dry_run: bool, new_code: bool, **options: Any
) -> int:
    """Start a new run with an ended run's settings, code and checkpoints.

    The flags are those of `run`, and go on top. It refuses to train from step 0.
    """
    from ftjobs.api import Plan, Run

    ended = Run(run)
    plan = Plan(config_from(options, ended.settings()), continues=ended, new_code=new_code)
    return _attending.carry_out(plan, detach, dry_run)
