"""Gives Python the run's copy of each of the user's source files, in place of the file's own text.

Paths stay the real ones, even in code objects: Hydra, for one, finds its settings by them.
"""

import contextlib
import importlib.util
import io
import linecache
import math
import multiprocessing.spawn
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from ftjobs.history import sources
from ftjobs.worker.adapter import patching

_NOT_THE_USERS = ("ftjobs", "torch", "torchft")
_HEADER_BYTES = 500
_NEVER_UNDER = (Path(os.__file__).parent, Path(sources.__file__).parent.parent)


@dataclass
class FrozenSources:
    copies: Path
    roots: list[str]
    snapshot: str | None
    # A file that is written between these times may be one that the script generates.
    generated_from: float
    generated_until: float = math.inf
    never_generated: set[str] = field(default_factory=set)
    is_child: bool = False

    def __post_init__(self) -> None:
        # What this process has loaded, by path, and which of it came through a copy.
        self.loaded: dict[str, bytes] = {}
        self.frozen = set(self.never_generated)

    def install(self) -> None:
        """Takes the place of any that a fork has inherited."""
        global _current
        if not _current:
            patching.wrap(SourceFileLoader, "get_code", _get_code)
            # runpy reads through it, when a spawned child runs the script again.
            patching.wrap(io, "open_code", _open_code)
            patching.wrap(multiprocessing.spawn, "get_preparation_data", _with_frozen_sources)
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _DeletedModules())
        _current = self

    def end_generation(self) -> None:
        self.generated_until = min(self.generated_until, time.time())

    def is_the_users(self, path: str, module: str = "") -> bool:
        is_installed = not sources.INSTALLED.isdisjoint(path.split(os.sep))
        if is_installed or module.partition(".")[0] in _NOT_THE_USERS:
            return False
        file = Path(path)
        if any(map(file.is_relative_to, _NEVER_UNDER)):
            return False
        # An editable install need not be on sys.path, but its files are named after its modules.
        name = os.sep + module.replace(".", os.sep)
        if module and path.endswith((f"{name}.py", f"{name}/__init__.py")):
            return True
        roots = filter(file.is_relative_to, _absolute([*self.roots, *sys.path]))
        return any("/." not in f"/{file.relative_to(root)}" for root in roots)

    def _frozen_text(self, path: str) -> bytes | None:
        """None if there is no copy and none can be made."""
        try:
            if self.snapshot and Path(path).is_relative_to(self.snapshot):
                return Path(path).read_bytes()
            return sources.read(self.copies, path)
        except OSError:
            return None

    def text_instead_of(self, given_path: str, module: str = "") -> bytes | None:
        """None if the file itself will do."""
        path = os.path.abspath(given_path)
        if not self.is_the_users(path, module):
            return None
        on_disk, written_at = _on_disk(path)
        # The present is a limit too, as the file server's clock may be ahead.
        is_recent = self.generated_from < written_at < min(self.generated_until, time.time() + 1)
        is_generated = is_recent and self._may_be_generated(path, on_disk or b"")
        text = None if is_generated else self._frozen_text(path)
        if text is None:
            self.loaded[path] = on_disk or b""
            self.frozen.discard(path)
            return None
        self.loaded[path] = text
        self.frozen.add(path)
        _show_in_tracebacks(given_path, text)
        if text == on_disk:
            return None
        if not self.is_child:
            advice = "the run keeps its own copy until `ftjobs restart --new-code`"
            print(f"ftjobs: {path} has changed; {advice}", file=sys.stderr)
        return text

    def _may_be_generated(self, path: str, text: bytes) -> bool:
        """Or else it is an edit that was saved while the script started."""
        is_named = any(os.fsencode(os.path.basename(path)) in each for each in self.loaded.values())
        is_new = not sources.copy_of(self.copies, path).exists()
        says_so = b"generated" in text[:_HEADER_BYTES].lower()
        return path not in self.never_generated and (is_new or is_named or says_so)

    def would_load(self, path: str) -> bytes | None:
        text = self._frozen_text(path)
        return _on_disk(path)[0] if text is None else text

    def is_outdated(self) -> bool:
        """Whether a file that it has loaded has another text by now."""
        return any(_on_disk(path)[0] != text for path, text in list(self.loaded.items()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickling installs it. A spawned child does that before it runs the script."""
        vars(self).update(state)
        self.install()


_current: FrozenSources | None = None


def imported_texts() -> Iterator[bytes]:
    """The script and the user's modules, as the run has them."""
    for name, module in list(sys.modules.items()):
        path = str(getattr(module, "__dict__", {}).get("__file__"))
        if (
            _current
            and path.endswith(".py")
            and (name == "__main__" or _current.is_the_users(path, name))
        ):
            yield _current.would_load(path) or b""


def _get_code(original: Callable[..., CodeType], loader: SourceFileLoader, name: str) -> CodeType:
    assert _current
    text = _current.text_instead_of(os.fspath(loader.path), loader.name or "")
    return original(loader, name) if text is None else loader.source_to_code(text, loader.path)


def _open_code(original: Callable[[str], Any], path: str) -> Any:
    assert _current
    text = _current.text_instead_of(path)
    return original(path) if text is None else io.BytesIO(text)


def _with_frozen_sources(prepare: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
    assert _current
    for_child = replace(_current, never_generated=set(_current.frozen), is_child=True)
    for_child.end_generation()
    return prepare(name) | {"ftjobs_frozen_sources": for_child}


def _absolute(entries: Iterable[str]) -> Iterator[str]:
    for entry in entries:
        with contextlib.suppress(TypeError, OSError):  # it is no path, or the cwd is deleted
            yield os.path.abspath(entry)


def _on_disk(path: str) -> tuple[bytes | None, float]:
    """With the time of its last change. Copying or unpacking a file sets that too, unlike mtime."""
    try:
        return Path(path).read_bytes(), os.stat(path).st_ctime
    except OSError:
        return None, 0


def _show_in_tracebacks(path: str, text: bytes) -> None:
    """And in inspect.getsource. With no time in the entry, linecache never looks at the disk."""
    with contextlib.suppress(SyntaxError, UnicodeError):  # compiling it will say so
        lines = io.StringIO(importlib.util.decode_source(text).removesuffix("\n") + "\n")
        linecache.cache[path] = (len(text), None, lines.readlines(), path)


class _DeletedModules:
    """It precedes Python's own search, which takes a left-over directory for an empty package."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        assert _current
        entries = list(_absolute(sys.path if path is None else path))
        for index, entry in enumerate(entries):
            stem = os.path.join(entry, name.rpartition(".")[2])
            if not _current.is_the_users(f"{stem}.py", name):
                continue
            for file in (f"{stem}/__init__.py", f"{stem}.py"):
                if _is_deleted(file):
                    earlier = PathFinder.find_spec(name, entries[:index])
                    if earlier and earlier.origin:
                        return None
                    return importlib.util.spec_from_file_location(name, file)
            if _is_deleted(stem) and not PathFinder.find_spec(name, path):
                namespace = ModuleSpec(name, None, is_package=True)
                namespace.submodule_search_locations = [stem]
                return namespace
        return None


def _is_deleted(path: str) -> bool:
    assert _current
    return os.path.exists(sources.copy_of(_current.copies, path)) and not os.path.exists(path)
