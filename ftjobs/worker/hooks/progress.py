"""Tells the agent what a rank has committed, and whether it works, waits or does nothing."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from ftjobs.model import worker_messages as messages
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.hooks import patching

_NO_STATE = (
    "the script registered no state, so no group can heal from another; give its Manager "
    "`state_dict` and `load_state_dict`"
)


class RoundReporter:
    """The relay would learn of a commit only at the next quorum, and never of the last one."""

    def __init__(self, manager: Any, link: AgentLink) -> None:
        patching.require(manager, "_quorum_id", "_group_rank", "_commit_failures")
        patching.require(manager, "_min_replica_size", "_user_state_dicts")
        self._manager = manager
        self._link = link
        self._first_error = ""
        patching.wrap(manager, "report_error", self._note_error)
        patching.after_commit(manager, self._report)

    def _note_error(self, report_error: Callable[[Exception], None], e: Exception) -> None:
        """torchft keeps a round's last error, and that is only a consequence of its first."""
        if isinstance(e, AssertionError) and not self._manager._user_state_dicts:
            self._first_error = self._first_error or _NO_STATE
        self._first_error = self._first_error or f"{type(e).__name__}: {e}"
        report_error(e)

    def _report(self, committed: bool) -> None:
        manager = self._manager
        error, self._first_error = self._first_error, ""
        groups, needed = manager.num_participants(), manager._min_replica_size
        if groups < needed and not error:
            error = f"the script's min_replica_size is {needed}, and {groups} group(s) took part"
        # One failed round is any fault's normal cost. After that, at the 2nd, 4th, 8th and so on.
        failures = manager._commit_failures
        if error and failures > 1 and failures.bit_count() == 1:
            self._link.send(messages.RoundsFail(error))
        if manager._group_rank == 0:
            step = manager.current_step() + (not committed)
            self._link.send(
                messages.RoundEnded(step, committed, manager._quorum_id, groups, groups >= needed)
            )


class Activity:
    """As a context, marks time spent in a torchft call that waits for other ranks."""

    def __init__(self) -> None:
        self._waits = 0
        self._last_active = time.monotonic()
        self._stuck_after = math.inf
        self._joined_at = 0.0
        # The longest of this round, and of each of the two before it.
        self._pauses = collections.deque([0.0], maxlen=3)
        self._current_step: Callable[[], int] = lambda: 0
        self._queued_on_gpu = 0

    def watch(self, manager: Any) -> None:
        import torchft.manager
        import torchft.process_group

        for name in ("start_quorum", "wait_quorum", "allreduce", "should_commit"):
            patching.around(manager, name, lambda: self)
        patching.around(torchft.manager._ManagedWork, "wait", lambda: self)
        for module in (torchft.manager, torchft.process_group):
            patching.around(module, "synchronize", lambda: self._waiting_for_the_gpu(manager))
        # LocalSGD and DiLoCo call this at every inner step, however far apart their syncs are.
        patching.before(manager, "allow_state_dict_read", self._touch)
        patching.around(manager, "_async_quorum", self._joining)
        patching.wrap(manager, "allreduce", self._count_on_gpu)
        patching.after_commit(manager, self._end_round)
        self._current_step = manager.current_step
        self._last_active = time.monotonic()

    def pulse(self) -> messages.Pulse:
        now = time.monotonic()
        waiting = self._waits > 0 and now < self._stuck_after
        lag = 0 if waiting else max(0, now - max(self._last_active, self._joined_at))
        pause, position = max(list(self._pauses)), (self._current_step(), self._queued_on_gpu)
        return messages.Pulse(now - self._last_active, waiting, lag, pause, position=position)

    def _count_on_gpu(
        self, reduce: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._queued_on_gpu += tensor.is_cuda
        return reduce(tensor, *args, **kwargs)

    def _end_round(self, committed: bool) -> None:
        self._pauses.append(0.0)
        self._queued_on_gpu = 0

    @contextlib.contextmanager
    def _joining(self) -> Iterator[None]:
        """While its quorum or a heal is under way, a rank holds nobody up by being busy."""
        self._joined_at = math.inf
        try:
            yield
        finally:
            self._joined_at = time.monotonic()

    @contextlib.contextmanager
    def _waiting_for_the_gpu(self, manager: Any) -> Iterator[None]:
        """torchft aborts a collective between groups at its timeout.

        So a GPU that is still busy after that is stuck inside this group, and waits for no other.
        """
        timeout = getattr(patching.innermost_group(manager), "_timeout", manager._timeout)
        secs = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        self._stuck_after = time.monotonic() + secs
        try:
            yield
        finally:
            self._stuck_after = math.inf

    def __enter__(self) -> None:
        self._waits += 1
        self._touch()

    def __exit__(self, *_: object) -> None:
        self._waits -= 1
        self._touch()

    def _touch(self) -> None:
        now = time.monotonic()
        self._pauses[-1] = max(self._pauses[-1], now - self._last_active)
        self._last_active = now
