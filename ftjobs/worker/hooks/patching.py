"""Wrapping torchft's methods from outside."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from ftjobs.model import guarantees

_ORIGINALS: dict[tuple[object, str], Any] = {}


class UnsuitedError(Exception):
    """A hook cannot work with what the script has chosen. The message says what that is."""


class Patchable:
    """Stands in for a native object, whose own methods cannot be replaced."""

    def __init__(self, native: Any) -> None:
        self._native = native

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)


class _Watched(Patchable):
    def __init__(self, work: Any, context: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__(work)
        self._context = context

    def wait(self, *timeout: Any) -> Any:
        with self._context():
            return self._native.wait(*timeout)


def around_wait(work: Any, context: Callable[[], AbstractContextManager[Any]]) -> None:
    """For what `Manager.allreduce` returns. After an error that has no work inside to wait for."""
    if hasattr(work, "_work"):
        work._work = _Watched(work._work, context)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls to `owner.name(...)` become `wrapper(original, ...)`."""
    original = getattr(owner, name)
    if isinstance(owner, type | ModuleType):  # a later Manager's hook replaces an earlier one's
        original = _ORIGINALS.setdefault((owner, name), original)

    @functools.wraps(original, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def before(owner: Any, name: str, action: Callable[[], None]) -> None:
    def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        action()
        return original(*args, **kwargs)

    wrap(owner, name, wrapper)


def around(owner: Any, name: str, context: Callable[[], AbstractContextManager[Any]]) -> None:
    def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with context():
            return original(*args, **kwargs)

    wrap(owner, name, wrapper)


def after_commit(manager: Any, action: Callable[[bool], None]) -> None:
    def wrapper(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        committed = original(*args, **kwargs)
        action(committed)
        return committed

    wrap(manager, "should_commit", wrapper)


def require(owner: Any, *names: str) -> None:
    """Raises AttributeError now, where it turns one hook off, and not in the middle of training."""
    for name in names:
        getattr(owner, name)


def require_torchfts_group(manager: Any) -> None:
    from torchft.process_group import ProcessGroup

    if not isinstance(manager._pg, ProcessGroup):
        raise UnsuitedError(guarantees.TORCHS_OWN_GROUP)


def innermost_group(manager: Any) -> Any:
    """The process group that owns the connections. Aborting a wrapper would detach the two."""
    from torchft.process_group import ProcessGroup

    group = manager._pg
    while isinstance(getattr(group, "_pg", None), ProcessGroup):
        group = group._pg
    return group
