"""What a platform answers. The defaults suit one whose nodes share files with its users."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ftjobs.history.run_dir import RunDir
from ftjobs.model.config import RunConfig
from ftjobs.model.findings import Finding
from ftjobs.platforms.access import Access

if TYPE_CHECKING:
    from ftjobs.platforms.backend import Backend


class Platform:
    """Its methods import TorchX and clients only when called, so that `ftjobs status` is quick."""

    def __init__(self, package: str) -> None:
        self._package = package

    def backend(self, run: RunDir, config: RunConfig) -> Backend:
        """Submits, finds and cancels the run's jobs. It is `BACKEND` in the folder's backend.py."""
        kind: type[Backend] = importlib.import_module(f"{self._package}.backend").BACKEND
        return kind(run, config)

    def access(self, run: RunDir) -> Access:
        """Reaches the run's files and its runner, and cleans up after it."""
        return Access(run, lambda: self.backend(run, run.config()))

    def detect(self) -> tuple[bool, str]:
        """Whether `auto` should choose this platform, and why or why not."""
        return False, ""

    def with_defaults(self, config: RunConfig) -> RunConfig:
        return config

    def start_first_runner(self, run: RunDir) -> None:
        self.access(run).backend.launch_runner()

    def directory_on_nodes(self, run: RunDir) -> RunDir:
        return run

    def checks(self, config: RunConfig, wait_secs: float) -> Iterable[Finding]:
        """For `ftjobs doctor`. A remote platform's are the only ones that reach its nodes."""
        return ()

    def adopt_runs(self, place: str) -> None:
        """Makes the runs that other machines started in `place` known to this one."""

    def mend_torchx(self) -> None:
        """Works around a fault in TorchX's own scheduler for this platform, for the components."""
