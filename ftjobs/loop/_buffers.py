"""Keeps a model's buffers, such as BatchNorm's statistics, independent of who computes what.

Each micro-batch starts with the buffers that the step began with. The step ends with those that
its first micro-batch has left, much as PyTorch's DDP takes rank 0's.
"""

import torch
from torch import Tensor, nn

from ftjobs.loop._team import NOTHING

_WORD = 8


class Buffers:
    def __init__(self, models: list[nn.Module], device: torch.device) -> None:
        self._device = device
        saved = {id(v) for each in models for v in each.state_dict(keep_vars=True).values()}
        # By name, because a module may put a new tensor in a buffer's place.
        self._names = [
            (module, name)
            for each in models
            for module in each.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if id(buffer) in saved
        ]

    def read(self) -> list[Tensor]:
        return [each.clone() for each in self._current()]

    def put(self, values: list[Tensor]) -> None:
        for buffer, value in zip(self._current(), values, strict=True):
            if buffer.shape != value.shape:
                raise RuntimeError(
                    f"a buffer of the shape {list(value.shape)} has changed it in a forward pass; "
                    "if it is a cache, register it with `persistent=False`"
                )
            buffer.copy_(value)

    def as_words(self, values: list[Tensor] | None) -> Tensor:
        """For `Team.largest`."""
        words = torch.full([sum(self._sizes())], NOTHING, device=self._device)
        for view, value in zip(self._views(words), values, strict=True) if values else ():
            view.copy_(value)
        return words

    def put_words(self, words: Tensor) -> None:
        self.put(self._views(words))

    def _current(self) -> list[Tensor]:
        return [getattr(module, name).detach() for module, name in self._names]

    def _sizes(self) -> list[int]:
        return [-(-each.nbytes // _WORD) for each in self._current()]

    def _views(self, words: Tensor) -> list[Tensor]:
        pairs = zip(words.split(self._sizes()) if self._names else (), self._current(), strict=True)
        return [own.view(each.dtype)[: each.numel()].view(each.shape) for own, each in pairs]
