"""Keeps a copy of files that only grow. `changes` runs in a pod, and the rest on the client."""

import base64
import contextlib
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel

HISTORY = "history.jsonl"

_BATCH_BYTES = 4 << 20
_MARK_BYTES = 512

# A copy's size, and a checksum of its end, which tells when the original has been replaced.
Mark = tuple[int, int]


class Change(BaseModel):
    path: str
    offset: int
    packed: str
    # The copy has become the older part of a rotated log, and this continues it there.
    rotated: bool = False


def marks(root: Path, patterns: Sequence[str]) -> dict[str, Mark]:
    found = {}
    for name in _matching(root, patterns):
        with (root / name).open("rb") as file:
            found[name] = _mark(file, os.fstat(file.fileno()).st_size)
    return found


def changes(
    root: Path, patterns: Sequence[str], have: dict[str, Mark]
) -> tuple[list[Change], bool]:
    """What the copies lack, up to a bounded size, and whether there is more."""
    found, budget = [], _BATCH_BYTES
    for name in _matching(root, patterns):
        with contextlib.suppress(FileNotFoundError):  # in the middle of a rotation
            older, mark = f"{name}.1", have.get(name)
            offset = mark[0] if mark and _continues(root / name, mark) else 0
            if mark and mark[0] > offset and _continues(root / older, mark):
                found.append(Change(path=older, offset=mark[0], packed="", rotated=True))
                return found, True
            with (root / name).open("rb") as file:
                file.seek(offset)
                data = file.read(budget)
                data += file.readline(_BATCH_BYTES) if len(data) == budget else b""
            budget -= len(data)
            if name == HISTORY:  # the next runner drops a record that was cut off
                data = data[: data.rfind(b"\n") + 1]
            if data or mark is None or mark[0] > offset:
                packed = base64.b64encode(zlib.compress(data, 1)).decode()
                found.append(Change(path=name, offset=offset, packed=packed))
            if budget <= 0:
                return found, True
    return found, False


def apply(root: Path, change: Change) -> None:
    path = root / change.path
    # Anything in the run's pods can write to the claim, and must not get further than the copy.
    is_log = change.path.startswith("logs/") and ".." not in path.relative_to(root).parts
    if not (is_log or change.path == HISTORY):
        raise ValueError(f"{change.path!r} is not a file of a run")
    path.parent.mkdir(parents=True, exist_ok=True)
    if change.rotated:
        path.with_suffix("").replace(path)  # the same inode, by which readers keep their place
        return
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
        file.seek(change.offset)
        file.write(zlib.decompress(base64.b64decode(change.packed)))
        file.truncate()


def _matching(root: Path, patterns: Sequence[str]) -> Iterator[str]:
    """Lists each log before its older part, because a rotation replaces that part."""
    for pattern in patterns:
        for path in (*sorted(root.glob(pattern)), *sorted(root.glob(f"{pattern}.1"))):
            yield str(path.relative_to(root))


def _mark(file: BinaryIO, size: int) -> Mark:
    start = file.seek(max(0, size - _MARK_BYTES))
    data = file.read(size - start)
    return start + len(data), zlib.crc32(data)


def _continues(path: Path, mark: Mark) -> bool:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return _mark(file, mark[0]) == mark
    return False
