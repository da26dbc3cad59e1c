"""`ftjobs wait`."""

import time

import click

from ftjobs.cli import _attending
from ftjobs.cli._options import run_argument
from ftjobs.model.errors import UnreachableError

# A detached runner that keeps crashing waits up to a minute between its starts.
_NO_RUNNER_SECS = 90


@click.command()
@run_argument
def wait(run: str | None) -> int:
    """Wait for a run to end, and exit as `run` would have.

    Exit 3 if it has no runner and none is on its way. Ctrl-C leaves the run alone.
    """
    from ftjobs.api import Run
    from ftjobs.model.client_messages import RunStatus

    handle, attended_at = Run(run), time.monotonic()

    def is_over(status: RunStatus) -> bool:
        nonlocal attended_at
        is_overdue = time.monotonic() - attended_at > _NO_RUNNER_SECS
        if status.runner_alive or (is_overdue and handle.why_no_runner()):
            attended_at = time.monotonic()
        elif is_overdue and not status.ended:
            advice = [f"see `ftjobs resume {handle.id}`", *status.warnings]
            raise UnreachableError(f"{handle.id} has no runner to end it; {'; '.join(advice)}")
        return status.ended

    handle.wait(is_over)
    handle.wait()
    ending = handle.ending()
    assert ending is not None
    return _attending.tell_ending(handle, ending)
