"""Notices a script that loads its checkpoint, in case it still comes back at step 0."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from ftjobs.model import worker_messages as messages
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.hooks import patching


class CheckpointWatch:
    """A file that is older than the run is no checkpoint of it, but pretrained weights or data."""

    def __init__(self, link: AgentLink, oldest_file: str) -> None:
        self._link, self._oldest_file = link, oldest_file
        self._watching = True

    def start(self) -> None:
        import torch

        # Scripts pickle `torch.load` for their data loaders, so it has to stay what it is.
        patching.wrap(torch.serialization, "_open_file_like", self._open)

    def attach(self, manager: Any) -> None:
        patching.before(manager, "start_quorum", self._stop)

    def _stop(self) -> None:
        self._watching = False

    def _open(self, open_file: Callable[..., Any], file: Any, mode: str) -> Any:
        if self._watching and "r" in mode:
            with contextlib.suppress(OSError, TypeError):
                path = file if isinstance(file, os.PathLike) else getattr(file, "name", file)
                if os.path.getmtime(path) > os.path.getmtime(self._oldest_file):
                    self._link.send(messages.LoadedCheckpoint(os.path.basename(os.fsdecode(path))))
                    self._stop()
        return open_file(file, mode)
