"""Frees a rank from a quorum that can no longer succeed.

A peer whose node lost power sends no RST, and one that died during a reconfigure is waited for
until the timeout. The relay knows when a quorum is doomed, so no timeout has to be shortened and
a slow, healthy start is never disturbed.

Only the connections of torchft's process group and of its heals are cut, wherever they lead.
"""

import math
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from ftjobs.model import worker_messages as messages
from ftjobs.worker.hooks import patching, sockets
from ftjobs.worker.hooks.doom import DoomedQuorums
from ftjobs.worker.hooks.transfers import Transfers, over_http

# A Gloo collective that has not failed this long after its connections were cut never will.
_LOST_WORK_SECS = 0.5


class Interrupts:
    def __init__(self, manager: Any, doomed: DoomedQuorums, transfers: Transfers) -> None:
        import torchft.manager
        import torchft.process_group

        patching.require_torchfts_group(manager)
        patching.require(manager, "_quorum_id", "_checkpoint_transport")
        self._manager = manager
        self._doomed = doomed
        self._transfers = transfers
        self._group = patching.innermost_group(manager)
        self._is_gloo = isinstance(self._group, torchft.ProcessGroupGloo)
        self._is_nccl = isinstance(self._group, torchft.ProcessGroupNCCL)
        self._lock = threading.Lock()
        # The quorum that the process group is set up for. None during a reconfigure.
        self._configured_for: int | None = None
        self._connections: set[int] = set()
        self._cut_at = math.inf

        # torchft 0.2.0 calls it `configure`.
        reconfigure = "configure" if hasattr(self._group, "configure") else "reconfigure"
        patching.wrap(self._group, reconfigure, self._reconfigure)
        patching.before(self._group, "allreduce", lambda: doomed.check(manager._quorum_id))
        # These wait for a dead peer until their timeout, and nothing can wake them.
        patching.wrap(torchft.process_group, "create_store_client", self._abandonable)
        patching.wrap(torchft.process_group._MonitoredPipe, "recv", self._abandonable)
        patching.wrap(torchft.manager, "ManagerClient", self._reach_manager)
        if self._is_gloo or self._is_nccl:
            patching.wrap(self._group, "_create_pg", self._abandonable)
        if self._is_gloo:
            patching.wrap(self._group, "allreduce", self._reduce_abandonably)
        if over_http(manager):
            patching.wrap(manager._checkpoint_transport, "recv_checkpoint", self._abandonable)

    def interrupt(self, order: messages.GiveUpQuorum) -> None:
        """The order names its quorum, so one that comes late cannot break the next."""
        with self._lock:
            self._doomed.add(order.quorum_id)
            if self._configured_for == order.quorum_id:
                self._disconnect()

    def _disconnect(self) -> None:
        sockets.cut(self._connections | self._transfers.connections)
        self._cut_at = time.monotonic()
        if self._is_nccl:
            self._group.abort(errored=False)
        elif child := getattr(self._group, "_p", None):
            child.kill()

    def _reconfigure(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self._configured_for, self._connections, self._cut_at = None, set(), math.inf
        open_before = sockets.open_sockets()
        try:
            return original(*args, **kwargs)
        except ConnectionAbortedError as error:
            # A Baby group's frame holds its child's ends of the pipes, which would hide its death.
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            with self._lock:
                self._configured_for = self._manager._quorum_id
                if self._is_gloo:
                    opened = sockets.open_sockets().keys() - open_before
                    self._connections = sockets.of_gloo(opened, self._group._timeout)
                if self._configured_for in self._doomed:
                    self._disconnect()

    def _reduce_abandonably(self, reduce: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from ftjobs.worker.hooks.gloo_work import AbandonableWork

        def is_lost() -> bool:
            return time.monotonic() - self._cut_at > _LOST_WORK_SECS

        return AbandonableWork(reduce(*args, **kwargs), self._group, is_lost)

    def _reach_manager(self, connect: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        client = patching.Patchable(self._abandonable(connect, *args, **kwargs))
        patching.wrap(client, "_checkpoint_metadata", self._abandonable)
        return client

    def _abandonable(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        import torch

        if not threading.current_thread().name.startswith("async_quorum"):
            return original(*args, **kwargs)
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

        def call() -> Any:
            if device is not None:  # a new thread starts on GPU 0
                torch.cuda.set_device(device)
            return original(*args, **kwargs)

        return self._doomed.abandonable(self._manager._quorum_id, call)
