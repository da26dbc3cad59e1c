"""One step as the script sees it, and the errors for a script that uses it wrongly."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ftjobs.loop._refusals import misuse, too_early
from ftjobs.loop._rounds import Rounds


class Step:
    """Iterate over it for this rank's micro-batches. When that ends, the step is committed."""

    def __init__(self, rounds: Rounds, scale: Callable[[Any], Any], logged: dict[str, Any]) -> None:
        self._rounds, self._scale, self._position = rounds, scale, rounds.position
        self._has_begun = False
        self._loss: float | None = None
        self._logged = logged

    @property
    def number(self) -> int:
        """Counted from 1."""
        return self._position.steps_done + 1

    @property
    def epoch(self) -> int:
        """Counted from 0."""
        return self._position.epoch

    @property
    def loss(self) -> float:
        """The whole batch's mean."""
        if self._loss is None:
            raise too_early("step.loss is known only")
        return self._loss

    def __iter__(self) -> Iterator[Any]:
        if self._has_begun:
            raise misuse("a step gives its micro-batches only once")
        self._has_begun = True
        return self._micro_batches()

    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor | None = None) -> None:
        """`loss` is the micro-batch's mean. It counts by its samples, or else by `weight`."""
        if self._rounds.current is None or self._loss is not None:
            raise misuse("call step.backward() once for each micro-batch; add up several losses")
        if not (torch.is_tensor(loss) and loss.numel() == 1):
            raise misuse("step.backward() takes the micro-batch's mean loss, as a tensor")
        if weight is not None and not 0 <= weight < math.inf:
            raise ValueError(f"the weight must be a finite number, 0 or more, and is {weight}")
        self._rounds.backward(loss, None if weight is None else abs(float(weight)), self._scale)

    def log(self, **numbers: float | torch.Tensor) -> None:
        """Curves for `ftjobs status` and the report. The leader's numbers count."""
        for name, value in numbers.items():
            if not hasattr(value, "__float__") or (torch.is_tensor(value) and value.numel() != 1):
                raise TypeError(f"step.log() takes single numbers, and {name} is not one")
            if not all(each.is_replicate() for each in getattr(value, "placements", ())):
                raise TypeError(f"{name} is only this rank's part; log its .full_tensor()")
            self._logged[name] = value.detach() if isinstance(value, torch.Tensor) else value

    def _micro_batches(self) -> Iterator[Any]:
        for batch in self._rounds.micro_batches():
            self._position = self._rounds.position  # a heal can move it on
            yield batch
            if self._rounds.current:
                raise misuse(
                    "a micro-batch got no step.backward(); to leave one out, give it `weight=0`"
                )
        self._position, self._loss = self._rounds.position, self._rounds.loss
