"""Starting a run from a terminal, and staying with it."""

from __future__ import annotations

import click

from ftjobs.api._access import is_mirror
from ftjobs.api._run import Run, start_detached
from ftjobs.cli.display import Display
from ftjobs.cli.kubernetes_following import follow
from ftjobs.config.model import RunConfig
from ftjobs.errors import EXIT_DIVERGED, EXIT_FAILED, EXIT_INTERRUPTED, UsageError
from ftjobs.history.rundir import RunDir
from ftjobs.runner.core import Runner
from ftjobs.runner.creation import create_run, plan_run, preview_run
from ftjobs.runner.hosting import Result, host_runner, tell_story
from ftjobs.runner.status import describe
from ftjobs.schedulers.base import Backend
from ftjobs.schedulers.choice import open_backend
from ftjobs.terminal import printable


def run(config: RunConfig, detach: bool, dry_run: bool) -> int:
    backend = plan(config)
    if dry_run:
        click.echo(preview_run(backend, detach))
        return 0
    if detach:
        announce(start_detached(backend)._dir)
        return 0
    begin(backend)
    return attend(backend.run) or exit_code_of_verdict(backend.run)


def resume(reference: str | None, detach: bool) -> int:
    handle = Run(reference)
    run_dir, status = handle._dir, handle.status()
    if status.ended:
        raise UsageError(f"{handle.id} is over: it has {status.state}")
    if status.runner_alive:
        raise UsageError(f"{handle.id} already has a live runner")
    if detach or is_mirror(run_dir):
        handle._access.start_runner()
    return 0 if detach else attend(run_dir) or exit_code_of_verdict(run_dir)


def plan(config: RunConfig) -> Backend:
    backend = plan_run(config)
    if config.scheduler == "auto":
        chosen = backend.config.scheduler
        why = "its controller answers" if chosen == "slurm" else "no Slurm controller answers"
        click.echo(f"scheduler: {chosen}, because {why}", err=True)
    return backend


def announce(run_dir: RunDir) -> None:
    click.echo(f"run {run_dir.run_id}, in {run_dir.path}")


def begin(backend: Backend) -> None:
    """Makes a run for `attend`. On Kubernetes the runner is always in the cluster."""
    if backend.config.scheduler == "kubernetes":
        start_detached(backend)
    else:
        create_run(backend, detached=False)
    announce(backend.run)


def attend(run_dir: RunDir) -> int:
    """Is the run's runner, or follows it, until the run ends. Returns the exit code."""
    handle = Run(run_dir)
    with Display(run_dir) as display:
        result = follow(handle, display) if is_mirror(run_dir) else _host(run_dir, display)
    ending = result.state.ending
    if ending is None or not result.state.ended:
        return EXIT_INTERRUPTED  # by SIGHUP, so there is nobody to tell
    handle._access.clean_up()
    if ending.outcome == "failed":
        click.echo(printable(f"{ending.log_tail}\nError: {ending.message}".lstrip()), err=True)
        return EXIT_FAILED
    click.echo(printable(f"{run_dir.run_id}: {ending.message}"))
    return EXIT_INTERRUPTED if result.interrupted and ending.outcome == "stopped" else 0


def _host(run_dir: RunDir, display: Display) -> Result:
    backend = open_backend(run_dir, run_dir.config())

    def prepare(runner: Runner) -> None:
        tell_story(runner, backend, display.say, progress=not display.is_live)
        runner.on_tick.append(lambda: display.show(lambda: describe(runner.state, True)))

    return host_runner(backend, prepare)


def exit_code_of_verdict(run_dir: RunDir) -> int:
    if not run_dir.header().verify:
        return 0
    verdict = Run(run_dir).report().verdict
    click.echo(printable(f"verdict: {verdict.result}: {verdict.reason}"))
    return EXIT_DIVERGED if verdict.result == "fail" else 0
