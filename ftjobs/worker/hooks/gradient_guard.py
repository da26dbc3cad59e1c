"""Keeps one group's NaN or infinite gradients out of every group's weights.

A rank measures each tensor that it reduces, in one pass on its device. If the tensor is not finite,
the rank makes its first element NaN, and the allreduce carries that to every group. So all vote the
same way, from one element of each result, which they read once torchft has waited for the device.
"""

import collections
import contextlib
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from ftjobs.model import worker_messages as messages
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.hooks import patching

# The runner compares the groups' sizes in regular steps, and in any step where one jumps.
_REGULAR_STEPS = 50
_JUMP = 10
_SIZES_KEPT = 8


class GradientGuard:
    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self._scales_its_loss = self._takes_local_steps = False
        # For each of this round's allreduces: the input's largest size, and one element of the
        # result.
        self._checks: list[list[Any]] = []
        self._recent: collections.deque[float] = collections.deque(maxlen=_SIZES_KEPT)
        self.sizes: list[tuple[int, float]] = []

    def watch_for_loss_scaling(self) -> None:
        """A GradScaler makes infinities on purpose, and skips those steps itself."""
        import torch

        def stand_down() -> None:
            if not self._scales_its_loss:
                self._link.send(messages.Warned("with a GradScaler, gradients are not guarded"))
            self._scales_its_loss = True

        # Every enabled scaler calls this when it scales its first loss.
        patching.before(torch.amp.GradScaler, "_lazy_init_scale_growth_tracker", stand_down)

    def attach(self, manager: Any) -> None:
        patching.require(manager, "_quorum_id")
        self._manager = manager
        manager._client = patching.Patchable(manager._client)
        patching.wrap(manager._client, "should_commit", self._vote)
        patching.wrap(manager, "allreduce", self._allreduce)
        patching.before(manager, "start_quorum", self._checks.clear)
        patching.before(manager, "disallow_state_dict_read", self._note_local_step)

    def _note_local_step(self) -> None:
        self._takes_local_steps = True

    def _allreduce(self, reduce: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        import torch

        if self._scales_its_loss or not (values := gradients_in(tensor, *args, **kwargs)).numel():
            return reduce(tensor, *args, **kwargs)
        low, high = torch.aminmax(values)
        size, first = torch.maximum(-low, high), values[(0,) * values.ndim]
        first.mul_(size * 0 + 1)  # by exactly 1, or by NaN
        self._checks.append(check := [size, first])

        @contextlib.contextmanager
        def keep_only_the_element() -> Iterator[None]:
            yield
            check[1] = check[1].clone()  # a view would keep the whole tensor in memory

        work = reduce(tensor, *args, **kwargs)
        patching.around_wait(work, keep_only_the_element)
        return work

    def _vote(
        self, vote: Callable[..., bool], rank: int, step: int, in_favour: bool, **options: Any
    ) -> bool:
        import torch

        if self._checks:
            device = self._checks[0][0].device
            pairs = torch.stack([each.to(device) for check in self._checks for each in check])
            self._checks.clear()
            numbers = pairs.tolist()
            if self._manager.is_participating():  # or else torchft gave zeros in their place
                self._judge_own(numbers[::2], step + 1)
            if in_favour and not all(map(math.isfinite, numbers[1::2])):
                error = FloatingPointError("ftjobs: some group's gradients are not finite")
                self._manager.report_error(error)
                in_favour = False
        return vote(rank, step, in_favour, **options)

    def _judge_own(self, sizes: list[float], step: int) -> None:
        if not all(map(math.isfinite, sizes)):
            quorum_id = self._manager._quorum_id
            self._link.send(messages.GaveBadGradients(step, quorum_id, self._takes_local_steps))
            return
        size, recent = max(sizes), self._recent
        if not recent or step % _REGULAR_STEPS == 0 or size > _JUMP * statistics.median(recent):
            self.sizes = [*self.sizes[1 - _SIZES_KEPT :], (step, float(f"{min(size, 1e308):.2e}"))]
        recent.append(size)


def gradients_in(tensor: Any, should_quantize: bool = False, reduce_op: Any = None) -> Any:
    """The values of an allreduce's tensor, or none if they are not gradients or weights.

    A single number, or a maximum, is likely to be a metric, and that may be infinite by design.
    """
    import torch

    operations = torch.distributed.ReduceOp
    adds = reduce_op is None or reduce_op == operations.AVG or reduce_op == operations.SUM
    values = getattr(tensor, "_local_tensor", tensor).detach()
    is_dense_float = values.is_floating_point() and values.itemsize > 1 and not values.is_sparse
    return values if adds and is_dense_float and values.numel() > 1 else torch.empty(0)
