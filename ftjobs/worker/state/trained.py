"""Knows which tensors must be equal in all groups, by what the script's optimizers step.

An optimizer that steps once after each vote applies averaged gradients. One that steps more often
is the inner optimizer of LocalSGD or DiLoCo, and its state is the group's own.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ftjobs.worker.adapter.torch_internals import version_of
from ftjobs.worker.state.registered import RegisteredState, local_shard

# The keys under which torchft registers the shared weights and the outer optimizer.
_DILOCO = "StreamingDiLoCoFragment_"


@dataclass
class _Record:
    steps_since_vote: int = 0
    is_inner: bool = False
    # Of its parameters, right after its latest step.
    versions: list[int] = field(default_factory=list)


@dataclass
class Trained:
    """By name."""

    weights: dict[str, Any] = field(default_factory=dict)
    # The optimizers' state, and their learning rates.
    others: dict[str, Any] = field(default_factory=dict)


class Optimizers:
    def __init__(self, state: RegisteredState) -> None:
        self._state = state
        self._records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()
        self._has_voted = self._takes_local_steps = self._is_in_a_local_step = False
        # By its place in an optimizer, what the registered state calls a value.
        self._names: dict[str, str] = {}
        self._diloco: dict[str, Any] = {}
        register_optimizer_step_post_hook(self._note_step)

    def note_local_step(self) -> None:
        self._takes_local_steps = self._is_in_a_local_step = True

    def note_vote(self) -> None:
        self._has_voted, self._is_in_a_local_step = True, False
        for record in self._records.values():
            record.steps_since_vote = 0

    def learn_names(self, registered: dict[str, Any]) -> None:
        self._diloco = {n: v for n, v in registered.items() if n.startswith(_DILOCO)}
        tensors = ((n, v) for n, v in reversed(registered.items()) if isinstance(v, torch.Tensor))
        by_address = {_address(tensor): name for name, tensor in tensors}
        rates = [name for name in registered if name.endswith(".lr")]
        self._names = {}
        for number, optimizer in enumerate(self._records):
            for place, value, _ in _values_of(optimizer, number):
                if isinstance(value, torch.Tensor):
                    self._names[place] = by_address.get(_address(value), place)
                elif len(found := [n for n in rates if n.endswith(place.partition(".")[2])]) == 1:
                    self._names[place] = found[0]

    def trained(self, at_the_end: bool = False) -> Trained:
        """At the end, it leaves out what the script has changed since the last step."""
        if self._diloco:
            weights = {n: v for n, v in self._diloco.items() if ".original_parameters." in n}
            others = {n: v for n, v in self._diloco.items() if ".outer_optimizer.state." in n}
            return Trained(weights, others)
        each = [self._trained_by(o, n, at_the_end) for n, o in enumerate(self._records)]
        # One whose parameters are not registered serves this group alone, as for a probe.
        registered = [one for one in each if any(map(_is_registered, one.weights))]
        found = Trained()
        for one in registered or each:
            found.weights |= one.weights
            found.others |= one.others
        return found

    @property
    def needs_the_state(self) -> bool:
        """Whether `trained` is current only right after `learn_names`."""
        return bool(self._diloco)

    def _trained_by(self, optimizer: Any, number: int, at_the_end: bool) -> Trained:
        found, record = Trained(), self._records[optimizer]
        # LocalSGD has just averaged the weights, unless the script has gone on since.
        is_averaged = self._takes_local_steps and not self._is_in_a_local_step
        if record.is_inner and not is_averaged:
            return found
        versions = iter(record.versions)
        for place, value, is_weight in _values_of(optimizer, number):
            name = self._names.get(place, place)
            if not is_weight:
                if not (record.is_inner or (at_the_end and place.endswith(".lr"))):
                    found.others[name] = value
            elif version_of(value) == next(versions, None) or not at_the_end:
                found.weights[name] = value
        return found

    def _note_step(self, optimizer: Any, *_: Any) -> None:
        # torch's helpers for checkpoints take a step of size 0 to make an optimizer's state.
        is_training = (self._has_voted or self._takes_local_steps) and not self._state.is_in_use
        if torch.compiler.is_compiling() or not is_training:
            return
        record = self._records.setdefault(optimizer, _Record())
        record.steps_since_vote += 1
        record.is_inner |= record.steps_since_vote > 1 or self._takes_local_steps
        record.versions = [version_of(p) for g in optimizer.param_groups for p in g["params"]]


def _values_of(optimizer: Any, number: int) -> Iterator[tuple[str, Any, bool]]:
    """Each value's place in the optimizer, the value, and whether it is a weight."""
    prefix, index = f"optimizer-{number}", 0
    for position, group in enumerate(optimizer.param_groups):
        if group.get("lr") is not None:
            yield f"{prefix}.param_groups.{position}.lr", float(group["lr"]), False
        for parameter in group["params"]:
            yield f"{prefix}.params.{index}", parameter, True
            for key, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, torch.Tensor):
                    yield f"{prefix}.state.{index}.{key}", value, False
            index += 1


def _is_registered(name: str) -> bool:
    return not name.startswith("optimizer-")


def _address(tensor: Any) -> object:
    shard = local_shard(tensor)
    has_memory = shard.layout == torch.strided and shard.numel() > 0
    return (shard.data_ptr() or id(tensor), shard.numel()) if has_memory else id(tensor)
