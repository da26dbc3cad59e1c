"""Where a run's files are, and how a run is found by name."""

import contextlib
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ftjobs import __version__
from ftjobs.history.files import has_files, warn_of_damage, write_atomically
from ftjobs.history.records import encode, header_for, read_history
from ftjobs.history.saved_states import newest_first
from ftjobs.model.bases import Model
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import (
    AmbiguousRunError,
    DamagedFileError,
    DiskError,
    NoSuchRunError,
    UsageError,
)
from ftjobs.model.events import RunCreated, group_label

# Short enough that a job's name, with its group and launch, fits in a DNS label.
_MAX_SLUG = 24
_NOTIFY_CHANGES = "notify.json"


class RunnerRecord(Model):
    """Who holds a runner generation."""

    address: str
    host: str
    pid: int
    # Processes with the same value here share their pids, so one can look the other up.
    machine: str
    process_started: float
    job_name: str | None = None
    job_id: str | None = None
    released: bool = False


def home() -> Path:
    return Path(os.environ.get("FTJOBS_HOME") or "~/.ftjobs").expanduser().absolute()


def new_run_id(name: str) -> str:
    """An id that is safe as a directory, a job's name and a DNS label, whatever the name."""
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    if not slug[:1].isalpha():
        slug = f"run-{slug}"
    return f"{slug[:_MAX_SLUG].strip('-')}-{secrets.token_hex(3)}"


@dataclass(unsafe_hash=True)
class RunDir:
    path: Path

    def __post_init__(self) -> None:
        self.run_id = self.path.name
        self.history = self.path / "history.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.state = self.path / "state"
        self.backlogs = self.path / "backlogs"
        self.logs = self.path / "logs"

    def snapshot(self, number: int) -> Path:
        return self.path / "code" / str(number)

    def snapshot_archive(self, number: int) -> Path:
        return self.path / "code" / f"{number}.tar.gz"

    def sources(self, number: int) -> Path:
        """The copies of the user's Python files. They are numbered as snapshots are."""
        return self.path / "sources" / str(number)

    def checkpoints_for(self, settings: RunConfig | RunCreated) -> Path:
        return Path(settings.checkpoint_dir or self.checkpoints)

    def state_for(self, settings: RunConfig | RunCreated) -> Path:
        """The folder of the state that ftjobs saves."""
        shared = settings.recovery.state_dir
        return Path(shared, self.run_id) if shared else self.state

    def states_to_load(self, header: RunCreated) -> list[str]:
        """Its own folder, and then those of the runs that it continues."""
        return [str(self.state_for(header)), *(header.earlier_states or [])]

    def has_checkpoints(self) -> bool:
        """The script's own, or saved state."""
        header = self.header()
        saves = newest_first(self.states_to_load(header))
        return has_files(self.checkpoints_for(header)) or any(saves)

    def progress_file(self, group: int) -> Path:
        """It has the latest step that the group has committed as the first of its quorum."""
        return self.backlogs / f"{group}.progress"

    def mark_lighthouse(self, generation: int) -> None:
        (self.path / "lighthouses" / str(generation)).mkdir(parents=True, exist_ok=True)

    def latest_lighthouse(self) -> int:
        return _highest_number_in(self.path / "lighthouses")

    def job_log(self, job_name: str) -> Path:
        return self.logs / "jobs" / f"{job_name}.log"

    def attempt_logs(self, group: int, attempt: int) -> Path:
        return self.logs / group_label(group).replace(" ", "-") / f"attempt-{attempt}"

    def create(self, config: RunConfig, **inherited: Any) -> None:
        """`inherited` has the header's fields about a run that this one continues."""
        header = header_for(self.run_id, config).model_copy(update=inherited)
        try:
            (self.logs / "jobs").mkdir(parents=True, exist_ok=True)
            write_atomically(self.path / "token", secrets.token_hex(32).encode())
            write_atomically(self.path / "config.json", config.model_dump_json(indent=2).encode())
            write_atomically(self.history, encode(header), mode=0o644)
        except OSError as error:
            raise UsageError(
                f"cannot create {self.path}: {error.strerror}; set FTJOBS_HOME to a writable place"
            ) from None

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DiskError(f"cannot write to {self.path}: {error.strerror}") from None

    def require_writable(self) -> None:
        with self.writing(), tempfile.TemporaryFile(dir=self.path, buffering=0) as file:
            file.write(b"?")

    def header(self) -> RunCreated:
        return read_history(self.history)[0]

    def config(self) -> RunConfig:
        """It has the changes to `notify`. Those to `recovery` are in the history."""
        try:
            config = RunConfig.model_validate_json(self._read_private("config.json"))
            return config.with_changes({"notify": self._notify_changes()})
        except ValidationError as error:
            if error.errors()[0]["type"] == "json_invalid":
                raise DamagedFileError(f"{self.path / 'config.json'} is damaged") from None
            key = ".".join(map(str, error.errors()[0]["loc"])) or "config.json"
            raise UsageError(
                f"{self.run_id} was started by ftjobs {self.header().release}, and this is ftjobs "
                f"{__version__}, which cannot use its setting {key}"
            ) from None

    def change_notify(self, values: dict[str, Any]) -> None:
        changes = json.dumps(self._notify_changes() | values)
        with self.writing():
            write_atomically(self.path / _NOTIFY_CHANGES, changes.encode())

    def remove(self, checkpoints: bool) -> list[Path]:
        """Follows no link. Returns the folders of checkpoints that are left."""
        kept = [each for each in (self.checkpoints, self.state) if has_files(each)]
        kept = [] if checkpoints else kept
        with self.writing():
            # The history goes last, so that a removal which is cut short can be repeated.
            for entry in sorted(self.path.iterdir(), key=lambda entry: entry == self.history):
                if entry in kept:
                    continue
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
                else:
                    entry.unlink()
            if not kept:
                (self.path.unlink if self.path.is_symlink() else self.path.rmdir)()
        return kept

    def token(self) -> str:
        if not re.fullmatch(r"\w{64}\s*", token := self._read_private("token")):
            raise DamagedFileError(f"{self.path / 'token'} is damaged")
        return token

    def generation_dir(self, generation: int) -> Path:
        return self.path / "runners" / str(generation)

    def latest_generation(self) -> int:
        """The number of the latest runner, or 0 if none has claimed the run."""
        return _highest_number_in(self.path / "runners")

    def runner_record(self, generation: int | None = None) -> RunnerRecord | None:
        path = self.generation_dir(generation or self.latest_generation()) / "runner.json"
        try:
            return RunnerRecord.model_validate_json(path.read_bytes())
        except ValidationError:
            warn_of_damage(path, "that runner cannot be reached")
        except FileNotFoundError:
            pass
        return None

    def write_runner_record(self, generation: int, record: RunnerRecord) -> None:
        path = self.generation_dir(generation) / "runner.json"
        write_atomically(path, record.model_dump_json().encode(), mode=0o644)

    def _notify_changes(self) -> dict[str, Any]:
        try:
            if (path := self.path / _NOTIFY_CHANGES).exists():
                return dict(json.loads(self._read_private(_NOTIFY_CHANGES)))
        except ValueError:
            warn_of_damage(path, "what `ftjobs set` changed under `notify` is lost")
        return {}

    def _read_private(self, name: str) -> str:
        try:
            return (self.path / name).read_text(encoding="utf-8", errors="replace")
        except OSError as error:
            raise UsageError(f"cannot read {self.path / name}: {error.strerror}") from None


