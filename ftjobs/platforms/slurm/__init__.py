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
        from ftjobs.platforms.slurm.environment import with_inherited_options

        config = with_inherited_options(config)  # first, since it can name the cluster to ask
        if config.resources.gpu is None and wants_gpus(config):
            return with_inherited_options(config.with_a_gpu_per_worker())
        return config

    def mend_torchx(self) -> None:
        from ftjobs.platforms.slurm import torchx_mends

        torchx_mends.apply()


PLATFORM = Slurm(__name__)
