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

from ftjobs.history.saved_states import SavedStates

_NAME = re.compile(r"(\d+)-for-commit-(\d+)\.pt")
_PLACE = re.compile(r"group-\d+-of-(\d+)/rank-\d+-of-(\d+)")
_FOLDER = "data-positions"
# Another rank can be behind, and another group can be about to save one of these steps.
_LATEST_KEPT = 5


def keep_the_split(checkpoints: str, fault_tolerance: Any) -> None:
    """torchtitan cannot split its data anew without reading it from the start again."""
    folder, ranks = Path(checkpoints, _FOLDER), int(os.environ["WORLD_SIZE"])
    places = (_PLACE.fullmatch(str(path.relative_to(folder))) for path in folder.glob("*/*"))
    if not (place := next(filter(None, places), None)):
        return
    groups, ranks_each = int(place[1]), int(place[2])
    if fault_tolerance.replica_id >= groups or ranks != ranks_each:
        raise SystemExit(
            f"ftjobs: torchtitan has split its data for {groups} x {ranks_each} ranks. Go on with "
            f"up to {groups} groups of {ranks_each}, or stop the run and delete {folder} to read "
            "the data from its start again"
        )
    fault_tolerance.group_size = groups


class _Position(NamedTuple):
    # A commit can take several tries, so positions have numbers of their own.
    number: int
    commit: int

    @property
    def name(self) -> str:
        return f"{self.number}-for-commit-{self.commit}.pt"


class DataPositions:
    def __init__(
        self,
        loader: Any,
        fault_tolerance: Any,
        checkpoints: Path,
        commits_per_checkpoint: int,
        checkpoints_kept: int,
    ) -> None:
        """A `checkpoints_kept` of 0 means all."""
        self._loader = loader
        self._period, self._checkpoints_kept = commits_per_checkpoint, checkpoints_kept
        group = f"group-{fault_tolerance.replica_id}-of-{fault_tolerance.group_size}"
        rank = f"rank-{dist.get_rank()}-of-{dist.get_world_size()}"
        self._folder = checkpoints / _FOLDER / group / rank
        self._states = SavedStates(Path(os.environ.get("FTJOBS_STATE_DIR", os.devnull)))
        self._saved: list[_Position] = []
        self._resumed_at = 0

    def restore(self, up_to: int | None) -> None:
        """Goes to the last position that all of the group's ranks have, up to that commit."""
        self._resumed_at = up_to or 0
        whole = (path for path in self._folder.glob("*.pt") if path.stat().st_size)
        matches = filter(None, (_NAME.fullmatch(path.name) for path in whole))
        self._saved = sorted(_Position(int(match[1]), int(match[2])) for match in matches)
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, set(self._saved))
        shared = set.intersection(*by_rank)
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
        # A run that continues another has no save of its own at first.
        for step in (*self._states.steps(), self._resumed_at):
            kept += [p for p in self._saved if p.commit <= step][-1:]
        self._keep_only({*kept, *self._saved[-_LATEST_KEPT:]})

    def _keep_only(self, kept: set[_Position]) -> None:
        for position in set(self._saved) - kept:
            with contextlib.suppress(OSError):
                (self._folder / position.name).unlink()
        self._saved = sorted(kept)
