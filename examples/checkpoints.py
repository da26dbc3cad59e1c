"""Checkpoints in a directory that all groups share and any group may die writing to.

A checkpoint is a folder with one file per rank. One group fills it under a hidden name and then
renames it, so a visible checkpoint is complete and never mixes the shards of two groups.
"""

import contextlib
import os
import shutil
import uuid
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

KEEP = 3

T = TypeVar("T")


def from_all_ranks(value: T) -> list[T]:
    """Every rank's value within this group, which also makes it a barrier."""
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Checkpoints:
    """All ranks of a group call `save` and `load` together."""

    def __init__(self, directory: Path, rank: int = 0, world_size: int = 1) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory
        self._rank = rank
        self._world_size = world_size
        self._file_name = f"rank-{rank}-of-{world_size}.pt"

    def save(self, step: int, state: dict[str, Any]) -> None:
        draft = self._directory / f".draft-{from_all_ranks(uuid.uuid4().hex)[0]}-{step}"
        # A group that was paused for long can find its draft pruned by the others.
        with contextlib.suppress(FileNotFoundError):
            draft.mkdir(exist_ok=True)
            with open(draft / self._file_name, "wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())
        written = all(from_all_ranks((draft / self._file_name).exists()))
        if self._rank == 0 and written:
            self._publish(draft, step)
            self._prune()

    def load(self) -> dict[str, Any] | None:
        """This rank's part of the newest checkpoint."""
        while published := from_all_ranks(self._published())[0]:
            state = self._read(published[-1])
            if all(from_all_ranks(state is not None)):
                return state
        return None

    def _read(self, checkpoint: Path) -> dict[str, Any] | None:
        """None when the groups that are training have just pruned it."""
        try:
            state: dict[str, Any] = torch.load(checkpoint / self._file_name, map_location="cpu")
        except FileNotFoundError:
            if checkpoint.exists():
                raise ValueError(
                    f"{checkpoint} was not written by a group of {self._world_size} rank(s)"
                ) from None
            return None
        return state

    def _published(self) -> list[Path]:
        return sorted(self._directory.glob("step-*[0-9]"), key=_step_of)

    def _publish(self, draft: Path, step: int) -> None:
        checkpoint = self._directory / f"step-{step}"
        try:
            draft.rename(checkpoint)
        except OSError:
            if draft.exists() and not checkpoint.exists():
                raise
            shutil.rmtree(draft, ignore_errors=True)  # another group came first

    def _prune(self) -> None:
        oldest_kept = _step_of(self._published()[-KEEP:][0])
        for pattern in ("step-*[0-9]", ".draft-*", ".trash-*"):
            for path in list(self._directory.glob(pattern)):
                if _step_of(path) < oldest_kept:
                    self._remove(path)

    def _remove(self, path: Path) -> None:
        """Renames first, so that nobody reads or publishes a half-deleted folder."""
        trash = self._directory / f".trash-{uuid.uuid4().hex}-{_step_of(path)}"
        with contextlib.suppress(FileNotFoundError):
            path.rename(trash)
        shutil.rmtree(trash, ignore_errors=True)


def _step_of(path: Path) -> int:
    return int(path.name.rpartition("-")[2])
