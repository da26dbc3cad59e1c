"""From a configuration to a run directory, after every check that can be made beforehand."""

import os
import shlex
import shutil
from pathlib import Path
from typing import Any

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
        inherited: dict[str, Any] | None = None,
        code: bytes | None = None,
    ) -> None:
        """`inherited` and `code` are the header's fields and the snapshot of an earlier run."""
        config, self.why_scheduler = platforms.settle(config)
        preflight.check_config(config)
        if config.metrics_port is not None and not config.platform.remote:
            require_prometheus()
        name = config.name or workload.default_name(config)
        self.run = RunDir(home() / (run_id or new_run_id(name)))
        self.platform = platforms.named(config.scheduler)
        on_nodes = self.platform.directory_on_nodes(self.run)
        state_dir = config.recovery.state_dir or _beside_the_checkpoints(config, on_nodes)
        config = config.with_changes({"recovery": {"state_dir": state_dir}})
        self.config = config.model_copy(update={"name": name})
        self.backend = self.platform.backend(self.run, self.config)
        self._inherited = inherited or {}
        self._code = (code or preflight.pack_code(config)) if config.snapshot else None
        self.checkpoints = on_nodes.checkpoints_for(config)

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
        if config.recovery.state_dir and not config.platform.remote:
            _make("recovery.state_dir", Path(config.recovery.state_dir))
        run.create(config, **self._inherited)
        preflight.seed_sources(run, config, 0)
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
                _make("checkpoint_dir", self.checkpoints)
        except UsageError:
            if not self.config.runs_in_container:
                raise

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
            f"Saved state: {on_nodes.state_for(config) if config.recovery.checkpoints else 'off'}",
            f"With these variables set: {', '.join(config.env) or 'none of yours'}",
        ]
        header = "\n".join(f"# {line}" for note in notes for line in note.splitlines())
        previews = (f"# {app.name}\n{self.backend.preview(app)}" for app in jobs)
        return "\n\n".join([header, *previews])


def _make(key: str, directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{key}: cannot create {directory}: {error.strerror}") from None


def _beside_the_checkpoints(config: RunConfig, on_nodes: RunDir) -> str | None:
    """None means the run's directory. That is safer where the place may be on another disk."""
    if not (config.checkpoint_dir and config.recovery.checkpoints):
        return None
    checkpoints = Path(config.checkpoint_dir)
    if config.platform.remote:
        mounts = [volume.get("mountPath", "") for volume in config.kubernetes.volumes]
        is_safe = any(map(checkpoints.parent.is_relative_to, [on_nodes.path.parent, *mounts]))
    else:
        parent = next(each for each in checkpoints.parents if each.exists())
        is_apart = checkpoints.is_symlink() or os.path.ismount(checkpoints)
        is_safe = os.access(parent, os.W_OK) and not (is_apart or config.runs_in_container)
    is_an_earlier_runs = checkpoints.parent.parent == on_nodes.path.parent
    return f"{checkpoints}.ftjobs" if is_safe and not is_an_earlier_runs else None
