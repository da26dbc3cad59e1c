"""Our own hook for torchft's DDP, which makes it work as PyTorch's does.

The buckets' allreduces run beside the backward pass, and are waited for after the last. A failed
one kills nobody. And a parameter is updated if any group has used it.

DDP asks its process group who has used what, and torchft's is a dummy. The answer travels in the
gradients instead: a group gives -0.0 for a parameter that it has not used. That changes no sum,
and the sum is -0.0 only if no group has used it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torchft

from ftjobs.worker.adapter import patching
from ftjobs.worker.adapter.torch_internals import version_of


@functools.cache
def replace_its_hook(overlaps: bool | None) -> None:
    """Unless `overlaps` is given, a GPU waits for each bucket, as under torchft."""
    kind: Any = torchft.ddp.DistributedDataParallel
    torchfts_hook = kind._comm_hook

    def register(original: Callable[..., None], ddp: Any, manager: Any, hook: Any) -> None:
        if hook is torchfts_hook:
            buckets = Buckets(ddp, overlaps)
            patching.wrap(ddp.process_group, "allreduce", buckets.tell_what_was_used)
            hook = buckets.reduce
        original(ddp, manager, hook)

    patching.wrap(kind, "register_comm_hook", register)


class Buckets:
    def __init__(self, ddp: Any, overlaps: bool | None) -> None:
        self._overlaps = overlaps
        named = ddp.module.named_parameters()  # in the order of DDP's flags
        self._weights = [
            w for n, w in named if w.requires_grad and n not in ddp.parameters_to_ignore
        ]
        # By the id of a weight that this group has not used, its place in a bucket.
        self._unused: dict[int, Any] = {}
        self._under_way: list[tuple[Any, torch.futures.Future[torch.Tensor], torch.Tensor]] = []

    def reduce(self, manager: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        buffer, result = bucket.buffer(), torch.futures.Future[torch.Tensor]()
        if bucket.index() == 0:  # the last backward pass may have raised
            self._under_way = []
        self._under_way.append((self._start(manager, bucket, buffer), result, buffer))
        if bucket.is_last() or not (buffer.is_cpu if self._overlaps is None else self._overlaps):
            for work, future, gradients in self._under_way:
                work.wait()  # after an error the step is dropped, so the values do not matter
                future.set_result(gradients)
            self._under_way = []
        return result

    def tell_what_was_used(self, dummy: Callable[..., Any], flags: Any, *options: Any) -> Any:
        flags[0].fill_(1)
        for index, weight in enumerate(self._weights if self._unused else ()):
            result = self._unused.pop(id(weight), None)
            if result is not None and _is_negative_zero(result):
                flags[0][index] = 0
        return dummy(flags, *options)

    def _start(self, manager: Any, bucket: Any, buffer: Any) -> Any:
        if buffer.is_sparse or buffer.is_complex():
            return manager.allreduce(buffer)
        contents = BucketContents(buffer, bucket)
        self._unused.update(contents.unused)
        buffer.contents = contents
        buffer.zero_ = lambda: contents.mark_the_unused(buffer.fill_(0))  # torchft's, for a healer
        try:
            return manager.allreduce(buffer)
        finally:
            del buffer.contents, buffer.zero_


class BucketContents:
    """DDP has copied them from the weights' gradients, which stay as they are until its end."""

    def __init__(self, buffer: Any, bucket: Any) -> None:
        self._buffer = buffer
        pairs = list(zip(bucket.parameters(), bucket.gradients(), strict=True))
        self.unused = {id(weight): place for weight, place in pairs if weight.grad is None}
        self._used = [(w.grad, version_of(w.grad), p) for w, p in pairs if w.grad is not None]
        # DDP lays each out like its weight.
        self._is_in_order = all(weight.is_contiguous() for weight, _ in pairs)
        first = buffer.storage_offset()
        self._starts = tuple(p.storage_offset() - first for _, p in pairs if p.numel())
        self._mark()
        self._version = version_of(buffer)

    def exist_elsewhere(self) -> bool:
        """Whether `write_again` would give the bucket just what it has now."""
        is_apart = all(each.data_ptr() != place.data_ptr() for each, _, place in self._used)
        return is_apart and self._is_in_order and version_of(self._buffer) == self._version

    def write_again(self) -> None:
        for gradient, _, place in self._used:
            place.copy_(gradient)
        self._mark()
        if any(version_of(gradient) != version for gradient, version, _ in self._used):
            raise RuntimeError("ftjobs: the script has changed a gradient that was to be kept")

    def mark_the_unused(self, buffer: Any) -> Any:
        for place in self.unused.values():
            place.fill_(-0.0)
        return buffer

    def _mark(self) -> None:
        starts = _on_device(self._starts, self._buffer.device)
        self._buffer[starts] += 0.0  # a real gradient can be -0.0 too
        self.mark_the_unused(self._buffer)


@functools.lru_cache(maxsize=4096)
def _on_device(places: tuple[int, ...], device: Any) -> Any:
    return torch.tensor(places, dtype=torch.int64, device=device)


def _is_negative_zero(tensor: Any) -> bool:
    return bool(((tensor == 0) & tensor.signbit()).all())
