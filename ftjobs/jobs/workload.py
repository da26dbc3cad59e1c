"""What the workers run: the user's program, torchtitan, or the bundled trainer."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ftjobs.jobs import torchtitan
from ftjobs.model.config import RunConfig

EXAMPLES = (Path(__file__).parent.parent / "examples").resolve()


@dataclass(frozen=True)
class Command:
    kind: Literal["script", "module", "program"]
    target: str
    args: list[str]

    def argv(self) -> list[str]:
        interpreter = {"script": ["python"], "module": ["python", "-m"], "program": []}
        return [*interpreter[self.kind], self.target, *self.args]


def workspace_of(config: RunConfig) -> Path:
    return Path(config.workspace_dir or ".").absolute()


def on_nodes(config: RunConfig, snapshot: Path) -> RunConfig:
    """A remote platform's nodes lack the workspace, so the first snapshot stands in for it."""
    if not (config.snapshot and config.platform.remote):
        return config
    script = config.script
    if inside := script_in_workspace(config):
        script = str(snapshot / inside.relative_to(workspace_of(config)))
    return config.model_copy(update={"workspace_dir": str(snapshot), "script": script})


def script_in_workspace(config: RunConfig) -> Path | None:
    if not config.script or (config.no_python and os.sep not in config.script):
        return None
    script = workspace_of(config) / config.script
    return script if script.is_relative_to(workspace_of(config)) else None


def fill(text: str, group: int, replica_count: int) -> str:
    return text.replace("{replica_id}", str(group)).replace("{replica_count}", str(replica_count))


def worker_command(
    config: RunConfig, group: int, replica_count: int, world_size: int, checkpoint_dir: Path
) -> Command:
    args = [fill(arg, group, replica_count) for arg in config.args]
    if config.module:
        return Command("module", config.module, args)
    if config.script:
        return Command("program" if config.no_python else "script", config.script, args)
    workspace = workspace_of(config)
    if torchtitan.detect(workspace):
        workers = max(1, world_size // config.nodes)
        filled = config.model_copy(update={"args": args, "nproc_per_node": workers})
        module, args = torchtitan.command(filled, workspace, group, replica_count, checkpoint_dir)
        return Command("module", module, args)
    method = config.semi_sync or ("hsdp" if world_size > 1 else "ddp")
    return Command("script", str(EXAMPLES / f"train_{method}.py"), args)


def sample_command(config: RunConfig, checkpoint_dir: Path) -> Command:
    """Group 0's command, with a guess at the number of workers, for checks and previews."""
    workers = config.nproc_per_node
    if not isinstance(workers, int):
        workers = config.resources.gpu or os.cpu_count() or 1
    return worker_command(config, 0, config.replica_count, config.nodes * workers, checkpoint_dir)


def is_bundled(config: RunConfig) -> bool:
    return not (config.script or config.module or torchtitan.detect(workspace_of(config)))


def curves_of(config: RunConfig) -> dict[str, str]:
    """The job file's, and those of a trainer whose output is known."""
    workspace, known = workspace_of(config), {}
    if is_bundled(config) or (workspace / (config.script or ".")).parent.resolve() == EXAMPLES:
        known = {"loss": r"step \d+ loss (\S+)"}
    elif not config.script and torchtitan.detect(workspace):
        known = {"loss": r"step: *\d+ +loss: *(\S+)", "grad_norm": r"grad_norm: *(\S+)"}
    return known | config.curves


def default_name(config: RunConfig) -> str:
    if config.script or config.module:
        return config.module or Path(config.script or "").stem
    return "example" if is_bundled(config) else "torchtitan"
