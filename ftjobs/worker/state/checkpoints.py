"""Notices a script that loads its checkpoint, in case it still comes back at step 0."""

import contextlib
import os
from typing import Any

from ftjobs.model import worker_messages as messages
from ftjobs.worker.agent_link import AgentLink


class CheckpointWatch:
    """A file that is older than the run is no checkpoint of it, but pretrained weights or data."""

    def __init__(self, link: AgentLink, oldest_file: str) -> None:
        self._link, self._oldest_file = link, oldest_file
        self._watching = True

    def note_load(self, file: Any) -> None:
        if self._watching:
            with contextlib.suppress(OSError, TypeError):
                path = file if isinstance(file, os.PathLike) else getattr(file, "name", file)
                if os.path.getmtime(path) > os.path.getmtime(self._oldest_file):
                    self._link.send(messages.LoadedCheckpoint(os.path.basename(os.fsdecode(path))))
                    self.stop_watching()

    def stop_watching(self) -> None:
        self._watching = False
