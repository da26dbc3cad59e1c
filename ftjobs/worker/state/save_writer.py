"""One rank's part in getting one step onto the disk.

Several groups may try at once. The first to claim a draft writes, and the others watch it grow, to
take over if it stops. A group's ranks meet in their store, and the last of them publishes the save.
"""

import json
import os
import shutil
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ftjobs.history.saved_states import Save, SavedStates, Shard, remove
from ftjobs.worker import threads
from ftjobs.worker.state.encoding import Encoded

# A disk that takes nothing for this long has stalled. Another group's draft gets half as long.
STALL_SECS = 20
_SYNC_BYTES = 256 << 20
_RESERVE_BYTES = 64 << 20
_LONGEST_POLL_SECS = 0.5


class Author(NamedTuple):
    group: int
    attempt: int
    rank: int
    ranks: int


class SaveWriter:
    """`store` is private to this save. Only parts with the same `moment` belong together."""

    def __init__(
        self, states: SavedStates, author: Author, store: Any, state: Encoded, moment: int
    ) -> None:
        self._states, self._author, self._store, self._moment = states, author, store, moment
        self._state: Encoded | None = state
        self.step = state.counters["step"]
        self.began_at = self._moved_at = time.monotonic()
        # The state's tensors are no longer needed.
        self.has_let_go = threading.Event()
        # Its owner sets this before it lets the tensors change. What is still written cannot count.
        self.is_abandoned = False
        self.while_writing: Callable[[], None] = lambda: None
        self._draft: Path | None = None
        # By name, the size of each draft of this step, and since when it has had it.
        self._drafts: dict[str, tuple[int, float]] = {}

    @property
    def has_stalled(self) -> bool:
        return not self.has_let_go.is_set() and time.monotonic() - self._moved_at > STALL_SECS

    def run(self, interval_secs: Callable[[], float], patience_secs: float) -> Save | None:
        """Returns once the step is on disk, with the save if this rank has published it."""
        try:
            while not self._states.has(self.step):
                self._check(patience_secs)
                if self._state is None or not (draft := self._claim()):
                    self._watch()
                    continue
                shards, self._state = self._write(draft, self._state), None
                if shards:
                    return self._publish(draft, shards, interval_secs())
                self.has_let_go.set()
        except Exception as error:
            if self._draft and not Save.read(self._draft):
                self._store.compare_set("failed", "", describe(error))
                remove(self._draft)
            if not self._states.has(self.step):  # or else it was only overtaken
                raise
        finally:
            self._state = None
        return None

    def _check(self, patience_secs: float) -> None:
        _end_with_the_process()
        if self._store.check(["failed"]):
            raise RuntimeError(self._store.get("failed").decode())
        if self.is_abandoned or time.monotonic() - self._moved_at > patience_secs:
            raise TimeoutError("some rank's part was not written in time")

    def _claim(self) -> Path | None:
        if not self._store.check(["draft"]):
            long_ago = time.monotonic() - STALL_SECS / 2
            stuck = [name for name, (_, since) in self._drafts.items() if since < long_ago]
            if not (claimed := self._states.claim(self.step, stuck)):
                return None
            if self._store.compare_set("draft", "", claimed.name).decode() != claimed.name:
                remove(claimed)  # another rank of this group was quicker
        self._draft = self._states.folder / str(self._store.get("draft").decode())
        return self._draft

    def _watch(self) -> None:
        time.sleep(min(_LONGEST_POLL_SECS, 0.005 + (time.monotonic() - self.began_at) / 10))
        for name, size in self._states.drafts(self.step).items():
            if size != self._drafts.get(name, (None,))[0]:
                self._moved_at = time.monotonic()
                self._drafts[name] = size, self._moved_at

    def _write(self, draft: Path, state: Encoded) -> list[Shard] | None:
        """Returns all ranks' shards if this one is the last."""
        rank, ranks, moment = self._author.rank, self._author.ranks, self._moment
        # As much again stays free, for the script's own checkpoint and for the history.
        needed = 2 * ranks * state.size_bytes + _RESERVE_BYTES
        if (free := shutil.disk_usage(draft).free) < needed:
            sizes = f"{free / 1e6:,.0f} MB free, and needs {needed / 1e6:,.0f}"
            raise RuntimeError(f"{self._states.folder} has {sizes}")
        size_bytes = synced_bytes = checksum = 0
        with (draft / f"rank-{rank}.{moment}").open("wb") as file:
            for piece in state.pieces():
                size_bytes, checksum = size_bytes + file.write(piece), zlib.crc32(piece, checksum)
                # One long fsync at the end could not be told from a stall.
                if size_bytes - synced_bytes > _SYNC_BYTES:
                    synced_bytes = _sync(file)
                self.while_writing()
                self._note_progress()
            _sync(file)
        self._note_progress()
        shard = Shard(os.path.basename(file.name), size_bytes, checksum)
        self._store.set(f"{moment}/{rank}", json.dumps(shard))
        if self._store.add(f"{moment}/count", 1) < ranks:
            return None
        texts = self._store.multi_get([f"{moment}/{each}" for each in range(ranks)])
        return [Shard(*json.loads(text)) for text in texts]

    def _note_progress(self) -> None:
        _end_with_the_process()
        if self.is_abandoned:
            raise TimeoutError("the disk has stalled")
        self._moved_at = time.monotonic()

    def _publish(self, draft: Path, shards: list[Shard], interval_secs: float) -> Save | None:
        if self._states.has(self.step):
            return None
        group, attempt, *_ = self._author
        save = Save(draft, self.step, group, attempt, shards, time.time(), interval_secs)
        save.publish()
        self._states.prune()
        return save


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}{f': {error.filename}' if error.filename else ''}"
    return str(error) if type(error) in (RuntimeError, TimeoutError) else repr(error)


def _end_with_the_process() -> None:
    """A part that is written stays, since another rank may yet publish it."""
    if threads.exiting.is_set():
        raise SystemExit


def _sync(file: Any) -> int:
    """The written pages are dropped from the cache, where they would count as the job's memory."""
    file.flush()
    os.fsync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return int(file.tell())
