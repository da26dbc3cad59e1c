"""Refuse what cannot work before anything is started."""

import importlib.machinery
import os
import shutil
import sys
from pathlib import Path

from ftjobs.history import snapshots, sources
from ftjobs.history.run_dir import RunDir
from ftjobs.jobs import gpus
from ftjobs.jobs.workload import is_bundled, sample_command, script_in_workspace, workspace_of
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UnreachableError, UsageError
from ftjobs.network import notifications
from ftjobs.network.lighthouse import lighthouse_answers


def check_config(config: RunConfig) -> None:
    _check_gpus(config)
    # A container has its own files, which cannot be seen from here.
    if not config.runs_in_container:
        check_program(config)
    notifications.check_urls(config.notify.urls, sent_from_here=not config.platform.remote)


def pack_code(config: RunConfig) -> bytes:
    workspace, script = workspace_of(config), script_in_workspace(config)
    if script and not script.is_file():
        raise UsageError(f"script: there is no file {config.script} in {workspace}")
    named = Path(config.script or "")
    if not script and named.is_absolute() and os.path.isfile(named):
        raise UsageError(
            f"snapshot: {config.script} is outside {workspace}, so it would not be frozen; "
            "set workspace_dir to a directory that has it"
        )
    checkpoints = [Path(config.checkpoint_dir)] if config.checkpoint_dir else []
    return snapshots.pack(workspace, script, checkpoints)


def seed_sources(run: RunDir, config: RunConfig, number: int) -> None:
    """So that an edit does not count while the jobs are queued, or before a late import."""
    # A container has its own files, which cannot be seen from here.
    if config.snapshot or config.no_python or config.runs_in_container or is_bundled(config):
        return
    workspace = workspace_of(config)
    script = workspace / config.script if config.script and not config.module else None
    searched = config.env.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep)
    roots = [script.parent] if script else []
    roots += [workspace, *(workspace / entry for entry in searched)]
    sources.seed(run.sources(number), script, roots, left_out=run.path.parent)


def check_lighthouse(config: RunConfig) -> None:
    address = config.lighthouse.address
    if address and not lighthouse_answers(address):
        raise UnreachableError(
            f"no lighthouse answers at {address}; start it, or drop --lighthouse and "
            "TORCHFT_LIGHTHOUSE to have one started for you"
        )


def _check_gpus(config: RunConfig) -> None:
    if config.platform.one_machine:
        visible = gpus.visible_gpus(config)
        workers = gpus.workers_per_node(config, visible)
        available = len(gpus.gpus_for(config, visible, group=0, node=0))
    else:
        workers = config.nproc_per_node if isinstance(config.nproc_per_node, int) else 1
        available = config.resources.gpu or 0
    if config.uses_nccl and available < workers:
        raise UsageError(
            f"process_group: {config.process_group} needs a GPU for each of a node's {workers} "
            f"worker(s), and a node gets {available}; use gloo, or see resources.gpu"
        )


def check_program(config: RunConfig) -> None:
    workspace = workspace_of(config)
    if not workspace.is_dir():
        raise UsageError(f"workspace_dir: {workspace} is not a directory")
    command = sample_command(config, Path("checkpoints"))
    if command.kind == "script" and not os.path.isfile(workspace / command.target):
        raise UsageError(f"script: there is no file {command.target} in {workspace}")
    if config.setup:
        return  # it can change where programs and modules are found
    if config.python and not shutil.which(config.python):
        raise UsageError(f"python: {config.python} is not a program")
    if command.kind == "program" and not shutil.which(command.target, path=config.env.get("PATH")):
        raise UsageError(f"script: {command.target} is not an executable program")
    if config.module and not config.python and not _module_exists(config.module, config):
        raise UsageError(f"module: there is no module {config.module} in {workspace} or installed")


def _module_exists(module: str, config: RunConfig) -> bool:
    """Looks for the top-level package only, since going deeper would import it."""
    package = module.partition(".")[0]
    workspace = workspace_of(config)
    places = [str(workspace / entry) for entry in config.env.get("PYTHONPATH", "").split(":")]
    if importlib.machinery.PathFinder.find_spec(package, [str(workspace), *places]):
        return True
    return any(finder.find_spec(package, None) for finder in sys.meta_path)
