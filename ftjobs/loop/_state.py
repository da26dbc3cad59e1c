"""What is healed and saved: the script's objects, and how far the loop has come."""

import itertools
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import nn

from ftjobs.loop._plan import Position
from ftjobs.worker.state.registered import local_shard

_OWN_KEYS = ("loop", "torchft")


@dataclass
class Progress:
    """It changes only with a commit, and so is the same in all groups."""

    position: Position = field(default_factory=Position)
    # `Plan.order`, as of the last step.
    order: str = ""
    leader: int = 0
    # The run in which the script called `stop`. One that continues it trains on.
    stopped_in: str | None = None
    # For `ExactSums`.
    levels: dict[int, int] = field(default_factory=dict)


class State:
    def __init__(self, owners: dict[str, Any], more: Mapping[str, Any]) -> None:
        """A value of `owners` may be a list or None."""
        self.progress = Progress()
        self.on_load: Callable[[], None] = lambda: None
        # It has been started to heal, and has yet to.
        self.is_stale = os.environ.get("FTJOBS_WILL_HEAL") == "1"
        self._owners: dict[str, Any] = {}
        for key, value in owners.items():
            if isinstance(value, list | tuple):
                self._owners |= {f"{key}-{number}": each for number, each in enumerate(value)}
            elif value is not None:
                self._owners[key] = value
        if taken := more.keys() & {*self._owners, *_OWN_KEYS}:
            raise ValueError(f"`state` cannot have the name {min(taken)!r}, which the loop uses")
        self._owners |= more
        for key, owner in self._owners.items():
            if not (hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")):
                kind = type(owner).__name__
                raise TypeError(f"{key} is a {kind}, which lacks state_dict or load_state_dict")
        values = self._owners.values()
        self.models = [each for each in values if isinstance(each, nn.Module)]
        self.optimizers = [each for each in values if hasattr(each, "param_groups")]
        self._model = owners["model"]
        modules = (module for each in self.models for module in each.modules())
        self._sharded: list[Any] = [each for each in modules if hasattr(each, "reshard")]

    def register(self, manager: Any) -> None:
        for key, owner in self._owners.items():
            manager.register_state_dict_fn(key, owner.load_state_dict, owner.state_dict)
        manager.register_state_dict_fn("loop", self._load, self._read)

    def parameters(self) -> list[Any]:
        """The model's, and any others that an optimizer steps."""
        for module in self._sharded:  # after an evaluation, FSDP may still hold whole ones
            module.reshard()
        groups = (group["params"] for each in self.optimizers for group in each.param_groups)
        found = itertools.chain(self._model.parameters(), *groups)
        return list({id(each): each for each in found}.values())

    def _loose_parameters(self) -> list[Any]:
        parameters = self.parameters()
        owned = {id(each) for model in self.models for each in model.parameters()}
        return [each.detach() for each in parameters if id(each) not in owned]

    def _read(self) -> dict[str, Any]:
        return asdict(self.progress) | {
            "position": self.progress.position._asdict(),
            # A script may thaw a layer at some step, which a restarted group has not seen.
            "requires_grad": [each.requires_grad for each in self.parameters()],
            "loose_parameters": self._loose_parameters(),
        }

    def _load(self, saved: dict[str, Any]) -> None:
        saved = saved | {"position": Position(**saved["position"])}
        for parameter, flag in zip(self.parameters(), saved.pop("requires_grad"), strict=True):
            parameter.requires_grad_(flag)
        with torch.no_grad():
            loose = zip(self._loose_parameters(), saved.pop("loose_parameters"), strict=True)
            for parameter, value in loose:
                local_shard(parameter).copy_(local_shard(value))
        self.progress, self.is_stale = Progress(**saved), False
        self.on_load()
