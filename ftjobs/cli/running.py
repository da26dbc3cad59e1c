"""The commands that start a run, or stay with one until it ends."""

import time
from typing import Any

import click

from ftjobs.cli import _attending, _options, api
from ftjobs.model.errors import UnreachableError

# A detached runner that keeps crashing waits up to a minute between its starts.
_NO_RUNNER_SECS = 90


@click.command(cls=_options.ScriptCommand)
@_options.script_argument
@_options.job_options
def run(detach: bool, dry_run: bool, **options: Any) -> int:
    """Start a lighthouse and the replica groups, and keep them alive.

    With no script, the bundled trainer runs until it is stopped, or for `-- --steps N`.
    """

    return _attending.carry_out(api.Plan(_options.config_from(options)), detach, dry_run)


@click.command("continue", cls=_options.ScriptCommand)
@_options.open_run
@_options.job_options
@click.option("--new-code", is_flag=True, help="Take a new snapshot, in place of the run's.")
def continue_run(run: "api.Run", new_code: bool, detach: bool, dry_run: bool, **flags: Any) -> int:
    """Start a new run with an ended run's settings, from its last checkpoint.

    The flags are those of `run`, and go on top. It refuses to train from step 0.
    It takes the code as it is now, unless the run has a snapshot.
    """

    plan = api.Plan(_options.config_from(flags, run.settings()), continues=run, new_code=new_code)
    return _attending.carry_out(plan, detach, dry_run)


@click.command()
@_options.open_run
@_options.detach_option
def resume(run: "api.Run", detach: bool) -> int:
    """Start a new runner for a run whose runner died. It adopts the jobs."""
    run.resume(detach, say=lambda line: click.echo(line, err=True))
    return 0 if detach else _attending.attend(run)


@click.command()
@_options.open_latest_run
def wait(run: "api.Run") -> int:
    """Wait for a run to end, and exit as `run` would have.

    Exit 3 if it has no runner and none is on its way. Ctrl-C leaves the run alone.
    """
    attended_at = time.monotonic()

    def is_over(status: "api.RunStatus") -> bool:
        nonlocal attended_at
        is_overdue = time.monotonic() - attended_at > _NO_RUNNER_SECS
        if status.runner_alive or (is_overdue and run.why_no_runner()):
            attended_at = time.monotonic()
        elif is_overdue and not status.ended:
            advice = [f"see `ftjobs resume {run.id}`", *status.warnings]
            raise UnreachableError(f"{run.id} has no runner to end it; {'; '.join(advice)}")
        return status.ended

    run.wait(is_over)
    run.wait()
    ending = run.ending()
    assert ending is not None
    return _attending.tell_ending(run, ending)
