"""The configuration of a job that starts before any run directory exists.

It waits in a private file, because TorchX writes a job's arguments and variables into its batch
script. The file stays for a job that is queued, or started again.
"""

import contextlib
import time
from pathlib import Path

from ftjobs.history.files import write_atomically
from ftjobs.history.run_dir import home
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UsageError

_KEPT_SECS = 90 * 86400
# It follows a run's id in the name. The other components make no run.
OF_A_RUN = ".run"


def leave(name: str, config: RunConfig) -> None:
    folder = _path(name).parent
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.iterdir():
        with contextlib.suppress(OSError):  # it is someone else's
            if old.stat().st_mtime < time.time() - _KEPT_SECS:
                old.unlink()
    write_atomically(_path(name), config.model_dump_json().encode())


def read(name: str) -> RunConfig:
    try:
        return RunConfig.model_validate_json(_path(name).read_bytes())
    except OSError as error:
        advice = "FTJOBS_HOME must be shared with the machine that ran `torchx run`"
        raise UsageError(f"{_path(name)}: {error.strerror}; {advice}") from None


def waiting_runs() -> list[tuple[str, RunConfig, float]]:
    """Each one's id and when it was submitted, the latest first."""
    found = []
    for path in _path("").parent.glob(f"*{OF_A_RUN}.json"):
        with contextlib.suppress(OSError, ValueError, UsageError):
            found.append((path.stem.removesuffix(OF_A_RUN), read(path.stem), path.stat().st_mtime))
    return sorted(found, key=lambda each: -each[2])


def discard(name: str) -> None:
    _path(name).unlink(missing_ok=True)


def _path(name: str) -> Path:
    return home() / ".submitted" / f"{name}.json"
