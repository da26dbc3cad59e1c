"""From a configuration to a run directory, after every check that can be made beforehand."""

import shlex
import shutil

from ftjobs import platforms
from ftjobs.history import snapshots
from ftjobs.history.run_dir import RunDir, has_ended, home, new_run_id
from ftjobs.jobs import apps, preflight, workload
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import FtjobsError, RejectedError, UsageError
from ftjobs.model.events import LIGHTHOUSE, SPARES, group_label
from ftjobs.network.addresses import advertised_host
from ftjobs.runner.metrics import require_prometheus


class PlannedRun:
    """A checked configuration, with its run directory and back end. Nothing exists yet."""

    def __init__(
        self,
        config: RunConfig,
        run_id: str | None = None,
        continues: str | None = None,
        code: bytes | None = None,
    ) -> None:
        """`code` is an earlier run's snapshot, to use in place of the workspace's."""
        config, self.why_scheduler = platforms.settle(config)
        preflight.check_config(config)
        if config.metrics_port is not None and not config.platform.remote:
            require_prometheus()
        name = config.name or workload.default_name(config)
        self.config = config.model_copy(update={"name": name})
        self.run = RunDir(home() / (run_id or new_run_id(name)))
        self.platform = platforms.named(config.scheduler)
        self.backend = self.platform.backend(self.run, self.config)
        self._continues = continues
        self._code = (code or preflight.pack_code(config)) if config.snapshot else None
        self.checkpoints = self.platform.directory_on_nodes(self.run).checkpoints_for(config)

    def create(self, detached: bool) -> None:
        run, config = self.run, self.config
        if not detached or config.platform.one_machine:
            advertised_host(config)  # it raises if the runner would have no address to offer
        if not config.platform.remote:  # there only the nodes need to reach the lighthouse
            preflight.check_lighthouse(config)
        kinds = {0: True, LIGHTHOUSE: not config.lighthouse.address, SPARES: config.spare_nodes}
        for group in (group for group, is_used in kinds.items() if is_used):
            try:
                self.backend.check(self.backend.app_for(group, 0))
            except RejectedError as error:
                raise RejectedError(
                    f"{config.scheduler} refuses the job for {group_label(group)}: {error}\n"
                    "--dry-run shows what it asks for"
                ) from None
        if config.checkpoint_dir:
            self._claim_checkpoints()
        run.create(config, self._continues)
        try:
            if self._code:
                snapshots.keep(run, 0, self._code)
                if not config.platform.remote:  # there it goes along with the first runner
                    snapshots.unpack(run, 0)
        except FtjobsError:
            shutil.rmtree(run.path)
            raise

    def _claim_checkpoints(self) -> None:
        for other in platforms.runs_with_checkpoints_in(self.checkpoints):
            if not has_ended(other):
                platforms.of_run(other).access(other).refresh()
            if not has_ended(other):
                raise UsageError(
                    f"checkpoint_dir: {other.run_id} is live, and writes its checkpoints to "
                    f"{self.checkpoints}; stop it, or choose another directory"
                )
        try:
            if not self.config.platform.remote:
                self.checkpoints.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if not self.config.runs_in_container:
                message = f"checkpoint_dir: cannot create {self.checkpoints}: {error.strerror}"
                raise UsageError(message) from None

    def preview(self, detached: bool) -> str:
        run, config, code = self.run, self.config, self._code
        groups = range(0 if config.lighthouse.address else LIGHTHOUSE, config.replica_count)
        jobs = [apps.runner_app(run, config)] if detached else []
        on_nodes = self.platform.directory_on_nodes(run)
        jobs += [apps.launch_app(on_nodes, config, group, 0) for group in groups]
        jobs += [apps.launch_app(on_nodes, config, SPARES, n) for n in range(config.spare_nodes)]
        command = workload.sample_command(config, self.checkpoints)
        notes = [
            f"Scheduler: {config.scheduler}",
            f"Group 0's workers run: {shlex.join(command.argv())}",
            f"In: {config.workspace_dir or '.'}",
            *([f"From a snapshot of it: {len(code) / 1e6:.1f} MB packed"] if code else []),
            f"Checkpoints: {self.checkpoints}",
            f"With these variables set: {', '.join(config.env) or 'none of yours'}",
        ]
        header = "\n".join(f"# {line}" for note in notes for line in note.splitlines())
        previews = (f"# {app.name}\n{self.backend.preview(app)}" for app in jobs)
        return "\n\n".join([header, *previews])
