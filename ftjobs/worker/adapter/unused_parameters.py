"""Makes torchft's DDP update a parameter that any group has used, as PyTorch's own does.

DDP asks its process group who has used what, and torchft's is a dummy. The answer travels in the
gradients instead: a group gives -0.0 for a parameter that it has not used. That changes no sum,
and the sum is -0.0 only if no group has used it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torchft

from ftjobs.worker.adapter import patching


@functools.cache
def share() -> None:
    unused: dict[int, Any] = {}

    def reduce(original: Callable[..., Any], manager: Any, bucket: Any) -> Any:
        if (buffer := bucket.buffer()).is_sparse or buffer.is_complex():
            return original(manager, bucket)
        pairs = zip(bucket.parameters(), gradients := bucket.gradients(), strict=True)
        own = {id(weight): gradient for weight, gradient in pairs if weight.grad is None}
        unused.update(own)

        def mark(tensor: Any) -> Any:
            for gradient in own.values():
                gradient.fill_(-0.0)
            return tensor

        first = buffer.storage_offset()
        starts = (each.storage_offset() - first for each in gradients if each.numel())
        buffer[_on_device(tuple(starts), buffer.device)] += 0.0  # a real gradient can be -0.0 too
        mark(buffer).zero_ = lambda: mark(buffer.fill_(0))  # torchft does that to a healer's
        try:
            return original(manager, bucket)
        finally:
            del buffer.zero_

    def construct(init: Callable[..., None], ddp: Any, *args: Any, **kwargs: Any) -> None:
        def answer(dummy: Callable[..., Any], flags: Any, *options: Any) -> Any:
            flags[0].fill_(1)
            for index, weight in enumerate(weights if unused else ()):
                result = unused.pop(id(weight), None)
                if result is not None and _is_negative_zero(result):
                    flags[0][index] = 0
            return dummy(flags, *options)

        init(ddp, *args, **kwargs)
        named = ddp.module.named_parameters()  # in the order of DDP's flags
        weights = [w for n, w in named if w.requires_grad and n not in ddp.parameters_to_ignore]
        patching.wrap(ddp.process_group, "allreduce", answer)

    kind: Any = torchft.ddp.DistributedDataParallel
    patching.wrap(kind, "__init__", construct)
    patching.wrap(kind, "_comm_hook", reduce)
    kind._comm_hook = staticmethod(kind._comm_hook)


@functools.lru_cache(maxsize=4096)
def _on_device(places: tuple[int, ...], device: Any) -> Any:
    return torch.tensor(places, dtype=torch.int64, device=device)


def _is_negative_zero(tensor: Any) -> bool:
    return bool(((tensor == 0) & tensor.signbit()).all())
