"""Which back end a run uses, and the defaults that depend on it."""

from __future__ import annotations

from ftjobs.config.model import RunConfig
from ftjobs.history.rundir import RunDir
from ftjobs.schedulers import sbatch, slurm
from ftjobs.schedulers.base import Backend
from ftjobs.schedulers.local import LocalBackend


def open_backend(run: RunDir, config: RunConfig) -> Backend:
    if config.scheduler == "slurm":
        return slurm.SlurmBackend(run, config)
    if config.scheduler == "kubernetes":
        from ftjobs.schedulers.kubernetes.backend import KubernetesBackend

        return KubernetesBackend(run, config)
    return LocalBackend(run, config)


def with_scheduler(config: RunConfig) -> RunConfig:
    """Settles `auto`, the Kubernetes context, and the GPU request where the user made none."""
    if config.scheduler == "auto":
        chosen = "slurm" if slurm.controller_answers() else "local"
        config = config.model_copy(update={"scheduler": chosen})
    if config.scheduler == "kubernetes":
        from ftjobs.schedulers.kubernetes.cluster import pinned

        config = config.model_copy(update={"kubernetes": pinned(config.kubernetes)})
    if config.resources.gpu is None and _wants_gpus(config):
        count = config.nproc_per_node if isinstance(config.nproc_per_node, int) else 1
        resources = config.resources.model_copy(update={"gpu": count})
        config = config.model_copy(update={"resources": resources})
    return config


def _wants_gpus(config: RunConfig) -> bool:
    if config.scheduler != "slurm":
        return config.scheduler == "kubernetes" and config.uses_nccl
    if config.nproc_per_node == "cpu":
        return False
    partition = sbatch.user_options(config.slurm.sbatch, "sbatch").get("partition")
    return config.uses_nccl or sbatch.asks_for_gpus(config) or slurm.has_gpus(partition)
