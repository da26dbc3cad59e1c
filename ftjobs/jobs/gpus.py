"""A node's GPUs, found without torch so that no process of ours touches CUDA."""

import os
import re
from collections.abc import Mapping
from itertools import takewhile

from ftjobs.jobs import nvml
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UsageError


def visible_gpus(config: RunConfig) -> list[str]:
    """This node's GPUs, by the names that CUDA_VISIBLE_DEVICES takes."""
    env: Mapping[str, str] = {**os.environ, **config.env}
    if "CUDA_VISIBLE_DEVICES" in env:
        names = [name.strip() for name in env["CUDA_VISIBLE_DEVICES"].split(",")]
        # CUDA stops at the first entry that cannot name a GPU, such as -1.
        return list(takewhile(re.compile(r"\d+|(GPU|MIG)-.+").fullmatch, names))
    return [str(index) for index in range(nvml.count())]


def were_chosen_by_hand(config: RunConfig) -> bool:
    """If so, their numbers are in CUDA's own order, and another order would mean other cards."""
    inherited = os.environ if config.platform.one_machine else {}
    return "CUDA_VISIBLE_DEVICES" in {**inherited, **config.env}


def workers_per_node(config: RunConfig, gpus: list[str]) -> int:
    if isinstance(config.nproc_per_node, int):
        return config.nproc_per_node
    if config.nproc_per_node == "gpu" and not gpus:
        raise UsageError("nproc_per_node: gpu was asked for, but no GPU is visible")
    if config.nproc_per_node == "cpu" or not gpus:
        return config.resources.cpu or len(os.sched_getaffinity(0))
    if not config.platform.one_machine:
        return len(gpus)
    return config.resources.gpu or max(1, len(gpus) // (config.replica_count * config.nodes))


def gpus_for(config: RunConfig, gpus: list[str], group: int, node: int) -> list[str]:
    """The GPUs for this node's workers.

    On a cluster the scheduler has already chosen them. On one machine each group takes the next
    few, and groups share once there are no more.
    """
    if not config.platform.one_machine or not gpus:
        return gpus
    return [gpus[turn % len(gpus)] for turn in _turns(config, gpus, group, node)[: len(gpus)]]


def are_shared(config: RunConfig, gpus: list[str], group: int, node: int) -> bool:
    """Whether this node gets a GPU that an earlier one has."""
    if not config.platform.one_machine or not gpus:
        return False
    return _turns(config, gpus, group, node).stop > len(gpus)


def _turns(config: RunConfig, gpus: list[str], group: int, node: int) -> range:
    each = config.resources.gpu
    if each is None:
        each = workers_per_node(config, gpus)
    first = (group * config.nodes + node) * each
    return range(first, first + each)
