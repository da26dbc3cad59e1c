"""The history file: JSON Lines, because SQLite is unsafe on NFS."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ftjobs.model import events as ev
from ftjobs.model.errors import UsageError

_EVENT: TypeAdapter[ev.Event] = TypeAdapter(ev.Stored, config={"defer_build": True})
_MAX_UNWRITTEN_STEP_BYTES = 16 << 20


def encode(event: ev.Event) -> bytes:
    return event.model_dump_json(exclude_none=True).encode() + b"\n"


class HistoryReader:
    """Each `read` yields the whole records added since the last."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.offset = 0

    def read(self) -> Iterator[ev.Event]:
        _EVENT.rebuild()
        decode = _EVENT.validator.validate_json
        with self._path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return  # being written, or cut off by a crash
                if self.offset == 0:
                    self._check_format(line)
                try:
                    event = decode(line)
                except ValidationError:
                    raise UsageError(
                        f"{self._path}: the record at byte {self.offset} is damaged, "
                        "or was written by a newer ftjobs"
                    ) from None
                if type(event) is not ev.StepCommitted:
                    _add_missing_fields(event)
                self.offset += len(line)
                yield event

    def read_from_start(self) -> tuple[ev.RunCreated, Iterator[ev.Event]]:
        """The first record, and the rest."""
        self.offset = 0
        events = self.read()
        if not isinstance(header := next(events, None), ev.RunCreated):
            raise UsageError(f"{self._path} holds no whole record")
        return header, events

    def _check_format(self, line: bytes) -> None:
        try:
            header = json.loads(line)
            version = int(header["format"]) if header["type"] == "run_created" else None
        except (ValueError, TypeError, KeyError, OverflowError):
            version = None
        if version is None:
            raise UsageError(f"{self._path} is not an ftjobs history")
        if version > ev.FORMAT:
            raise UsageError(
                f"{self._path} is in history format {version}, and this ftjobs reads up to "
                f"format {ev.FORMAT}; upgrade ftjobs"
            )


def _add_missing_fields(event: ev.Event) -> None:
    """Releases up to 0.2 had these facts only in the words."""
    if isinstance(event, ev.AttemptStopping) and event.rank is None:
        named = re.match(r"rank (\d{1,9}) ", event.detail)
        event.rank = int(named[1]) if named else None
    elif isinstance(event, ev.WorkerFailed) and event.signalled is None:
        event.signalled = bool(re.search("SIG(KILL|TERM)|after a signal", event.detail))


def read_history(path: Path) -> tuple[ev.RunCreated, Iterator[ev.Event]]:
    return HistoryReader(path).read_from_start()


class HistoryWriter:
    """Appends after the last whole record. What a full disk refuses is kept and written later."""

    def __init__(self, path: Path, offset: int) -> None:
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND)
        os.ftruncate(self._fd, offset)
        self._unwritten = bytearray()
        self.error: OSError | None = None

    def append(self, event: ev.Event) -> None:
        routine = isinstance(event, ev.StepCommitted) and event.members is None
        if not (routine and len(self._unwritten) > _MAX_UNWRITTEN_STEP_BYTES):
            self._unwritten += encode(event)
        self.flush()

    def flush(self) -> None:
        try:
            while self._unwritten:
                del self._unwritten[: os.write(self._fd, self._unwritten)]
            self.error = None
        except OSError as error:
            self.error = error

    def sync(self) -> None:
        """Make the records so far survive the loss of this node."""
        try:
            os.fsync(self._fd)
        except OSError as error:
            self.error = error

    def close(self) -> None:
        """What is still unwritten is dropped."""
        os.close(self._fd)
