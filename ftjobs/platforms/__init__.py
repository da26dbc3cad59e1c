"""Everything that differs between one machine, Slurm and Kubernetes. `interface` says what."""

import importlib
from pathlib import Path

from ftjobs.history.run_dir import RunDir, all_runs, headers
from ftjobs.model.config import RunConfig
from ftjobs.model.platforms import PLATFORMS
from ftjobs.platforms.interface import Platform


def named(name: str) -> Platform:
    platform: Platform = importlib.import_module(f"{__name__}.{name}").PLATFORM
    return platform


def of_run(run: RunDir) -> Platform:
    """A run from a platform that this release lacks can still be read as plain files."""
    name = run.header().scheduler
    return named(name if name in PLATFORMS else "local")


def checkpoints_of(run: RunDir) -> Path:
    """As its nodes see them."""
    return of_run(run).directory_on_nodes(run).checkpoints_for(run.header())


def runs_with_checkpoints_in(directory: Path) -> list[RunDir]:
    return [run for run, _ in headers(all_runs()) if checkpoints_of(run) == directory]


def settle(config: RunConfig) -> tuple[RunConfig, str]:
    """Fills in what the user left open. The text says why `auto` chose as it did."""
    why = ""
    if config.scheduler == "auto":
        name, why = _detect()
        config = config.model_copy(update={"scheduler": name})
    return named(config.scheduler).with_defaults(config), why


def _detect() -> tuple[str, str]:
    reasons = []
    for name in PLATFORMS:
        found, why = named(name).detect()
        if found:
            return name, why
        reasons.append(why)
    return "local", " and ".join(filter(None, reasons))
