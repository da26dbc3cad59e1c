"""What training on GPUs needs from a step."""

import os
from collections.abc import Mapping

import torch

from ftjobs.model.nccl import SURVIVAL_SETTINGS
from ftjobs.worker.adapter.stages import Reduction


class NcclSettings:
    """As they were when the worker started. torchtitan, for one, overwrites them."""

    def __init__(self, env_at_start: Mapping[str, str]) -> None:
        self._wanted = _settings_in(env_at_start)

    def restore(self) -> None:
        if _settings_in(os.environ) != self._wanted:  # setenv is not safe beside other threads
            os.environ.update(self._wanted)


def refuse_graph_capture(reduction: Reduction) -> None:
    if reduction.tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "ftjobs: a CUDA graph is capturing an allreduce between groups. Its replays would "
            "bypass torchft, and use a communicator that the next failure destroys. Keep the "
            "allreduce out of the graph, or turn CUDA graphs off."
        )


def _settings_in(env: Mapping[str, str]) -> dict[str, str]:
    return {name: env[name] for name in SURVIVAL_SETTINGS if name in env}
