"""The user's own code: where a worker imports it from, and whether it has changed."""

import contextlib
import hashlib
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import ftjobs

_MAX_FILES = 2000
_MAX_BYTES = 1 << 22
_INSTALLED = {"site-packages", "dist-packages"}
_NOT_THE_USERS = ("ftjobs", "torch", "torchft")


@dataclass(frozen=True)
class Code:
    workspace: str
    cwd: str
    # What Python would put first on sys.path.
    first_path: str
    snapshot: str | None = None

    def frozen(self, path: str) -> str:
        """Its counterpart in the snapshot, if it has one."""
        whole = Path(self.workspace, path)
        if self.snapshot and whole.is_relative_to(self.workspace):
            copy = Path(self.snapshot, whole.relative_to(self.workspace))
            return str(copy) if copy.exists() else path
        return path

    def search_path(self, unfrozen: list[str]) -> list[str]:
        return [self.frozen(entry) for entry in (self.first_path, *unfrozen)]

    def loaded_files(self) -> Iterator[str]:
        for name, module in list(sys.modules.items()):
            if type(module) is ModuleType and name.partition(".")[0] not in _NOT_THE_USERS:
                yield vars(module).get("__file__") or ""

    def digests(self, paths: Iterable[str], with_snapshot: bool = False) -> dict[str, str]:
        """Of those paths that are the user's, by their name in the workspace."""
        searched = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        roots = [self.workspace, self.first_path, *searched]
        skipped = [os.path.dirname(os.__file__), os.path.dirname(ftjobs.__file__)]
        if self.snapshot:
            (roots if with_snapshot else skipped).append(self.snapshot)
        inside, outside = (tuple(os.path.join(p, "") for p in each) for each in (roots, skipped))
        found: dict[str, str] = {}
        for path in paths:
            is_own = str(path).startswith(inside) and not path.startswith(outside)
            if is_own and _INSTALLED.isdisjoint(path.split(os.sep)) and len(found) < _MAX_FILES:
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    name = path.removeprefix(os.path.join(self.workspace, ""))
                    name = os.fsencode(name).decode(errors="replace")
                    found[name] = hashlib.sha256(file.read(_MAX_BYTES)).hexdigest()[:12]
        return found


def files_behind(error: BaseException) -> list[str]:
    """A module that failed to load is not among the loaded ones."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [*files, error.filename or ""] if isinstance(error, SyntaxError) else files