def _highest_number_in(directory: Path) -> int:
    """By a listing, because NFS would remember for a minute that a name does not exist."""
    return max((int(p.name) for p in directory.glob("*") if p.name.isdecimal()), default=0)


def all_runs() -> list[RunDir]:
    """The most recently active last."""
    histories = sorted(home().glob("*/history.jsonl"), key=lambda path: path.stat().st_mtime)
    return [RunDir(history.parent) for history in histories]


def has_ended(run: RunDir) -> bool:
    """Reads only the end of the history, so that finding a run stays cheap."""
    with run.history.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 100))
        return file.read().endswith(b',"type":"run_ended"}\n')


def find_run(reference: str | None) -> RunDir:
    """By id, name or directory. A live run wins, then one that no other continues."""
    if reference and os.sep in reference and Path(reference, "history.jsonl").is_file():
        return RunDir(Path(reference).resolve())
    runs = all_runs()
    if reference is not None:
        by_id = [run for run in runs if run.run_id == reference]
        runs = by_id or [run for run, header in headers(runs) if header.name == reference]
    if not runs:
        which = "" if reference is None else f" {reference!r}"
        raise NoSuchRunError(f"there is no run{which} in {home()}")
    candidates = [run for run in runs if not has_ended(run)] or runs
    if len(candidates) > 1:
        continued = {header.continues for _, header in headers(runs)}
        candidates = [run for run in candidates if run.run_id not in continued]
    if len(candidates) > 1:
        ids = ", ".join(run.run_id for run in reversed(candidates[-10:]))
        error = AmbiguousRunError(f"several runs fit; name one of them: {ids}")
        started = {run: header.at for run, header in headers(candidates)}
        error.latest = max(candidates, key=lambda run: started.get(run, 0)).run_id
        raise error
    return candidates[0]


def headers(runs: list[RunDir]) -> Iterator[tuple[RunDir, RunCreated]]:
    for run in runs:
        with contextlib.suppress(UsageError):  # one damaged run must not hide the others
            yield run, run.header()
