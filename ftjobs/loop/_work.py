"""What a rank has computed for the current step, and what all ranks have, once they tally it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ftjobs.loop._buffers import Buffers
from ftjobs.loop._gradients import Gradients
from ftjobs.loop._plan import MicroBatch
from ftjobs.loop._sums import ExactSums, PlainSums
from ftjobs.loop._team import NOTHING, Team


class Tally(NamedTuple):
    """It is the same on all ranks."""

    loss: float
    weight: float
    # By parameter, for those that have had a gradient.
    peaks: dict[int, float]
    buffers: Tensor
    must_send_again: bool


class Work:
    def __init__(self, team: Team, buffers: Buffers, exact: bool) -> None:
        self._team, self.buffers = team, buffers
        self.sums = ExactSums() if exact else PlainSums()
        # By the micro-batch's place in its step: its loss and its weight.
        self._done: dict[int, tuple[Tensor, float]] = {}
        self._left_buffers: list[Tensor] | None = None

    def __bool__(self) -> bool:
        return bool(self._done)

    def note(self, micro: MicroBatch, loss: Tensor, weight: float) -> None:
        self._done[micro.place] = loss.detach(), weight
        if micro.place == 0:
            self._left_buffers = self.buffers.read()

    def clear(self) -> None:
        self.sums.clear()
        self._done, self._left_buffers = {}, None

    def lacking(self, wanted: list[MicroBatch]) -> list[MicroBatch] | None:
        """Those that nobody who is present has computed, or None if the round has failed."""
        seat = self._team.seat
        own = seat.group * seat.ranks + seat.rank
        claims = torch.full([2, len(wanted)], NOTHING)
        claims[:, list(self._done)] = torch.tensor([[own], [-own]])
        if (merged := self._team.largest(claims.flatten())) is None:
            return None
        highest, lowest = merged.view(2, -1).tolist()
        if any(high != -low for high, low in zip(highest, lowest, strict=True) if high != NOTHING):
            # A group has come back with work that others have done again. No sum can be split.
            self.clear()
            return wanted
        return [micro for micro in wanted if highest[micro.place] == NOTHING]

    def tally(self, micro_batches: int, parameters: int, gradients: Gradients) -> Tally | None:
        """Floats travel as their bits, in whose order those that are not negative stay."""
        nothing = torch.tensor(NOTHING).view(torch.float64).item()
        losses, weights, peaks = ([nothing] * n for n in (micro_batches, micro_batches, parameters))
        for place, (loss, weight) in self._done.items():
            losses[place], weights[place] = loss.item(), weight
        for number, peak in self.sums.peaks().items():
            peaks[number] = peak
        floats = [*losses, *weights, *peaks, float(gradients.must_send_again)]
        bits = torch.tensor(floats, dtype=torch.float64, device=self._team.device).view(torch.int64)
        merged = self._team.largest(torch.cat([bits, self.buffers.as_words(self._left_buffers)]))
        if merged is None:
            return None
        *floats, must_send_again = merged[: len(bits)].view(torch.float64).tolist()
        losses, weights = floats[:micro_batches], floats[micro_batches : 2 * micro_batches]
        if not all(map(_was_given, weights)):
            self._team.fail("nobody has computed one of the step's micro-batches")
            return None
        total = sum(weights)
        weighted = sum(each * own for each, own in zip(losses, weights, strict=True) if own)
        found = {n: peak for n, peak in enumerate(floats[2 * micro_batches :]) if _was_given(peak)}
        mean = weighted / total if total else math.nan
        return Tally(mean, total, found, merged[len(bits) :], bool(must_send_again))


def _was_given(number: float) -> bool:
    """NOTHING has the bits of -0.0."""
    return math.copysign(1, number) > 0
