"""Which samples each step has, and who computes them. It is arithmetic alone."""

import functools
import hashlib
from dataclasses import dataclass
from typing import NamedTuple

_SHUFFLE_ROUNDS = 8
_64_BITS = (1 << 64) - 1


class Position(NamedTuple):
    """Where a step begins."""

    steps_done: int = 0
    epoch: int = 0
    samples_done: int = 0


class MicroBatch(NamedTuple):
    step: int
    place: int
    epoch: int
    # Places in the epoch's order.
    samples: range
    # It counts for nothing. FSDP needs every rank in every pass, even if there is no work for it.
    is_filler: bool = False


class Seat(NamedTuple):
    """A rank's place among those that are present."""

    group: int
    groups: int
    rank: int
    ranks: int
    is_sharded: bool

    def share_of(self, wanted: list[MicroBatch]) -> list[MicroBatch]:
        """The first group to be dealt to changes with the step, as it may get more than others."""
        width = self.ranks if self.is_sharded else 1
        rows = [wanted[first : first + width] for first in range(0, len(wanted), width)]
        own = rows[(self.group - wanted[0].step) % self.groups :: self.groups] if rows else []
        if not self.is_sharded:
            return [row[0] for row in own[self.rank :: self.ranks]]
        return [r[self.rank] if r[self.rank :] else r[0]._replace(is_filler=True) for r in own]

    def has_the_longest_share(self, wanted: list[MicroBatch]) -> bool:
        first = self._replace(rank=0, group=wanted[0].step % self.groups)
        return len(self._replace(rank=0).share_of(wanted)) == len(first.share_of(wanted))


@dataclass
class Plan:
    samples: int
    batch_size: int
    micro_batch_size: int
    epochs: int | None = None
    max_steps: int | None = None
    shuffle: bool = True
    drop_last: bool = False
    seed: int = 0

    @property
    def order(self) -> str:
        """What the order of an epoch depends on."""
        how = f"shuffled with the seed {self.seed}" if self.shuffle else "in their own order"
        return f"{self.samples:,} samples, {how}"

    def has_a_step_at(self, at: Position) -> bool:
        has_epochs = self.epochs is None or at.epoch < self.epochs
        return has_epochs and (self.max_steps is None or at.steps_done < self.max_steps)

    def batch_at(self, at: Position) -> range:
        return range(self.samples)[at.samples_done :][: self.batch_size]

    def micro_batches_at(self, at: Position) -> list[MicroBatch]:
        batch, size = self.batch_at(at), self.micro_batch_size
        return [
            MicroBatch(at.steps_done + 1, place, at.epoch, batch[first : first + size])
            for place, first in enumerate(range(0, len(batch), size))
        ]

    def after(self, at: Position) -> Position:
        done = self.batch_at(at).stop
        if self.samples - done < (self.batch_size if self.drop_last else 1):
            return Position(at.steps_done + 1, at.epoch + 1, 0)
        return Position(at.steps_done + 1, at.epoch, done)


def shuffled(place: int, samples: int, seed: int, epoch: int) -> int:
    """The sample at that place in the epoch. No list of all samples is needed.

    A Feistel network permutes the numbers below a power of four. It is applied again while the
    result is too large, which leaves a permutation of those below `samples`.
    """
    bits = max(2, ((samples - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = place >> bits, place & mask
        for key in _round_keys(seed, epoch):
            mixed = (right ^ key) * 0x9E3779B97F4A7C15 & _64_BITS
            mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _64_BITS
            left, right = right, (left + (mixed >> 64 - bits)) & mask
        if (place := left << bits | right) < samples:
            return place


@functools.lru_cache(maxsize=4)
def _round_keys(seed: int, epoch: int) -> list[int]:
    return [number_for("order", seed, epoch, each) for each in range(_SHUFFLE_ROUNDS)]


def number_for(*parts: object) -> int:
    """62 bits that are the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 2
