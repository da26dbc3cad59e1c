"""Knows which tensors must be equal in all groups, by what the script's optimizers step.

An optimizer that steps once after each vote applies averaged gradients. One that steps more often,
or before the first vote, is the inner one of LocalSGD or DiLoCo, and its state is the group's own.
"""

import weakref
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ftjobs.worker.adapter.torch_internals import version_of
from ftjobs.worker.state.registered import local_shard

# The keys under which torchft registers the shared weights and the outer optimizer.
_DILOCO = "StreamingDiLoCoFragment_"


@dataclass
class _Record:
    steps_since_vote: int = 0
    is_inner: bool = False
    # Of its parameters, right after its latest step.
    versions: list[int] = field(default_factory=list)
    # What the registered state calls each of its weights.
    names: list[str | None] = field(default_factory=list)
    # It is the same in all groups, and known once the registered state has been read.
    owner: int | None = None


class Value(NamedTuple):
    value: Any
    # The rest is an optimizer's state, and its learning rates.
    is_weight: bool
    # A number for its optimizer. A group that has just healed may not have stepped all of them yet.
    owner: int = 0


class Optimizers:
    def __init__(self) -> None:
        self._records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()
        self._has_voted = self._takes_local_steps = self._is_in_a_local_step = False
        self._diloco: dict[str, Any] = {}
        register_optimizer_step_post_hook(self._note_step)

    @property
    def needs_the_state(self) -> bool:
        """Whether `trained` is whole only after `learn_names`, which can be slow."""
        is_new = (len(each.names) != len(each.versions) for each in self._records.values())
        return bool(self._diloco) or not self._records or any(is_new)

    def note_local_step(self) -> None:
        self._takes_local_steps = self._is_in_a_local_step = True

    def note_vote(self) -> None:
        self._has_voted, self._is_in_a_local_step = True, False
        for record in self._records.values():
            record.steps_since_vote = 0

    def learn_names(self, registered: dict[str, Any]) -> None:
        self._diloco = {n: v for n, v in registered.items() if n.startswith(_DILOCO)}
        tensors = ((n, v) for n, v in reversed(registered.items()) if isinstance(v, torch.Tensor))
        by_address = {address_of(tensor): name for name, tensor in tensors}
        for optimizer, record in self._records.items():
            weights = _weights_of(optimizer)
            record.names = [by_address.get(address_of(weight)) for weight in weights]
            first = next(filter(None, record.names), None) or [[*each.shape] for each in weights]
            record.owner = zlib.crc32(f"{type(optimizer).__name__} {first}".encode()) % 10_000

    def trained(self, at_the_end: bool = False) -> dict[str, Value]:
        """By name. At the end, it leaves out what the script has changed since the last step."""
        if self._diloco:
            shared = {n: v for n, v in self._diloco.items() if ".param_groups." not in n}
            return {n: Value(v, ".original_parameters." in n) for n, v in shared.items()}
        known = {o: record for o, record in self._records.items() if record.owner is not None}
        # One whose weights are not registered serves this group alone, as for a probe.
        known = {o: record for o, record in known.items() if any(record.names)} or known
        owners = [record.owner for record in known.values()]
        # torchft's LocalSGD has just averaged the weights, unless the script has gone on since.
        is_averaged = self._takes_local_steps and not self._is_in_a_local_step
        inner = (o for o, record in self._records.items() if record.is_inner and not is_averaged)
        own_weights = {id(weight) for optimizer in inner for weight in _weights_of(optimizer)}
        return {
            name: found
            for optimizer, record in known.items()
            if owners.count(record.owner) == 1  # or else their names would be the same
            for name, found in _trained_by(optimizer, record, at_the_end)
            if id(found.value) not in own_weights
        }

    def _note_step(self, optimizer: Any, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        rates = [group.get("lr") for group in optimizer.param_groups]
        # torch's helpers for checkpoints take a step of size 0 to make an optimizer's state.
        if all(isinstance(rate, float | int) and rate == 0 for rate in rates):
            return
        record = self._records.setdefault(optimizer, _Record())
        record.steps_since_vote += 1
        is_local = self._takes_local_steps or not self._has_voted
        record.is_inner |= record.steps_since_vote > 1 or is_local
        record.versions = list(map(version_of, _weights_of(optimizer)))


def _trained_by(optimizer: Any, record: _Record, at_the_end: bool) -> Iterator[tuple[str, Value]]:
    label, owner = f"{type(optimizer).__name__}-{record.owner}", record.owner or 0
    for position, group in enumerate(optimizer.param_groups):
        if group.get("lr") is not None and not (record.is_inner or at_the_end):
            yield f"{label}.param_groups.{position}.lr", Value(float(group["lr"]), False, owner)
    known = zip(_weights_of(optimizer), record.names, record.versions, strict=False)
    for index, (weight, registered_name, version) in enumerate(known):
        name = registered_name or f"{label}.params.{index}"
        if not at_the_end or version_of(weight) == version:
            yield name, Value(weight, True, owner)
        for key, value in () if record.is_inner else optimizer.state.get(weight, {}).items():
            if isinstance(value, torch.Tensor):
                yield f"{label}'s {key} of {name}", Value(value, False, owner)


def _weights_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def address_of(tensor: Any) -> object:
    shard = local_shard(tensor)
    has_memory = shard.layout == torch.strided and shard.numel() > 0
    return (shard.data_ptr() or id(tensor), shard.numel()) if has_memory else id(tensor)
