"""Under `ftjobs check`, writes to rank 0's log what no comparison of the groups can show."""

import gc
import sys
import zlib
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from ftjobs.model.testimony import Batch, End, as_line
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.state.measures import measure
from ftjobs.worker.state.registered import RegisteredState, leaves, local_shard

_MAX_BATCHES = 5000


class Witness:
    def __init__(self, manager: Manager, state: RegisteredState) -> None:
        self._manager, self._state = manager, state
        self._hook: Any = None
        self._batches = 0
        self._schedules: list[Any] | None = None
        self._has_ended = False
        self.expect_a_batch()

    def expect_a_batch(self, *_: object) -> None:
        if not self._hook and self._manager.rank == 0 and self._batches < _MAX_BATCHES:
            self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._see)

    def tell_the_end(self) -> None:
        step = self._manager.public.state_dict()["step"]
        if step and self._manager.is_exact and not self._has_ended:
            tensors = {n: v for n, v in leaves(self._state.read()) if torch.is_tensor(v)}
            _write(End(step, _digest(tensors)))
        self._has_ended = True

    def _see(self, module: Any, inputs: Any) -> None:
        if torch.compiler.is_compiling() or not (self._hook and torch.is_grad_enabled()):
            return
        if not (tensors := {n: local_shard(v) for n, v in leaves(inputs) if torch.is_tensor(v)}):
            return
        self._hook, self._batches = self._hook.remove(), self._batches + 1
        if self._schedules is None:
            self._schedules = [
                each for each in gc.get_objects() if LRScheduler in type(each).__mro__
            ]
        scheduled = max((getattr(each, "last_epoch", 0) for each in self._schedules), default=0)
        step = self._manager.public.state_dict()["step"]
        _write(Batch(step, _digest(tensors), int(scheduled)))


def _digest(tensors: dict[str, Any]) -> int:
    measures = measure(tensors)
    return zlib.crc32(repr([(name, measures[name].bits) for name in sorted(measures)]).encode())


def _write(record: Batch | End) -> None:
    sys.stderr.write(f"\n{as_line(record)}\n")
    sys.stderr.flush()
