"""A Gloo collective that can be walked away from.

Gloo forgets a send whose write fails. The collective then waits for that send until its timeout,
and closing its connections does not wake it.
"""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch.distributed import Work

from ftjobs.worker.adapter.manager import Group

_CHECK_EVERY = timedelta(seconds=0.25)


class AbandonableWork(Work):
    def __init__(self, work: Work, group: Group, is_lost: Callable[[], bool]) -> None:
        super().__init__()
        self._work = work
        self._group = group
        self._is_lost = is_lost

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            return self._work.wait(timeout)
        while not self._work.is_completed():
            if self._is_lost():
                outlast(self._group.native, [self._work])
                raise ConnectionAbortedError("ftjobs: a member of this quorum is gone")
            with contextlib.suppress(RuntimeError):  # a real error is raised again below
                self._work.wait(_CHECK_EVERY)
        return self._work.wait()

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def get_future(self) -> Any:
        return self._work.get_future()

    def block_current_stream(self) -> None:
        self._work.block_current_stream()


def outlast(native_group: Any, works: list[Work]) -> None:
    """Destroying a group waits for its collectives, so another thread has to be its last owner."""

    def wait(group: Any) -> None:
        for work in works:
            with contextlib.suppress(Exception):
                work.wait()

    threading.Thread(target=wait, args=[native_group], daemon=True).start()
