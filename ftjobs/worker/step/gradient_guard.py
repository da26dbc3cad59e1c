"""Keeps one group's NaN or infinite gradients out of every group's weights.

A rank measures each tensor that it reduces, in one pass on its device. If the tensor is not finite,
the rank makes its first element NaN, and the allreduce carries that to every group. So all vote the
same way, from one element of each result, which they read once torchft has waited for the device.
"""

import collections
import contextlib
import math
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed import ReduceOp

from ftjobs.model import worker_messages as messages
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.adapter.stages import Reduction, Vote
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.state.registered import local_shard

# The runner compares the groups' sizes in regular steps, and in any step where one jumps.
_REGULAR_STEPS = 50
_JUMP = 10
_SIZES_KEPT = 8


class LossScaling:
    """A GradScaler makes infinities on purpose, and skips those steps itself."""

    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self.is_used = False

    def notice(self) -> None:
        if not self.is_used:
            self._link.send(messages.Warned("with a GradScaler, gradients are not guarded"))
        self.is_used = True


class GradientGuard:
    def __init__(self, manager: Manager, link: AgentLink, loss_scaling: LossScaling) -> None:
        self._manager, self._link, self._loss_scaling = manager, link, loss_scaling
        self._takes_local_steps = False
        # For each of this round's allreduces: the input's largest size, and one element of the
        # result.
        self._checks: list[list[Any]] = []
        self._recent: collections.deque[float] = collections.deque(maxlen=_SIZES_KEPT)
        self.sizes: list[tuple[int, float]] = []

    def forget_checks(self) -> None:
        self._checks.clear()

    def note_local_step(self) -> None:
        self._takes_local_steps = True

    def mark_if_not_finite(self, reduction: Reduction) -> None:
        if self._loss_scaling.is_used or not (values := gradients_in(reduction)).numel():
            return
        low, high = torch.aminmax(values)
        size, first = torch.maximum(-low, high), values[(0,) * values.ndim]
        first.mul_(size * 0 + 1)  # by exactly 1, or by NaN
        self._checks.append(check := [size, first])

        @contextlib.contextmanager
        def keep_only_the_element() -> Iterator[None]:
            yield
            check[1] = check[1].clone()  # a view would keep the whole tensor in memory

        reduction.while_awaited.append(keep_only_the_element)

    def judge(self, vote: Vote) -> None:
        if not self._checks:
            return
        device = self._checks[0][0].device
        pairs = torch.stack([each.to(device) for check in self._checks for each in check])
        self._checks.clear()
        numbers = pairs.tolist()
        if self._manager.public.is_participating():  # or else torchft gave zeros in their place
            self._judge_own(numbers[::2], vote.step)
        if vote.in_favour and not all(map(math.isfinite, numbers[1::2])):
            error = FloatingPointError("ftjobs: some group's gradients are not finite")
            self._manager.public.report_error(error)
            vote.in_favour = False

    def _judge_own(self, sizes: list[float], step: int) -> None:
        if not all(map(math.isfinite, sizes)):
            quorum_id = self._manager.quorum_id
            self._link.send(messages.GaveBadGradients(step, quorum_id, self._takes_local_steps))
            return
        size, recent = max(sizes), self._recent
        if not recent or step % _REGULAR_STEPS == 0 or size > _JUMP * statistics.median(recent):
            self.sizes = [*self.sizes[1 - _SIZES_KEPT :], (step, float(f"{min(size, 1e308):.2e}"))]
        recent.append(size)


def gradients_in(reduction: Reduction) -> Any:
    """The values of an allreduce's tensor, or none if they are not gradients or weights.

    A single number, or a maximum, is likely to be a metric, and that may be infinite by design.
    """
    adds = reduction.operation == ReduceOp.AVG or reduction.operation == ReduceOp.SUM
    values = local_shard(reduction.tensor).detach()
    is_dense_float = values.is_floating_point() and values.itemsize > 1 and not values.is_sparse
    return values if adds and is_dense_float and values.numel() > 1 else torch.empty(0)
