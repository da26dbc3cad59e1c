"""Quorums that can no longer succeed, and calls that are abandoned when theirs is one of them."""

import collections
import math
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeVar

from ftjobs.model.background import in_thread

T = TypeVar("T")

_CHECK_SECS = 0.02


class BrokenQuorums:
    def __init__(self) -> None:
        self._ids: collections.deque[int] = collections.deque(maxlen=16)

    def add(self, quorum_id: int) -> None:
        self._ids.append(quorum_id)

    def __contains__(self, quorum_id: int | None) -> bool:
        return quorum_id in self._ids

    def check(self, quorum_id: int | None) -> None:
        if quorum_id in self:
            raise ConnectionAbortedError("ftjobs: a member of this quorum is gone")

    def abandonable(
        self, quorum_id: int | None, call: Callable[[], T], timeout_secs: float = math.inf
    ) -> T:
        """For a call that nothing can wake. It runs in a thread that is left to end by itself."""
        self.check(quorum_id)
        result, deadline = in_thread(call), time.monotonic() + timeout_secs
        while not wait([result], _CHECK_SECS).done:
            self.check(quorum_id)
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer in {timeout_secs:g} s")
        return result.result()
