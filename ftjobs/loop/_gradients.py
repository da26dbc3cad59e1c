"""Takes each micro-batch's gradients, sums them over all ranks, and puts the result in `.grad`.

What travels is a copy. So a rank still has its own sum when a round fails.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ftjobs.loop import _ranks
from ftjobs.loop._sums import ExactSums, PlainSums
from ftjobs.loop._team import Team
from ftjobs.worker.state.encoding import is_sharded
from ftjobs.worker.state.registered import local_shard

_BUCKET_BYTES = 25 << 20
# Kernels are faster on a gradient that begins at such a multiple.
_ALIGNMENT = 64


@dataclass
class _Bucket:
    dtype: torch.dtype
    device: torch.device
    is_sharded: bool
    # By the parameters' numbers.
    places: dict[int, slice] = field(default_factory=dict)
    size: int = 0
    # Its memory is kept from step to step, because touching new memory is slow.
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def tensor(self, name: str, size: int, dtype: torch.dtype) -> Tensor:
        if name not in self.tensors:
            self.tensors[name] = torch.empty(size, dtype=dtype, device=self.device)
        return self.tensors[name]


class Gradients:
    def __init__(
        self,
        parameters: list[Any],
        sums: PlainSums | ExactSums,
        team: Team,
        on_a_stray: Callable[[], None],
    ) -> None:
        """`on_a_stray` is called for a gradient from any other backward pass than ours."""
        self._parameters = {n: each for n, each in enumerate(parameters) if each.requires_grad}
        self._sums, self._team, self._on_a_stray = sums, team, on_a_stray
        self._buckets = _buckets_of(self._parameters)
        self._overlaps = team.device.type == "cpu" or team.manager.overlaps_on_a_gpu
        self._is_in_backward = False
        # During the last backward pass, the parameters that have had their gradient.
        self._ready: set[int] | None = None
        self._waits: list[Callable[[], None]] = []
        # A gradient came after its bucket had left.
        self.must_send_again = False
        self._hooks = [
            each.register_post_accumulate_grad_hook(functools.partial(self._note_gradient, number))
            for number, each in self._parameters.items()
        ]

    def fits(self, parameters: list[Any]) -> bool:
        trained = {n: id(each) for n, each in enumerate(parameters) if each.requires_grad}
        return trained == {n: id(each) for n, each in self._parameters.items()}

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin(self) -> None:
        self._waits, self.must_send_again = [], False
        for parameter in self._parameters.values():
            parameter.grad = None

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self._is_in_backward, self._ready = True, set() if is_last and self._overlaps else None
        try:
            loss.backward()
        finally:
            self._is_in_backward, self._ready = False, None
        for number, parameter in self._parameters.items():
            if parameter.grad is not None:
                self._take(number, parameter)

    def reduce(self) -> None:
        for bucket in self._buckets[len(self._waits) :]:
            self._send(bucket)
        while self._waits:  # each would keep its connections open, even after an abort
            self._waits.pop(0)()

    def abandon(self) -> None:
        """An allreduce that has failed may go on writing to its tensor."""
        for bucket in self._buckets:
            bucket.tensors = {}

    def deliver(self, used: set[int], divisor: float) -> None:
        """A parameter that no rank has used keeps None, as under PyTorch's DDP."""
        for bucket in self._buckets:
            whole = bucket.tensors["whole"]
            if "part" in bucket.tensors:
                _ranks.gather(whole, bucket.tensors["part"])
            # FSDP has divided by the number of ranks.
            if (own := divisor / (self._team.ranks if bucket.is_sharded else 1)) != 1:
                whole.div_(own)
            if whole.dtype != bucket.dtype:
                whole = bucket.tensor("result", len(whole), bucket.dtype).copy_(whole)
            for number in used & bucket.places.keys():
                parameter = self._parameters[number]
                parameter.grad = _laid_out_like(parameter, whole[bucket.places[number]])

    def _note_gradient(self, number: int, parameter: Any) -> None:
        if not self._is_in_backward:
            self._on_a_stray()
        elif not is_sharded(parameter):  # FSDP calls this in a stream of its own
            self._take(number, parameter)
            self._send_what_is_ready(number)

    def _take(self, number: int, parameter: Any) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:  # a custom function has given none
            return
        if gradient.is_sparse:
            raise TypeError("the loop cannot sum sparse gradients; remove `sparse=True`")
        self._sums.add(number, local_shard(gradient).detach().reshape(-1))

    def _send_what_is_ready(self, number: int) -> None:
        """In the same order on all ranks."""
        if self._ready is None:
            return
        if number in self._ready:  # as for a shared layer under reentrant checkpointing
            self.must_send_again, self._overlaps, self._ready = True, False, None
            return
        self._ready.add(number)
        for bucket in self._buckets[len(self._waits) :]:
            if not bucket.places.keys() <= self._ready:
                break
            self._send(bucket)

    def _send(self, bucket: _Bucket) -> None:
        """Each rank of a group that holds whole weights takes one part to the other groups."""
        parts = 1 if bucket.is_sharded else self._team.ranks
        part_size, dtype = (
            _round_up(bucket.size, parts) // parts,
            self._sums.wire_type(bucket.dtype),
        )
        sent = whole = bucket.tensor("whole", part_size * parts, dtype)
        end = 0
        for number, place in bucket.places.items():
            whole[end : place.start], end = 0, place.stop  # or a NaN in the padding would stay
            self._sums.write(number, whole[place])
        whole[end:] = 0
        if parts > 1:
            _ranks.sum_and_scatter(sent := bucket.tensor("part", part_size, dtype), whole)
        self._waits.append(self._team.manager.start_allreduce(sent, ReduceOp.SUM))


def _buckets_of(parameters: dict[int, Any]) -> list[_Bucket]:
    """The last parameters come first, as they do in a backward pass."""
    buckets: list[_Bucket] = []
    open_ones: dict[object, _Bucket] = {}
    for number, parameter in reversed(parameters.items()):
        shard = local_shard(parameter)
        kind = shard.dtype, shard.device, is_sharded(parameter)
        if kind not in open_ones or open_ones[kind].size * shard.itemsize >= _BUCKET_BYTES:
            buckets.append(_Bucket(*kind))
            open_ones[kind] = buckets[-1]
        bucket = open_ones[kind]
        bucket.places[number] = slice(bucket.size, bucket.size + shard.numel())
        bucket.size = _round_up(bucket.size + max(1, shard.numel()), _ALIGNMENT)
    return buckets


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _laid_out_like(parameter: Any, values: Tensor) -> Tensor:
    shard = local_shard(parameter.detach())
    values = values.view(shard.shape)
    if not shard.is_contiguous():
        values = torch.empty_like(shard).copy_(values)
    if not is_sharded(parameter):
        return values
    from torch.distributed.tensor import DTensor

    whole: dict[str, Any] = {"shape": parameter.shape, "stride": parameter.stride()}
    return DTensor.from_local(values, parameter.device_mesh, parameter.placements, **whole)
