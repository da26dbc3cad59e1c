"""From a configuration to a run directory, after every check that can be made beforehand."""

import shlex

from ftjobs import platforms
from ftjobs.history.run_dir import RunDir, home, new_run_id
from ftjobs.jobs import apps, preflight, workload
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import RejectedError
from ftjobs.model.events import LIGHTHOUSE, group_label
from ftjobs.network.addresses import advertised_host
from ftjobs.runner.metrics import require_prometheus


class PlannedRun:
    """A checked configuration, with its run directory and back end. Nothing exists yet."""

    def __init__(self, config: RunConfig, run_id: str | None = None) -> None:
        config, self.why_scheduler = platforms.settle(config)
        preflight.check_config(config)
        if config.metrics_port is not None and not config.platform.remote:
            require_prometheus()
        name = config.name or workload.default_name(config)
        self.config = config.model_copy(update={"name": name})
        self.run = RunDir(home() / (run_id or new_run_id(name)))
        self.platform = platforms.named(config.scheduler)
        self.backend = self.platform.backend(self.run, self.config)

    def create(self, detached: bool) -> None:
        run, config = self.run, self.config
        if not detached or config.platform.one_machine:
            advertised_host(config)  # it raises if the runner would have no address to offer
        if not config.platform.remote:  # there only the nodes need to reach the lighthouse
            preflight.check_lighthouse(config)
        for group in [0] if config.lighthouse.address else [0, LIGHTHOUSE]:
            try:
                self.backend.check(apps.launch_app(run, config, group, 0))
            except RejectedError as error:
                raise RejectedError(
                    f"{config.scheduler} refuses the job for {group_label(group)}: {error}\n"
                    "--dry-run shows what it asks for"
                ) from None
        run.create(config)

    def preview(self, detached: bool) -> str:
        run, config = self.run, self.config
        groups = range(0 if config.lighthouse.address else LIGHTHOUSE, config.replica_count)
        jobs = [apps.runner_app(run, config)] if detached else []
        jobs += [apps.launch_app(run, config, group, 0) for group in groups]
        command = workload.sample_command(config, self.platform.directory_on_nodes(run).checkpoints)
        notes = [
            f"Scheduler: {config.scheduler}",
            f"Group 0's workers run: {shlex.join(command.argv())}",
            f"In: {config.workspace_dir or '.'}",
            f"With these variables set: {', '.join(config.env) or 'none of yours'}",
        ]
        header = "\n".join(f"# {line}" for note in notes for line in note.splitlines())
        return "\n\n".join(
            [header, *(f"# {app.name}\n{self.backend.preview(app)}" for app in jobs)]
        )
