"""Recognises a torchtitan checkout and builds the command for its fault-tolerant Llama 3."""

import re
from pathlib import Path

from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UsageError

RECIPE_MODULE = "ftjobs.examples.torchtitan_recipe"
_STEPS_PER_SYNC = 5
_DEBUG_MODEL_PARTS = 8  # six layers, the embedding and the head


def detect(workspace: Path) -> str | None:
    """The version of the torchtitan checkout at `workspace`, or None if it is not one."""
    if not (workspace / "torchtitan" / "train.py").is_file():
        return None
    try:
        version = (workspace / "assets" / "version.txt").read_text(errors="replace").strip()
    except OSError:
        version = ""
    return version or "unknown"


def command(
    config: RunConfig, workspace: Path, group: int, replica_count: int, checkpoint_dir: Path
) -> tuple[str, list[str]]:
    """The module that one group runs, and its arguments. The user's come last, so they win."""
    version = detect(workspace)
    if version is None:
        raise UsageError(f"{workspace} is not a torchtitan checkout: it has no torchtitan/train.py")
    if re.match(r"0\.4(\.|$)", version):
        _check_supported(config)
        return "torchtitan.train", [*_recipe_flags(config), *config.args]
    if version == "0.2.2":
        _check_supported(config)
        flags = _flags_for_0_2(config, group, replica_count, checkpoint_dir)
        return "ftjobs.worker.adapter.titan.v0_2", [*flags, *config.args]
    raise UsageError(
        f"the torchtitan in {workspace} has version {version} (from assets/version.txt), and "
        "ftjobs knows 0.4 and 0.2.2; check out one of those, or name what to run with -m"
    )


def _check_supported(config: RunConfig) -> None:
    if config.process_group not in (None, "gloo", "nccl"):
        raise UsageError(
            f"process_group: torchtitan has no {config.process_group}; use gloo or nccl"
        )
    if config.resources.gpu == 0:
        raise UsageError("resources.gpu: torchtitan does not train on CPUs; ask for GPUs")
    own_model = _user_gave(config, "--module", "--job.config_file", "--model.flavor")
    if config.semi_sync == "diloco" and config.num_fragments > _DEBUG_MODEL_PARTS and not own_model:
        raise UsageError(
            f"num_fragments: torchtitan's debug model splits into {_DEBUG_MODEL_PARTS} at most"
        )


def _recipe_flags(config: RunConfig) -> list[str]:
    """0.4 has no flags for fault tolerance, so the recipe reads the workers' variables."""
    if _user_gave(config, "--module") and not _user_gave(config, "--config"):
        raise UsageError("args: torchtitan's --module needs --config, the recipe function's name")
    return [f"--module={RECIPE_MODULE}", "--config=llama3"]


def _flags_for_0_2(
    config: RunConfig, group: int, replica_count: int, checkpoint_dir: Path
) -> list[str]:
    if config.semi_sync is None and _has_one_rank(config):
        # It averages between groups in an FSDP hook, and applies no FSDP on a single GPU.
        raise UsageError(
            "torchtitan 0.2.2 averages no gradients between groups of one GPU; "
            "raise nproc_per_node, or set semi_sync_method"
        )
    fragments = config.num_fragments if config.semi_sync == "diloco" else 1
    fault_tolerance = {
        "replica_id": group,
        "group_size": replica_count,
        "min_replica_size": config.min_replicas,
        "process_group": config.process_group or "nccl",
        "semi_sync_method": config.semi_sync,  # "None" overrides a method in the user's file
        "num_fragments": fragments,
        "sync_steps": _STEPS_PER_SYNC * fragments,
    }
    flags = [
        "--fault_tolerance.enable",
        *(f"--fault_tolerance.{name}={value}" for name, value in fault_tolerance.items()),
        "--checkpoint.enable",
        f"--checkpoint.folder={checkpoint_dir.absolute()}",
        "--checkpoint.no_last_save_model_only",  # a late restart has to be able to load it
    ]
    if not _user_gave(config, "--job.config_file"):
        flags.append("--model.name=llama3_ft")
    if not _user_gave(config, "--job.custom_config_module"):  # of two, the first would win
        flags.append("--job.custom_config_module=torchtitan.components.ft.config")
    return flags


def _has_one_rank(config: RunConfig) -> bool:
    one_per_gpu = config.nproc_per_node in ("auto", "gpu")
    per_node = config.resources.gpu if one_per_gpu else config.nproc_per_node
    return config.nodes == 1 and per_node == 1


def _user_gave(config: RunConfig, *flags: str) -> bool:
    """torchtitan takes dashes and underscores alike."""
    given = {argument.partition("=")[0].replace("_", "-") for argument in config.args}
    return any(flag.replace("_", "-") in given for flag in flags)
