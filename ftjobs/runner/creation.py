"""From a configuration to a run directory, after every check that can be made beforehand."""

from __future__ import annotations

import shlex

from ftjobs.config.model import RunConfig
from ftjobs.errors import RejectedError
from ftjobs.events import LIGHTHOUSE, group_label
from ftjobs.history.rundir import RunDir, home, new_run_id
from ftjobs.jobs import apps, preflight, workload
from ftjobs.runner.metrics import require_prometheus
from ftjobs.schedulers.base import Backend
from ftjobs.schedulers.choice import open_backend, with_scheduler
from ftjobs.schedulers.kubernetes.layout import directory_in_pods
from ftjobs.wire.addresses import advertised_host


def plan_run(config: RunConfig, run_id: str | None = None) -> Backend:
    """Creates nothing."""
    config = with_scheduler(config)
    preflight.check_config(config)
    if config.metrics_port is not None and config.scheduler != "kubernetes":
        require_prometheus()
    config = config.model_copy(update={"name": config.name or workload.default_name(config)})
    return open_backend(RunDir(home() / (run_id or new_run_id(config.name or ""))), config)


def create_run(backend: Backend, detached: bool) -> None:
    run, config = backend.run, backend.config
    if not detached or config.scheduler == "local":
        advertised_host(config)
    if config.scheduler != "kubernetes":  # there only the pods need to reach it
        preflight.check_lighthouse(config)
    for group in [0] if config.lighthouse.address else [0, LIGHTHOUSE]:
        try:
            backend.check(apps.launch_app(run, config, group, 0))
        except RejectedError as error:
            raise RejectedError(
                f"{config.scheduler} refuses the job for {group_label(group)}: {error}\n"
                "--dry-run shows what it asks for"
            ) from None
    run.create(config)


def preview_run(backend: Backend, detached: bool) -> str:
    run, config = backend.run, backend.config
    in_pods = config.scheduler == "kubernetes"
    first = 0 if config.lighthouse.address else LIGHTHOUSE
    jobs = [apps.runner_app(run, config)] if detached or in_pods else []
    jobs += [apps.launch_app(run, config, group, 0) for group in range(first, config.replica_count)]
    checkpoints = (directory_in_pods(run.run_id) if in_pods else run).checkpoints
    command = workload.sample_command(config, checkpoints)
    notes = [
        f"Scheduler: {config.scheduler}",
        f"Group 0's workers run: {shlex.join(command.argv())}",
        f"In: {config.workspace_dir or '.'}",
        f"With these variables set: {', '.join(config.env) or 'none of yours'}",
    ]
    header = "\n".join(f"# {line}" for note in notes for line in note.splitlines())
    return "\n\n".join([header, *(f"# {app.name}\n{backend.preview(app)}" for app in jobs)])
