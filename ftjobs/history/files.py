"""Files that a kill or a power cut leaves either old or new, and what to say of one it did not."""

import contextlib
import functools
import logging
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def write_atomically(path: Path, content: bytes, mode: int = 0o600) -> None:
    with replacing(path, mode) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path, mode: int) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once all of it is on disk."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except Exception:
        draft.unlink(missing_ok=True)
        raise
    sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Until then, a power cut can take back a new name in it."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def has_files(directory: Path) -> bool:
    return os.path.isdir(directory) and any(files for _, _, files in os.walk(directory))


@functools.cache
def warn_of_damage(path: Path, consequence: str) -> None:
    """Once for each process."""
    logging.getLogger("ftjobs").warning("warning: %s is damaged, so %s", path, consequence)
