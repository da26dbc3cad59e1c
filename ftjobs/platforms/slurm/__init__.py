"""Slurm, through sbatch, squeue and scancel. It needs no sacct, which many sites lack."""

from ftjobs.model.config import RunConfig
from ftjobs.platforms.interface import Platform


class Slurm(Platform):
    def detect(self) -> tuple[bool, str]:
        from ftjobs.platforms.slurm.backend import controller_answers

        found = controller_answers()
        return found, "its controller answers" if found else "no Slurm controller answers"

    def with_defaults(self, config: RunConfig) -> RunConfig:
        from ftjobs.platforms.slurm.backend import wants_gpus

        unset = config.resources.gpu is None
        return config.with_a_gpu_per_worker() if unset and wants_gpus(config) else config

    def mend_torchx(self) -> None:
        from ftjobs.platforms.slurm.backend import let_torchx_describe_queued_jobs

        let_torchx_describe_queued_jobs()


PLATFORM = Slurm(__name__)
