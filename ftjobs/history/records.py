"""The history file: JSON Lines, because SQLite is unsafe on NFS."""

import contextlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ftjobs import PROTOCOL, __version__
from ftjobs.history.files import warn_of_damage
from ftjobs.model import events as ev
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UsageError

_EVENT: TypeAdapter[ev.Event] = TypeAdapter(ev.Stored, config={"defer_build": True})
_MAX_UNWRITTEN_STEP_BYTES = 16 << 20


def encode(event: ev.Event) -> bytes:
    return event.model_dump_json(exclude_none=True).encode() + b"\n"


def header_for(run_id: str, config: RunConfig) -> ev.RunCreated:
    copied = ["scheduler", "replica_count", "min_replicas", "nodes", "spare_nodes"]
    copied += ["verify", "recovery", "checkpoint_dir"]
    return ev.RunCreated(
        **{key: getattr(config, key) for key in copied},
        at=time.time(),
        release=__version__,
        protocol=PROTOCOL,
        run_id=run_id,
        name=config.name or run_id,
        external_lighthouse=config.lighthouse.address,
        join_timeout_secs=config.lighthouse.join_timeout_secs,
        verify_ignore=config.verify_ignore or None,
        has_health_check=config.health_check is not None,
    )


_PROGRESS_SECS, _PROGRESS_LINES = 1, 10_000
_progress: ContextVar[Callable[[str], object] | None] = ContextVar("progress", default=None)


@contextlib.contextmanager
def telling_of_progress(say: Callable[[str], object] | None) -> Iterator[None]:
    """Inside it, a reading that takes long says how far it has come."""
    token = _progress.set(say)
    try:
        yield
    finally:
        _progress.reset(token)


class HistoryReader:
    """Each `read` yields the whole records added since the last. It skips any that are damaged."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.offset = 0
        self._has_header = False

    def read(self) -> Iterator[ev.Event]:
        _EVENT.rebuild()
        decode = _EVENT.validator.validate_json
        with self._path.open("rb") as file:
            if not self._has_header:
                header, self.offset = self._read_header(file.readline())
                self._has_header = True
                yield header
            file.seek(self.offset)
            say, said_at = _progress.get(), time.monotonic()
            for number, line in enumerate(file, 1):
                if (
                    say
                    and number % _PROGRESS_LINES == 0
                    and time.monotonic() - said_at > _PROGRESS_SECS
                ):
                    said_at = time.monotonic()
                    say(f"reading the history: {self.offset / os.fstat(file.fileno()).st_size:.0%}")
                if not line.endswith(b"\n"):
                    return  # being written, or cut off by a crash
                self.offset += len(line)
                try:
                    event = decode(line)
                except ValidationError:
                    warn_of_damage(self._path, "some of its records are missing")
                    continue
                if type(event) is not ev.StepCommitted:
                    _add_missing_fields(event)
                yield event

    def read_from_start(self) -> tuple[ev.RunCreated, Iterator[ev.Event]]:
        """The first record, and the rest."""
        self._has_header = False
        header = next(events := self.read())
        assert isinstance(header, ev.RunCreated)
        return header, events

    def _read_header(self, line: bytes) -> tuple[ev.RunCreated, int]:
        """With its length. If it is damaged, `config.json` has most of what it said."""
        with contextlib.suppress(ValueError, TypeError, KeyError, OverflowError):
            fields = json.loads(line)
            if fields["type"] == "run_created" and int(fields["format"]) > ev.FORMAT:
                raise UsageError(
                    f"{self._path} is in history format {fields['format']}, and this ftjobs reads "
                    f"up to format {ev.FORMAT}; upgrade ftjobs"
                )
            if line.endswith(b"\n"):
                return ev.RunCreated.model_validate_json(line), len(line)
        settings = self._path.with_name("config.json")
        try:
            config = RunConfig.model_validate_json(settings.read_bytes())
        except (OSError, ValueError):
            raise UsageError(f"{self._path} is not an ftjobs history") from None
        warn_of_damage(self._path, "its first record is made up from config.json")
        header = header_for(self._path.parent.name, config)
        return header.model_copy(update={"at": settings.stat().st_mtime}), 0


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
