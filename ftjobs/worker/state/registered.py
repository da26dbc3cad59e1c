"""The one reader and loader of what a script has registered with its Manager."""

import functools
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ftjobs.worker.adapter import corrections


class RegisteredState:
    def __init__(self) -> None:
        self._loaders: dict[str, Callable[[Any], None]] = {}
        self._readers: dict[str, Callable[[], Any]] = {}
        # The step that the latest heal brought.
        self.healed_at = 0

    def register(
        self,
        with_torchft: Callable[..., None],
        key: str,
        load_state_dict: Callable[[Any], None],
        state_dict: Callable[[], Any],
    ) -> None:
        """Wraps `Manager.register_state_dict_fn`, so that torchft's heals come through here too."""
        with_torchft(key, functools.partial(self._load, key), functools.partial(self._read, key))
        self._loaders[key], self._readers[key] = load_state_dict, state_dict

    @property
    def is_empty(self) -> bool:
        return not self._readers

    @property
    def keys(self) -> list[str]:
        return list(self._readers)

    def load(self, by_key: dict[str, Any]) -> None:
        """A heal or a saved state, in the order in which its keys were registered."""
        for key, loader in self._loaders.items():
            corrections.restart_diloco(loader, by_key[key])
        for key in self._loaders:
            self._load(key, by_key[key])

    def read(self) -> dict[str, Any]:
        return {key: self._read(key) for key in self._readers}

    def _read(self, key: str) -> Any:
        return self._readers[key]()

    def _load(self, key: str, value: Any) -> None:
        self._loaders[key](value)


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each value in a nested state, with its dotted path."""
    if not isinstance(value, torch.Tensor) and isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value


def local_shard(tensor: Any) -> Any:
    is_plain = type(tensor) is torch.Tensor  # looking for an attribute that is not there is slow
    return tensor.to_local() if not is_plain and hasattr(tensor, "to_local") else tensor


def tensor_bytes(state: Any) -> int:
    return sum(local_shard(leaf).nbytes for _, leaf in leaves(state) if torch.is_tensor(leaf))


def is_equal(first: Any, other: Any) -> bool:
    if torch.is_tensor(first) and torch.is_tensor(other):
        is_alike = (first.shape, first.dtype) == (other.shape, other.dtype)
        return is_alike and bool(((first == other) | (first != first) & (other != other)).all())
    return pickle.dumps(first) == pickle.dumps(other)
