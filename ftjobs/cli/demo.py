"""`ftjobs demo`."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable
from typing import Any

import click

from ftjobs.cli import _attending, api
from ftjobs.cli._options import ScriptCommand, config_from, job_options, script_argument
from ftjobs.model.errors import EXIT_DIVERGED, EXIT_FAILED, FtjobsError

_DEFAULTS = {"name": "demo", "scheduler": "local", "replica_count": 3}
# Each fault, and the seconds before it.
_FAULTS = {"sigkill": None, "exception": 4, "collective-error": 4, "cancel": 3}
# The report needs these at full membership, for the step time and for the verdict's baseline.
_CALM_STEPS = 15
_STEPS = 300
_SEMI_SYNC_STEPS = 70


@click.command(cls=ScriptCommand)
@script_argument
@job_options
def demo(detach: bool, dry_run: bool, **options: Any) -> int:
    """Train, inject failures, verify, and report.

    It takes the flags of `run`. Its defaults are three groups on this machine. It exits 0 only if
    a fault was delivered and the verdict is a pass.
    """
    from ftjobs.report.text import render_text

    config = config_from(options, _DEFAULTS)
    if (plan := api.Plan(config)).runs_bundled_trainer:  # it would otherwise go on for ever
        steps = _SEMI_SYNC_STEPS if config.semi_sync else _STEPS
        plan = api.Plan(config.model_copy(update={"args": [f"--steps={steps}", *config.args]}))
    if (run := _attending.start(plan, detach, dry_run)) is None:
        return 0
    click.echo(f"{len(_FAULTS)} faults will be injected.")
    code = _punish_detached(run) if detach else _punish_attached(run)
    report = run.report()
    click.echo(f"\n{render_text(report)}")
    logged = (re.match(r"step (\d+) loss (\S+)", line) for line in run.logs(rank=0))
    if losses := {int(match[1]): match[2] for match in logged if match}:
        click.echo(f"\nThe loss went from {losses[min(losses)]} to {losses[max(losses)]}.")
    click.echo(f"For the timeline: ftjobs report {run.id} --html report.html")
    if code or report.verdict.result == "fail":
        return code or EXIT_DIVERGED
    if not any(figures.delivered for figures in report.faults.values()):
        raise FtjobsError("the run ended before any fault was delivered; let it train for longer")
    if report.verdict.result == "unknown":
        raise FtjobsError(f"the demo has no verdict: {report.verdict.reason}")
    return 0


def _punish_detached(run: api.Run) -> int:
    with run:
        _punish(run, click.echo)
        return EXIT_FAILED if run.wait().state == "failed" else 0


def _punish_attached(run: api.Run) -> int:
    # A Run is not for two threads. The runner tells of each fault, so the punisher stays quiet.
    same_run = api.Run(str(run.directory))
    punisher = threading.Thread(target=_punish, args=(same_run, None), daemon=True)
    punisher.start()
    if (code := _attending.attend(run, with_verdict=False)) == 0:
        punisher.join()
    return code


def _punish(run: api.Run, say: Callable[[str], object] | None) -> None:
    with contextlib.suppress(FtjobsError):  # the run's own end says what went wrong
        began = run.wait(lambda status: all(g.state == "training" for g in status.groups)).step
        run.wait(lambda status: status.step >= began + _CALM_STEPS)
        for seed, (fault, secs) in enumerate(_FAULTS.items()):
            run.punish(fault, mtbf_secs=secs, distribution="fixed", seed=seed, say=say)
