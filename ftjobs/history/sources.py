"""Copies of the user's Python files, each under its absolute path. A copy is never replaced."""

import contextlib
import itertools
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

INSTALLED = frozenset({"site-packages", "dist-packages"})
# What seeding leaves out is copied when a worker first imports it.
_SEED_SECS = 0.4
_SEED_FILES = 1000
_SEED_FILE_BYTES = 1 << 18
_SEED_ENTRIES_PER_DIRECTORY = 1000


def copy_of(copies: Path, path: str) -> Path:
    return copies / os.path.abspath(path).lstrip(os.sep)


def read(copies: Path, path: str) -> bytes:
    """The file as it was when it was first asked for. Raises OSError if there can be no copy."""
    with contextlib.suppress(FileNotFoundError):
        return copy_of(copies, path).read_bytes()
    _keep(copies, path, sync=True)
    return copy_of(copies, path).read_bytes()


def seed(copies: Path, script: Path | None, roots: Iterable[Path], left_out: Path) -> None:
    """Copies the script, and as many files near the roots as a moment allows."""
    nearest = itertools.islice(_nearest_first(roots, left_out), _SEED_FILES)
    for path in itertools.chain([str(script)] if script else [], nearest):
        with contextlib.suppress(OSError):
            _keep(copies, path, sync=False)


def is_an_environment(directory: Path) -> bool:
    return (directory / "pyvenv.cfg").exists() or (directory / "conda-meta").exists()


def _keep(copies: Path, path: str, sync: bool) -> None:
    text, copy = Path(path).read_bytes(), copy_of(copies, path)
    copy.parent.mkdir(parents=True, exist_ok=True)
    draft = copy.with_name(f".{os.urandom(8).hex()}")
    try:
        # The original may be in a directory that others cannot enter.
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(text)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        try:
            os.link(draft, copy)  # unlike a rename, it lets the first writer win
        except OSError:
            if not copy.exists():  # a file system without hard links
                draft.rename(copy)
    finally:
        draft.unlink(missing_ok=True)


def _nearest_first(roots: Iterable[Path], left_out: Path) -> Iterator[str]:
    deadline = time.monotonic() + _SEED_SECS
    waiting, seen = deque(roots), {left_out}
    while waiting and time.monotonic() < deadline:
        directory = waiting.popleft()
        with contextlib.suppress(OSError):
            if directory in seen or directory.name in INSTALLED or is_an_environment(directory):
                continue
            seen.add(directory)
            with os.scandir(directory) as entries:
                for entry in itertools.islice(entries, _SEED_ENTRIES_PER_DIRECTORY):
                    if time.monotonic() > deadline:
                        return
                    if entry.name.endswith(".py") and entry.is_file():
                        if entry.stat().st_size <= _SEED_FILE_BYTES:
                            yield entry.path
                    elif entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                        waiting.append(Path(entry.path))
