"""A rank's sum of its micro-batches' gradients, for each parameter by its number."""

import math

import torch
from torch import Tensor

# A tensor's *level* is the power of two that bounds the sum of its gradients.
# A float64 has 51 bits for a signed sum. Of those, 43 lie below the expected level.
_BITS_BELOW_LEVEL = 43
# How far the true level may be from the expected one, before the step is computed again.
_MAX_RISE, _MAX_FALL = 5, 12
# A tie would round to even, and so depend on the sum so far. This factor moves each value off it.
_OFF_THE_TIE = 1 + 2**-52
# On a CPU, the passes over one piece then stay in the cache.
_PIECE = 1 << 16


class PlainSums:
    """In the parameters' own type, as PyTorch accumulates."""

    def __init__(self) -> None:
        self._sums: dict[int, Tensor] = {}

    def wire_type(self, own: torch.dtype) -> torch.dtype:
        return own

    def add(self, number: int, gradient: Tensor) -> None:
        if number in self._sums:
            self._sums[number].add_(gradient)
        else:
            self._sums[number] = gradient

    def write(self, number: int, out: Tensor) -> None:
        if number in self._sums:
            out.copy_(self._sums[number])
        else:
            out.zero_()

    def peaks(self) -> dict[int, float]:
        """Its keys are the parameters that have had a gradient."""
        return dict.fromkeys(self._sums, 0.0)

    def clear(self) -> None:
        self._sums = {}


class ExactSums:
    """Rounds each gradient to a grid, on which additions are exact and their order is no matter.

    A float64 sum that starts at 1.5 * 2**52 steps of the grid rounds by itself whatever is added.
    Each tensor's grid follows from its level in the last step, which all groups know.
    """

    def __init__(self) -> None:
        self.levels: dict[int, int] = {}
        self._sums: dict[int, Tensor] = {}
        self._extremes: dict[int, list[Tensor]] = {}

    def wire_type(self, own: torch.dtype) -> torch.dtype:
        return torch.float64

    def add(self, number: int, gradient: Tensor) -> None:
        is_first, origin = number not in self._extremes, self._origin(number)
        extremes = self._extremes.setdefault(number, [])
        if number not in self._sums:
            self._sums[number] = torch.empty_like(gradient, dtype=torch.float64)
        if not gradient.numel():
            return
        extremes += torch.aminmax(gradient)
        size = _PIECE if gradient.is_cpu else gradient.numel()
        for total, piece in zip(self._sums[number].split(size), gradient.split(size), strict=True):
            (total.fill_(origin) if is_first else total).add_(piece, alpha=_OFF_THE_TIE)

    def write(self, number: int, out: Tensor) -> None:
        if number in self._extremes:
            torch.sub(self._sums[number], self._origin(number), out=out)
        else:
            out.zero_()

    def peaks(self) -> dict[int, float]:
        """Each parameter's largest value in any one gradient, if it has had one."""
        found = {
            n: torch.stack(own).abs().max().float() for n, own in self._extremes.items() if own
        }
        values = torch.stack([*found.values()]).tolist() if found else []
        return dict.fromkeys(self._extremes, 0.0) | dict(zip(found, map(abs, values), strict=True))

    def clear(self) -> None:
        self._extremes = {}

    def misfits(self, peaks: dict[int, float], micro_batches: int) -> dict[int, int]:
        """The true levels of those tensors whose grid has overflowed, or was too coarse."""
        return {
            number: level
            for number, level in _levels(peaks, micro_batches).items()
            if not -_MAX_FALL <= level - self.levels.get(number, math.inf) <= _MAX_RISE
        }

    def next_levels(self, peaks: dict[int, float], micro_batches: int) -> dict[int, int]:
        """A level falls slowly, because a small tensor's gradient can be near 0 by chance."""
        found = _levels(peaks, micro_batches).items()
        return self.levels | {n: max(level, self.levels[n] - 1) for n, level in found}

    def _origin(self, number: int) -> float:
        if number not in self.levels:
            return 0
        return math.ldexp(1.5, 52 + self.levels[number] - _BITS_BELOW_LEVEL)


def _levels(peaks: dict[int, float], micro_batches: int) -> dict[int, int]:
    """Zeros and infinities come out right on any grid."""
    sized = ((number, peak) for number, peak in peaks.items() if 0 < peak < math.inf)
    return {number: math.frexp(peak * micro_batches)[1] for number, peak in sized}
