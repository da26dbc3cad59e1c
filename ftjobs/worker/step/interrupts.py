"""Frees a rank from a quorum that can no longer succeed.

A peer whose node lost power sends no RST, and one that died during a reconfigure is waited for
until the timeout. The relay knows when a quorum is broken, so no timeout has to be shortened and
a slow, healthy start is never disturbed.

Only the connections of torchft's process group and of its heals are cut, wherever they lead.
"""

import contextlib
import math
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ftjobs.model import worker_messages as messages
from ftjobs.worker.adapter.manager import Group, Manager
from ftjobs.worker.adapter.stages import Quorum
from ftjobs.worker.broken_quorums import BrokenQuorums
from ftjobs.worker.state.traffic import Traffic
from ftjobs.worker.step import sockets
from ftjobs.worker.step.gloo_work import AbandonableWork

# A Gloo collective that has not failed this long after its connections were cut never will.
_LOST_WORK_SECS = 0.5
_UNVOTED_SECS = 2


class Abort:
    def __init__(self, group: Group) -> None:
        self._group = group

    def after_failed_commit(self, committed: bool) -> None:
        """A survivor that saw an error keeps its sockets open, and its neighbours wait on them.

        The failed commit makes the next quorum a new one, so the group is rebuilt anyway.
        """
        if not committed:
            self._group.abort()


class Interrupts:
    def __init__(self, manager: Manager, broken: BrokenQuorums, traffic: Traffic) -> None:
        self._manager, self._group = manager, manager.group
        self._broken, self._traffic = broken, traffic
        self._lock = threading.Lock()
        # The quorum that the process group is set up for. None during a reconfigure.
        self._configured_for: int | None = None
        self._connections: set[int] = set()
        self._cut_at = self._unvoted_at = math.inf
        self._is_in_a_round = False

    def note_asking(self) -> None:
        self._unvoted_at = time.monotonic() if self._is_in_a_round else math.inf

    def free_those_left_waiting(self) -> None:
        """The script has left a round without a vote, and the others may be in its allreduce.

        They get a moment first, because a GradScaler makes all groups skip the same vote.
        """
        if time.monotonic() - self._unvoted_at > _UNVOTED_SECS:
            self._unvoted_at = math.inf
            self.interrupt(messages.GiveUpQuorum(self._manager.quorum_id))

    def note_granted(self, quorum: Quorum) -> None:
        self._is_in_a_round, self._unvoted_at = True, math.inf

    def end_round(self, committed: bool) -> None:
        self._is_in_a_round = False

    def free_the_loops_peers(self, error: Exception) -> None:
        """They would wait for its next allreduce. For other scripts, `FinishStep` frees them."""
        is_a_veto = isinstance(error, FloatingPointError)  # every group casts that one
        if self._manager.is_the_loops and not is_a_veto:
            self.interrupt(messages.GiveUpQuorum(self._manager.quorum_id))

    def interrupt(self, order: messages.GiveUpQuorum) -> None:
        """The order names its quorum, so one that comes late cannot break the next."""
        with self._lock:
            self._broken.add(order.quorum_id)
            if self._configured_for == order.quorum_id:
                self._disconnect()

    @contextlib.contextmanager
    def track_connections(self) -> Iterator[None]:
        with self._lock:
            self._configured_for, self._connections, self._cut_at = None, set(), math.inf
        open_before = sockets.open_sockets()
        try:
            yield
        except ConnectionAbortedError as error:
            # A Baby group's frame holds its child's ends of the pipes, which would hide its death.
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            with self._lock:
                self._configured_for = self._manager.quorum_id
                if self._group.is_gloo:
                    self._connections = sockets.opened_by(self._group, since=open_before)
                if self._configured_for in self._broken:
                    self._disconnect()

    def allreduce(self, tensors: Any, options: Any) -> Any:
        self._broken.check(self._manager.quorum_id)
        work = self._group.allreduce(tensors, options)
        return AbandonableWork(work, self._group, self._is_lost) if self._group.is_gloo else work

    def abandonable(self, call: Callable[[], Any]) -> Any:
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

        def call_on_this_device() -> Any:
            if device is not None:  # a new thread starts on GPU 0
                torch.cuda.set_device(device)
            return call()

        return self._broken.abandonable(self._manager.quorum_id, call_on_this_device)

    def _is_lost(self) -> bool:
        return time.monotonic() - self._cut_at > _LOST_WORK_SECS

    def _disconnect(self) -> None:
        sockets.cut(self._connections)
        self._traffic.cut()
        self._cut_at = time.monotonic()
        if self._group.is_nccl or self._group.child:
            self._group.abort()
