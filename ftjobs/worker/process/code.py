"""The user's own code: where a worker imports it from, and which copy of it."""

import os
from dataclasses import dataclass
from pathlib import Path

from ftjobs.worker.process.frozen_sources import FrozenSources


@dataclass(frozen=True)
class Code:
    workspace: str
    cwd: str
    # What Python would put first on sys.path.
    first_path: str
    snapshot: str | None = None
    # The run's copies of the Python files, and when this attempt or fork server was started.
    sources: str | None = None
    started_at: float = 0

    def in_snapshot(self, path: str) -> str:
        """Its counterpart in the snapshot, if it has one."""
        whole = Path(self.workspace, path)
        if self.snapshot and whole.is_relative_to(self.workspace):
            copy = Path(self.snapshot, whole.relative_to(self.workspace))
            return str(copy) if copy.exists() else path
        return path

    def search_path(self, unfrozen: list[str]) -> list[str]:
        return [self.in_snapshot(entry) for entry in (self.first_path, *unfrozen)]

    def frozen_sources(self, script: str | None = None) -> FrozenSources | None:
        if not self.sources:
            return None
        scripts = {os.path.abspath(script)} if script else set()
        roots = [self.workspace, self.first_path, *map(os.path.dirname, scripts)]
        return FrozenSources(
            Path(self.sources), roots, self.snapshot, self.started_at, never_generated=scripts
        )
