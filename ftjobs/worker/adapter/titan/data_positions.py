"""Where a group is in its data, saved before each vote so that no batch is trained on twice.

It takes the place of torchtitan's own record. That is written in the background after the step, so
a kill can lose it, and it leaves a folder behind for every step.
"""

import contextlib
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_NAME = re.compile(r"(\d+)-for-commit-(\d+)\.pt")


class _Position(NamedTuple):
    # A commit can take several tries, so positions have numbers of their own.
    number: int
    commit: int

    @property
    def name(self) -> str:
        return f"{self.number}-for-commit-{self.commit}.pt"


class DataPositions:
    def __init__(
        self, loader: Any, checkpoints: Path, commits_per_checkpoint: int, checkpoints_kept: int
    ) -> None:
        """A `checkpoints_kept` of 0 means all."""
        self._loader = loader
        self._period, self._checkpoints_kept = commits_per_checkpoint, checkpoints_kept
        # The data is split by both numbers, so a position means nothing once either has changed.
        group = f"group-{os.environ['REPLICA_GROUP_ID']}-of-{os.environ['NUM_REPLICA_GROUPS']}"
        rank = f"rank-{dist.get_rank()}-of-{dist.get_world_size()}"
        self._folder = checkpoints / "data-positions" / group / rank
        self._saved: list[_Position] = []

    def restore(self, up_to: int | None, may_skip: bool = False) -> None:
        """Goes to the last position that all of the group's ranks have, up to that commit.

        None is kept for a state that ftjobs has saved. With `may_skip`, the next one stands in.
        """
        whole = (path for path in self._folder.glob("*.pt") if path.stat().st_size)
        matches = filter(None, (_NAME.fullmatch(path.name) for path in whole))
        self._saved = sorted(_Position(int(match[1]), int(match[2])) for match in matches)
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, set(self._saved))
        shared = set.intersection(*by_rank)
        if may_skip and up_to is not None:
            up_to = min((p.commit for p in shared if p.commit >= up_to), default=up_to)
        usable = [p for p in shared if up_to is None or p.commit <= up_to]
        self._keep_only(set(usable))
        if usable:
            state = torch.load(self._folder / max(usable).name, weights_only=False)
            self._loader.load_state_dict(state)
        elif up_to != 0:
            print("ftjobs: no data position fits this group, so it begins its share of the data")

    def save(self, commit: int) -> None:
        position = _Position(self._saved[-1].number + 1 if self._saved else 0, commit)
        self._saved.append(position)
        with contextlib.suppress(OSError):  # a full disk must not stop training
            self._folder.mkdir(parents=True, exist_ok=True)
            with open(draft := self._folder / "draft", "wb") as file:
                torch.save(self._loader.state_dict(), file)
            draft.replace(self._folder / position.name)
        # A group can be down at a checkpoint, so its position there is its last one before.
        by_checkpoint = {math.ceil(p.commit / self._period): p for p in self._saved}
        first = -self._checkpoints_kept - 1 if self._checkpoints_kept else 0
        kept = list(by_checkpoint.values())[first:]
        # The last two stay too, because another rank can be one behind.
        self._keep_only({*kept, *self._saved[-2:]})

    def _keep_only(self, kept: set[_Position]) -> None:
        for position in set(self._saved) - kept:
            with contextlib.suppress(OSError):
                (self._folder / position.name).unlink()
        self._saved = sorted(kept)
