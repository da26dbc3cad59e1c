"""Keeps the run's latest step on disk, in case its groups are lost before a runner hears of it."""

import asyncio
import contextlib
import time

from ftjobs.history.files import write_atomically
from ftjobs.history.run_dir import RunDir
from ftjobs.model.agent_messages import Round

_GAP_SECS = 1


class ProgressFile:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._unwritten: Round | None = None
        self._writing: asyncio.Task[None] | None = None

    def note(self, commit: Round) -> None:
        """Only the first group of a quorum writes."""
        if commit.members and commit.members[0][0] == commit.group:
            self._unwritten = commit.model_copy(update={"at": time.time()})
            if self._writing is None or self._writing.done():
                self._writing = asyncio.create_task(self._write_all())

    async def _write_all(self) -> None:
        while commit := self._unwritten:
            self._unwritten = None
            with contextlib.suppress(OSError):
                await asyncio.to_thread(self._write, commit)
            await asyncio.sleep(_GAP_SECS)

    def _write(self, commit: Round) -> None:
        path = self._run.progress_file(commit.group)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, commit.model_dump_json().encode())
