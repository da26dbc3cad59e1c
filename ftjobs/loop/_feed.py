"""Loads a rank's micro-batches, ahead of time if it has DataLoader workers."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from ftjobs.loop._plan import MicroBatch, Plan, Position, Seat, number_for, shuffled

# A rank may never be dealt anything, so the look ahead needs an end.
_STEPS_FORESEEN = 1000


def seed_everything(*parts: object) -> None:
    seed = number_for(*parts)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


class Feed:
    def __init__(
        self,
        dataset: Any,
        plan: Plan,
        device: torch.device,
        collate_fn: Callable[[list[Any]], Any] | None,
        **options: Any,
    ) -> None:
        self._plan, self._device = plan, device
        self._expected: Iterator[MicroBatch] = iter(())
        self._batches: Iterator[Any] = iter(())
        self._requests = _Requests()
        collated: Any = _Collated(dataset, plan, collate_fn or default_collate)
        self._loader = DataLoader(
            collated,
            batch_size=None,
            sampler=self._requests,
            collate_fn=_as_it_is,
            persistent_workers=options["num_workers"] > 0,
            **options,
        )

    def load(self, share: list[MicroBatch], at: Position, seat: Seat) -> Iterator[Any]:
        """The workers go on to what this seat will be dealt if nothing fails."""
        if list(itertools.islice(self._expected, len(share))) != share:
            later, self._expected = itertools.tee(self._foresee(self._plan.after(at), seat))
            self._requests.micro_batches = itertools.chain(share, later)
            self._batches = iter(self._loader)
        for _ in share:
            batch = next(self._batches)
            yield batch if self._device.type == "cpu" else moved(batch, self._device)

    def close(self) -> None:
        """A DataLoader ends its workers when it is freed."""
        del self._loader, self._batches

    def _foresee(self, at: Position, seat: Seat) -> Iterator[MicroBatch]:
        for _ in range(_STEPS_FORESEEN):
            if not self._plan.has_a_step_at(at):
                return
            yield from seat.share_of(self._plan.micro_batches_at(at))
            at = self._plan.after(at)


class _Requests:
    def __init__(self) -> None:
        self.micro_batches: Iterator[MicroBatch] = iter(())

    def __iter__(self) -> Iterator[MicroBatch]:
        return self.micro_batches


class _Collated:
    """A dataset whose items are micro-batches. Each has a seed of its own, whoever loads it."""

    def __init__(self, dataset: Any, plan: Plan, collate: Callable[[list[Any]], Any]) -> None:
        self._dataset, self._plan, self._collate = dataset, plan, collate

    def __getitem__(self, micro: MicroBatch) -> Any:
        plan, indices = self._plan, list(micro.samples)
        if plan.shuffle:
            indices = [shuffled(each, plan.samples, plan.seed, micro.epoch) for each in indices]
        seed_everything("data", plan.seed, micro.step, micro.place)
        if get_many := getattr(self._dataset, "__getitems__", None):
            return self._collate(get_many(indices))
        return self._collate([self._dataset[index] for index in indices])


def _as_it_is(batch: Any) -> Any:
    return batch


def moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=True)
    if hasattr(value, "to"):
        return value.to(device)
    if isinstance(value, Mapping):
        return {key: moved(each, device) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(moved(each, device) for each in value)
    return value
