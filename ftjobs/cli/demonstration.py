"""`ftjobs demo`: a short run with a kill loop beside it, and the report."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable

import click

from ftjobs.api._run import Run, start_detached
from ftjobs.cli import attached
from ftjobs.config.model import RunConfig
from ftjobs.errors import EXIT_DIVERGED, EXIT_FAILED, FtjobsError
from ftjobs.jobs import torchtitan
from ftjobs.jobs.workload import workspace_of
from ftjobs.punisher.loop import Punisher
from ftjobs.punisher.schedule import Strike
from ftjobs.punisher.targets import Aim
from ftjobs.report.text import render_text
from ftjobs.wire.control import RunStatus

DEFAULTS = {"name": "demo", "scheduler": "local", "replica_count": 3, "verify": True}

_STRIKES = [
    Strike(0, "sigkill", seed=1),
    Strike(4, "exception", seed=2),
    Strike(4, "collective-error", seed=3),
    Strike(3, "cancel", seed=4),
]
# The report needs these at full membership, for the step time and for the verdict's baseline.
_CALM_STEPS = 15
_STEPS = 300
_SEMI_SYNC_STEPS = 70


def run(config: RunConfig, detach: bool, dry_run: bool) -> int:
    config = _with_step_count(config)
    if dry_run:
        return attached.run(config, detach, dry_run)
    backend = attached.plan(config)
    click.echo(f"{len(_STRIKES)} faults will be injected. Expect tracebacks, from survivors too.")
    if detach:
        with start_detached(backend) as handle:
            attached.announce(handle._dir)
            _punish(handle, click.echo)
            code = EXIT_FAILED if handle.wait().state == "failed" else 0
    else:
        attached.begin(backend)
        # The runner tells of each fault, so the punisher need not.
        punisher = threading.Thread(target=_punish, args=(Run(backend.run), str), daemon=True)
        punisher.start()
        code = attached.attend(backend.run)
        punisher.join()
    handle = Run(backend.run)
    report = handle.report()
    click.echo(f"\n{render_text(report)}")
    if losses := _losses(handle):
        click.echo(f"\nThe loss went from {losses[min(losses)]} to {losses[max(losses)]}.")
    click.echo(f"For the timeline: ftjobs report {handle.id} --html report.html")
    return code or (EXIT_DIVERGED if report.verdict.result == "fail" else 0)


def _with_step_count(config: RunConfig) -> RunConfig:
    """The bundled trainer would otherwise go on for ever."""
    if config.script or config.module or torchtitan.detect(workspace_of(config)):
        return config
    steps = _SEMI_SYNC_STEPS if config.semi_sync else _STEPS
    return config.model_copy(update={"args": [f"--steps={steps}", *config.args]})


def _punish(handle: Run, say: Callable[[str], object]) -> None:
    def all_train(status: RunStatus) -> bool:
        return all(group.state == "training" for group in status.groups)

    punisher = Punisher(handle._access.call, handle.status, say)
    with contextlib.suppress(FtjobsError):  # the run's own end says what went wrong
        punisher.wait_until(all_train)
        calm_until = handle.status().step + _CALM_STEPS
        punisher.wait_until(lambda status: status.step >= calm_until)
        punisher.punish(_STRIKES, Aim())


def _losses(handle: Run) -> dict[int, str]:
    matches = (re.match(r"step (\d+) loss (\S+)", line) for line in handle.logs(rank=0))
    return {int(match[1]): match[2] for match in matches if match}
