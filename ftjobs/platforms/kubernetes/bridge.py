"""Runs in a pod, under `exec`, and answers a client's requests, one line of JSON each.

A stored run is read through the image that it ran with, so these messages can only gain fields.
"""

import base64
import contextlib
import select
import socket
import sys
from typing import Literal

from pydantic import BaseModel

from ftjobs.history import snapshots
from ftjobs.history.run_dir import RunDir, has_ended
from ftjobs.history.saved_states import MANIFEST, newest_first
from ftjobs.model.client_messages import Reply, Request
from ftjobs.model.config import Notify
from ftjobs.model.errors import FtjobsError, UnreachableError, UsageError
from ftjobs.network.notifications import deliver_test
from ftjobs.platforms.access import call_runner_of
from ftjobs.platforms.kubernetes import layout, mirroring

# A client that loses its network closes nothing.
_IDLE_SECS = 300
_PART_BYTES = 4 << 20


class SnapshotPart(BaseModel):
    number: int
    offset: int
    base64: str
    is_last: bool


class Question(BaseModel):
    """A request for the runner, a chore, or else a request for the files that match `patterns`."""

    request: Request | None = None
    timeout_secs: float = 0
    patterns: list[str] = []
    have: dict[str, mirroring.Mark] = {}
    # Records that end the history of a run with no runner, and the size that they follow.
    last_records: tuple[int, str] | None = None
    # To list the saves, and to read one of their files from an offset.
    saves: bool | None = None
    read: tuple[str, int] | None = None
    # The chores
    snapshot: SnapshotPart | None = None
    remove: Literal["all", "all but checkpoints"] | None = None
    test: Notify | None = None


class Answer(BaseModel):
    reply: Reply | None = None
    unreachable: str | None = None
    changes: list[mirroring.Change] = []
    more: bool = False
    has_checkpoints: bool | None = None
    # The folders that a removal has left, or the saves' files with the newest save's first.
    paths: list[str] | None = None
    base64: str | None = None
    error: str | None = None


def answer(run: RunDir, question: Question) -> Answer:
    if question.request:
        return _from_runner(run, question.request)
    if question.snapshot or question.remove or question.test:
        try:
            return _do_chore(run, question)
        except FtjobsError as error:
            return Answer(error=str(error))
    if question.saves or question.read:
        return _from_the_saves(run, question.read)
    if question.last_records and run.history.exists():
        _end_history(run, *question.last_records)
    changes, more = mirroring.changes(run.path, question.patterns, question.have)
    ended = run.history.exists() and has_ended(run)
    found = run.has_checkpoints() if ended else None
    return Answer(changes=changes, more=more, has_checkpoints=found)


def _do_chore(run: RunDir, question: Question) -> Answer:
    if question.test:
        return Answer(error=deliver_test(question.test, socket.gethostname(), None))
    if part := question.snapshot:
        archive = run.snapshot_archive(part.number)
        with run.writing():
            archive.parent.mkdir(parents=True, exist_ok=True)
            with archive.open("ab" if part.offset else "wb") as file:
                file.write(base64.b64decode(part.base64))
        if part.is_last:
            snapshots.unpack(run, part.number)
            archive.unlink()
        return Answer()
    kept = run.remove(checkpoints=question.remove == "all") if run.path.exists() else []
    return Answer(has_checkpoints=bool(kept), paths=list(map(str, kept)))


def _from_the_saves(run: RunDir, read: tuple[str, int] | None) -> Answer:
    saves = newest_first(run.states_to_load(run.header())) if run.history.exists() else ()
    names = ((save, [*(shard.name for shard in save.shards), MANIFEST]) for save in saves)
    paths = [str(save.path / name) for save, each in names for name in each]
    if read is None or read[0] not in paths:  # a live run may have removed it meanwhile
        return Answer(paths=paths)
    with contextlib.suppress(OSError), open(read[0], "rb") as file:
        file.seek(read[1])
        return Answer(base64=base64.b64encode(file.read(_PART_BYTES)).decode())
    return Answer()


def _from_runner(run: RunDir, request: Request) -> Answer:
    try:
        return Answer(reply=call_runner_of(run, request))
    except UnreachableError as error:
        return Answer(unreachable=str(error))
    except UsageError as error:
        return Answer(reply=Reply(error=str(error)))


def _end_history(run: RunDir, size: int, records: str) -> None:
    with run.history.open("r+b") as file:
        file.seek(size)
        if b"\n" not in file.read():  # or another client has ended it
            file.seek(size)
            file.write(records.encode())
            file.truncate()


def main() -> None:
    run = layout.directory_in_pods(sys.argv[1])
    while select.select([sys.stdin], [], [], _IDLE_SECS)[0] and (line := sys.stdin.readline()):
        print(answer(run, Question.model_validate_json(line)).model_dump_json(), flush=True)
