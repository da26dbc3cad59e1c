"""Keeps one group's NaN, infinite or far too large gradients out of every group's weights.

A rank measures each tensor that it reduces, in one pass on its device. If the tensor is not finite,
the rank makes its first element NaN, and the allreduce carries that to every group. Before the
vote, an allreduce of two numbers compares the sizes. So all vote the same way, from numbers that
they read once torchft has waited for the device.
"""

import collections
import contextlib
import math
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed import ReduceOp

from ftjobs.model import worker_messages as messages
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.adapter.stages import Reduction, Vote
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.state.registered import local_shard

# How many times beyond both its own history and its peers a gradient must be.
_WORTH_TELLING, _WORTH_DROPPING = 100, 1000
_SIZES_KEPT = 8
# Up to this size, a look at the results is quicker than another allreduce.
_SMALL_BYTES = 16 << 20
_USUAL_OVERFLOWS_IN_A_ROW = 8
_OVERFLOW_PAUSE_SECS = 0.5


class LossScaling:
    """A GradScaler makes infinities on purpose, and skips those steps itself."""

    def __init__(self) -> None:
        self.scaler: Any = None

    def notice(self, scaler: Any) -> None:
        self.scaler = scaler


class GradientGuard:
    def __init__(self, manager: Manager, link: AgentLink, loss_scaling: LossScaling) -> None:
        self._manager, self._link, self._scaling = manager, link, loss_scaling
        self._takes_local_steps = False
        # For each of this round's allreduces: the input's largest size, and one element of the
        # result.
        self._checks: list[list[Any]] = []
        # Over all groups: the largest size that has jumped, and the largest that has not.
        self._extremes: Any = None
        self._bytes = 0
        # While they are small: the sizes of this round's results, which all groups see alike.
        self._result_sizes: dict[int, float] = {}
        self._last_result = (-1, 0.0)
        self._recent: collections.deque[float] = collections.deque(maxlen=_SIZES_KEPT)
        self._dropped_step: int | None = None
        self._overflows_in_a_row = 0

    @property
    def _scaler(self) -> Any:
        """Under LocalSGD and DiLoCo, what is reduced has no scale."""
        return None if self._takes_local_steps else self._scaling.scaler

    def end_skipped_round(self) -> None:
        """After an overflow, a GradScaler never calls the optimizer, and so there was no vote."""
        if self._checks and self._scaler:
            self._judge_own(self._take_checks()[0], self._manager.public.current_step() + 1)
        self._checks, self._result_sizes, self._bytes = [], {}, 0

    def note_local_step(self) -> None:
        self._takes_local_steps = True

    def mark_if_not_finite(self, reduction: Reduction) -> None:
        if not (values := gradients_in(reduction)).numel():
            return
        low, high = torch.aminmax(values)
        size, first = torch.maximum(-low, high), values[(0,) * values.ndim]
        if not self._scaler:
            # By exactly 1, or by NaN. Through `data`, a bucket still counts as unchanged.
            first.data.mul_(size * 0 + 1)
        self._checks.append(check := [size, first])
        self._bytes += values.nbytes
        is_small = values.is_cpu and self._bytes <= _SMALL_BYTES

        @contextlib.contextmanager
        def keep_only_the_element() -> Iterator[None]:
            yield
            check[1] = check[1].clone()  # a view would keep the whole tensor in memory
            if is_small:
                self._result_sizes[id(check)] = float(values.abs().max())

        reduction.while_awaited.append(keep_only_the_element)

    def compare_sizes(self) -> None:
        torchfts, self._extremes = self._manager.public, None
        if not self._checks or torchfts.num_participants() < 2 or self._results_are_usual():
            return
        device = self._checks[0][0].device
        size = torch.stack([check[0].to(device) for check in self._checks]).max().float()
        size, usual = size.nan_to_num(0, posinf=0), self._usual_size()
        is_first_try = self._dropped_step != torchfts.current_step() + 1
        has_jumped = (size > _WORTH_DROPPING * usual) & is_first_try
        self._extremes = torch.stack([size * has_jumped, size * (size <= _WORTH_TELLING * usual)])
        self._manager.reduce_to_largest(self._extremes)

    def judge(self, vote: Vote) -> None:
        if not self._checks:
            return
        size, results_are_finite = self._take_checks()
        jumped, calm = self._extremes.tolist() if self._extremes is not None else (0, 0)
        if not vote.in_favour:  # the sizes may not have been compared
            jumped = calm = 0
        drops = jumped > _WORTH_DROPPING * calm > 0
        if vote.in_favour or size == math.inf:  # or else a spike could pass for the usual size
            self._judge_own(size, vote.step, calm, drops)
        is_poisoned = not (results_are_finite or self._scaler)
        if vote.in_favour and (is_poisoned or drops):
            what = "are not finite" if is_poisoned else "have a spike"
            error = FloatingPointError(f"ftjobs: some group's gradients {what}")
            self._manager.public.report_error(error)
            vote.in_favour = False

    def _results_are_usual(self) -> bool:
        """Then no group can have had a spike. Only those in one quorum have seen the same."""
        (quorum_id, last), sizes = self._last_result, self._result_sizes
        size = max(sizes.values()) if len(sizes) == len(self._checks) else math.nan
        self._last_result = self._manager.quorum_id, size
        diluted = _WORTH_TELLING / self._manager.public.num_participants() / 2
        return quorum_id == self._manager.quorum_id and size < diluted * last

    def _take_checks(self) -> tuple[float, bool]:
        """This rank's largest size, and whether no result has the mark."""
        device = self._checks[0][0].device
        pairs = torch.stack([each.to(device) for check in self._checks for each in check])
        numbers = pairs.tolist()
        self._checks, self._result_sizes, self._bytes = [], {}, 0
        size = max(numbers[::2]) if all(map(math.isfinite, numbers[::2])) else math.inf
        return size, all(map(math.isfinite, numbers[1::2]))

    def _usual_size(self) -> float:
        """A new level counts from its first step on."""
        return max(statistics.median(self._recent), self._recent[-1]) if self._recent else 0

    def _judge_own(self, size: float, step: int, peers: float = 0, drops: bool = False) -> None:
        if not self._manager.public.is_participating():  # torchft gave zeros in their place
            return
        if size == math.inf:
            self._tell_of_bad_gradients(step)
            return
        self._overflows_in_a_row, yardstick = 0, max(peers, self._usual_size())
        is_the_cause = drops and size > _WORTH_DROPPING * yardstick
        if peers and size > _WORTH_TELLING * yardstick:
            self._link.send(messages.Spiked(step, round(min(size / peers, 1e300), 0), is_the_cause))
        if is_the_cause:
            self._dropped_step = step
        else:
            self._recent.append(size)

    def _tell_of_bad_gradients(self, step: int) -> None:
        scale = self._scaler and self._scaler.get_scale()
        lasting = self._takes_local_steps
        self._link.send(messages.GaveBadGradients(step, self._manager.quorum_id, lasting, scale))
        self._overflows_in_a_row += scale is not None
        if self._overflows_in_a_row > _USUAL_OVERFLOWS_IN_A_ROW:
            # Each one halves the scale. With quick steps, none would be left when the runner acts.
            time.sleep(_OVERFLOW_PAUSE_SECS)


def gradients_in(reduction: Reduction) -> Any:
    """The values of an allreduce's tensor, or none if they are not gradients or weights.

    A single number, or a maximum, is likely to be a metric, and that may be infinite by design.
    """
    adds = reduction.operation == ReduceOp.AVG or reduction.operation == ReduceOp.SUM
    values = local_shard(reduction.tensor).detach()
    is_dense_float = values.is_floating_point() and values.itemsize > 1 and not values.is_sparse
    return values if adds and is_dense_float and values.numel() > 1 else torch.empty(0)
