"""Which of the user's variables Slurm's commands may see. A job inherits what sbatch saw."""

import os
import re

from ftjobs.model.config import RunConfig
from ftjobs.platforms.slurm import sbatch

# Inherited from a job or an MPI step that submits, these would describe the wrong allocation.
_OF_ANOTHER_JOB = re.compile(
    r"(?!SLURM_CONF|SLURM_JWT)(SLURM_|SLURMD_|SRUN_|SQUEUE_|SCANCEL_|PMIX?_).*"
    r"|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
# These defaults suit every job of a run. Others would give the runner GPUs, make job arrays, or
# keep the environment from the workers.
_SBATCH_DEFAULTS = {
    *("ACCOUNT", "PARTITION", "QOS", "RESERVATION", "TIMELIMIT", "WCKEY"),
    *("CONSTRAINT", "NETWORK", "MEM_PER_NODE", "MEM_PER_CPU"),
}


def for_commands() -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if _is_passed_on(name)}
    if "SLURM_JOB_ID" in os.environ:
        env.pop("TMPDIR", None)  # often private to this job
    return env


def with_inherited_options(config: RunConfig) -> RunConfig:
    """Turns the defaults that cannot stay variables into options, which the run then records."""
    options = {}
    # The runner and later shells must ask the same cluster.
    cluster = os.environ.get("SLURM_CLUSTERS") or os.environ.get("SBATCH_CLUSTERS")
    if cluster and not sbatch.cluster_flags(config):
        options["clusters"] = cluster
    # Slurm refuses this one for a job with no GPU, such as the runner's.
    memory = os.environ.get("SBATCH_MEM_PER_GPU")
    if memory and config.resources.gpu and not sbatch.asks_for_memory(config):
        options["mem-per-gpu"] = memory
    return config.with_changes({"slurm": {"sbatch": config.slurm.sbatch | options}})


def _is_passed_on(name: str) -> bool:
    if name.startswith("SBATCH_"):
        return name.removeprefix("SBATCH_") in _SBATCH_DEFAULTS
    return not _OF_ANOTHER_JOB.fullmatch(name)
