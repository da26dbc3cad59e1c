"""Whether the ranks of a group send each other what could be gradients or activations."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup, distributed_c10d

from ftjobs.worker.adapter import patching

_MAX_METRICS = 16
_MAY_CARRY_METRICS = ("allreduce", "allgather", "barrier", "broadcast", "gather", "reduce")
_POINT_TO_POINT = ("send", "recv")


class RankTraffic:
    """torch counts every collective, also from C++. Those that Python starts can be looked into."""

    def __init__(self) -> None:
        self._count_at_start = _count_collectives()
        self._metrics, self._has_sent = 0, False
        self._originals = {n: vars(ProcessGroup)[n] for n in _MAY_CARRY_METRICS + _POINT_TO_POINT}
        for name in self._originals:
            patching.wrap(ProcessGroup, name, self._send if name in _POINT_TO_POINT else self._look)

    def close(self) -> bool:
        """Whether there was any, beside metrics and barriers. In doubt there was."""
        for name, original in self._originals.items():
            setattr(ProcessGroup, name, original)
        count = _count_collectives() - self._count_at_start
        return self._has_sent or not 0 <= count <= self._metrics

    def _send(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_sent = True
        return original(*args, **kwargs)

    def _look(self, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        if group in distributed_c10d._world.pg_map:
            self._metrics += not _has_many_floats(args)
        return original(group, *args, **kwargs)


def _has_many_floats(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_many_floats, value))
    return torch.is_tensor(value) and value.is_floating_point() and value.numel() > _MAX_METRICS


def _count_collectives() -> float:
    """NaN if a process group cannot tell."""
    with contextlib.suppress(RuntimeError, AttributeError):
        groups: Any = distributed_c10d._world.pg_map
        return float(sum(group._get_sequence_number_for_group() for group in groups))
    return float("nan")
