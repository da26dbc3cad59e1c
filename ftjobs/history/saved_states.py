"""One run's folder of saved state. docs/checkpoints.md has its layout.

Workers import this, so it uses no pydantic.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ftjobs.history.files import sync_directory, write_atomically
from ftjobs.model.dead_ends import DeadEnd

FORMAT = 1
MANIFEST = "manifest.json"
_VERIFIED = "verified"
_DEAD_ENDS = "dead-ends.json"
_ABANDONED_SECS = 60


class Shard(NamedTuple):
    """One rank's file."""

    name: str
    size_bytes: int
    crc32: int


@dataclass(frozen=True)
class Save:
    """A whole one. Its manifest is written last, and has all of this but the path."""

    path: Path
    step: int
    group: int
    attempt: int
    shards: list[Shard]
    # Unix time on the writer's clock, and how long to wait before the next save.
    at: float
    interval_secs: float

    @classmethod
    def read(cls, path: Path) -> "Save | None":
        """None if it is unfinished, or its manifest is damaged or of a later format."""
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            fields = json.loads((path / MANIFEST).read_bytes() if _has_manifest(path) else "")
            if fields.pop("format") == FORMAT and fields["step"] == _step_of(path):
                save = cls(path, **fields)
                return replace(save, shards=[Shard(*each) for each in fields["shards"]])
        return None

    @property
    def is_verified(self) -> bool:
        return _VERIFIED in _names_in(self.path)

    @property
    def is_alike_on_all_ranks(self) -> bool:
        return len({shard.crc32 for shard in self.shards}) == 1

    @property
    def has_dtensors(self) -> bool:
        """By the line of JSON with which each file begins. The worker names any damage."""
        damage = contextlib.suppress(OSError, ValueError, LookupError, TypeError)
        with damage, (self.path / self.shards[0].name).open("rb") as file:
            return bool(json.loads(file.readline())[2])
        return True

    def misfit(self, ranks: int) -> str | None:
        """Why a group of that many ranks cannot load it."""
        if ranks == len(self.shards) or self.is_alike_on_all_ranks or self.has_dtensors:
            return None
        return f"each of its {len(self.shards)} ranks has its own part, and a group now has {ranks}"

    def publish(self) -> None:
        fields = {name: value for name, value in asdict(self).items() if name != "path"}
        sync_directory(self.path)
        write_atomically(self.path / MANIFEST, json.dumps({"format": FORMAT, **fields}).encode())
        sync_directory(self.path.parent)


class SavedStates:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def usable(self) -> list[Save]:
        """The newest first. Their checksums have yet to be checked."""
        saves = [save for path in self._paths() if (save := Save.read(path))]
        ends = self._dead_ends()
        on_the_way = [save for save in saves if not _is_past_a_dead_end(save, ends)]
        return sorted(on_the_way, key=lambda save: (save.step, save.at), reverse=True)

    def damaged_manifests(self) -> list[Path]:
        unread = (path for path in self._paths() if _has_manifest(path) and not Save.read(path))
        return [path / MANIFEST for path in unread]

    def steps(self) -> set[int]:
        """Those that are saved, or being saved."""
        return set(map(_step_of, self._paths()))

    def has(self, step: int) -> bool:
        """Whether that step, or a later one, is saved."""
        return any(save.step >= step for save in self.usable())

    def drafts(self, step: int) -> dict[str, int]:
        """The unfinished saves of this step, with their sizes so far."""
        paths = (path for path in self._paths() if _step_of(path) == step)
        return {path.name: _size(path) for path in paths if not _has_manifest(path)}

    def claim(self, step: int, given_up: Collection[str]) -> Path | None:
        """A new, empty draft. None if another writer has one that is not among `given_up`."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for number in itertools.count():
            path = self.folder / f"step-{step}.{number}"
            if path.name not in given_up and not _has_manifest(path):
                break
        try:
            path.mkdir(mode=0o700)  # mkdir is atomic on NFS too
        except FileExistsError:
            return None
        # Writers that were killed leave drafts. This folder's time is that of the same clock.
        long_ago = path.stat().st_mtime - _ABANDONED_SECS
        for other in self._paths():
            if not _has_manifest(other) and _changed_at(other) < long_ago:
                remove(other)
        return path

    def prune(self) -> None:
        """Keeps the newest, and the one before it or, if any is, the newest that is verified."""
        # Listed first, so that a save which is published meanwhile is not taken for a dead end.
        whole = [path for path in self._paths() if _has_manifest(path)]
        if not (saves := self.usable()):
            return
        newest, *older = saves
        proven = [] if newest.is_verified else [save for save in older if save.is_verified]
        kept = {save.path for save in (newest, *(proven or older)[:1])}
        for path in self._paths():
            if path not in kept and (path in whole or _step_of(path) < newest.step):
                remove(path)

    def keep_the_newest(self) -> None:
        """For a run that has ended."""
        self.clear(but=[save.path for save in self.usable()[:1]])

    def clear(self, but: Collection[Path] = ()) -> None:
        for path in self._paths():
            if path not in but:
                remove(path)
        if not but:
            with contextlib.suppress(OSError):
                (self.folder / _DEAD_ENDS).unlink(missing_ok=True)
                self.folder.rmdir()

    def mark_verified(self, through_step: int) -> None:
        for save in self.usable():
            if save.step <= through_step:
                (save.path / _VERIFIED).touch()

    def write_dead_ends(self, ends: list[DeadEnd]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / _DEAD_ENDS, json.dumps(ends).encode())

    def _dead_ends(self) -> list[DeadEnd]:
        # If the file is damaged, the runner writes it again at the next failure.
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            return [DeadEnd(*each) for each in json.loads((self.folder / _DEAD_ENDS).read_bytes())]
        return []

    def _paths(self) -> list[Path]:
        names = _names_in(self.folder)
        return [self.folder / name for name in names if re.fullmatch(r"step-\d+\.\d+", name)]


def newest_first(
    folders: Iterable[str], warn: Callable[[str], object] = lambda text: None
) -> Iterator[Save]:
    """A run's own folder comes before those of the runs that it continues."""
    for folder in folders:
        states = SavedStates(Path(folder))
        for manifest in states.damaged_manifests():
            warn(f"{manifest} is damaged, so that save is passed over")
        yield from states.usable()


def remove(path: Path) -> None:
    """The manifest goes first, so that no reader takes the rest for whole."""
    with contextlib.suppress(OSError):
        (path / MANIFEST).unlink()
    shutil.rmtree(path, ignore_errors=True)


def _names_in(directory: Path) -> list[str]:
    """NFS remembers for a minute that a name does not exist, unless its directory is listed."""
    try:
        return sorted(os.listdir(directory))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _has_manifest(path: Path) -> bool:
    return MANIFEST in _names_in(path)


def _is_past_a_dead_end(save: Save, ends: list[DeadEnd]) -> bool:
    own = (end for end in ends if end.group == save.group and end.attempt >= save.attempt)
    return any(end.step <= save.step <= (end.until or save.step) for end in own)


def _step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def _statuses(draft: Path) -> Iterator[os.stat_result]:
    """Each file is opened, because NFS would otherwise answer from its cache."""
    with contextlib.suppress(OSError):
        for path in draft.iterdir():
            with path.open("rb") as file:
                yield os.fstat(file.fileno())


def _size(draft: Path) -> int:
    return sum(status.st_size for status in _statuses(draft))


def _changed_at(draft: Path) -> float:
    with contextlib.suppress(OSError):
        return max(status.st_mtime for status in (draft.stat(), *_statuses(draft)))
    return time.time()
