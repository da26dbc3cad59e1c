"""Wrapping another library's functions from outside."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


class Patchable:
    """Stands in for a native object, whose own attributes cannot be replaced."""

    def __init__(self, native: Any) -> None:
        self._native = native

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls to `owner.name(...)` become `wrapper(original, ...)`. Earlier wrappers stay inside."""
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def before(owner: Any, name: str, action: Callable[[], object]) -> None:
    def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        action()
        return original(*args, **kwargs)

    wrap(owner, name, wrapper)


def around(owner: Any, name: str, context: Callable[[], AbstractContextManager[Any]]) -> None:
    def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with context():
            return original(*args, **kwargs)

    wrap(owner, name, wrapper)
