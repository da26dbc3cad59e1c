"""Frees a rank from a quorum that can no longer succeed.

A peer whose node lost power sends no RST, and one that died during a reconfigure is waited for
until the timeout. The relay knows when a quorum is doomed, so no timeout has to be shortened and
a slow, healthy start is never disturbed.

Only connections made while reconfiguring or healing, and to the quorum's hosts, are cut. So groups
that share a host, and the script's own connections, are safe.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from ftjobs.worker import patching, sockets

_CHECK_SECS = 0.02


class Interrupts:
    def __init__(self, manager: Any) -> None:
        import torchft.manager
        import torchft.process_group

        patching.require(manager, "_quorum_id", "_checkpoint_transport")
        self._manager = manager
        self._group = patching.innermost_group(manager)
        self._is_nccl = isinstance(self._group, torchft.ProcessGroupNCCL)
        self._lock = threading.RLock()
        self._doomed: collections.deque[int] = collections.deque(maxlen=16)
        self._quorum_id: int | None = None
        self._tracked: set[int] = set()
        self._open_before: set[int] | None = None

        # torchft 0.2.0 calls it `configure`.
        reconfigure = "configure" if hasattr(self._group, "configure") else "reconfigure"
        patching.wrap(self._group, reconfigure, self._reconfigure)
        patching.around(manager._checkpoint_transport, "recv_checkpoint", self._tracking)
        # These retry a dead address until their timeout, and nothing can wake them.
        patching.wrap(torchft.process_group, "create_store_client", self._abandonable)
        patching.wrap(torchft.manager, "ManagerClient", self._abandonable)
        if isinstance(self._group, torchft.ProcessGroupGloo):
            patching.wrap(self._group, "_create_pg", self._abandonable)

    def interrupt(self, order: dict[str, Any]) -> None:
        """The order names its quorum, so one that comes late cannot break the next."""
        with self._lock:
            self._doomed.append(order["quorum_id"])
            if self._quorum_id != order["quorum_id"]:
                return
            connecting = self._open_before is not None
            if self._is_nccl and not connecting:
                self._group.abort(errored=False)
            elif child := getattr(self._group, "_p", None):
                child.kill()
            ours = self._tracked | self._opened_meanwhile()
            serving = self._checkpoint_port()
            sockets.cut_connections(
                set(order["peers"]), lambda inode, port: inode in ours or port == serving
            )

    def _reconfigure(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self._quorum_id = self._manager._quorum_id
            self._tracked = set()
        with self._tracking():
            return original(*args, **kwargs)

    @contextlib.contextmanager
    def _tracking(self) -> Iterator[None]:
        with self._lock:
            self._raise_if_doomed()
            self._open_before = set(sockets.open_sockets())
        try:
            yield
        finally:
            with self._lock:
                self._tracked |= self._opened_meanwhile()
                self._open_before = None

    def _opened_meanwhile(self) -> set[int]:
        if self._open_before is None:
            return set()
        return sockets.open_sockets().keys() - self._open_before

    def _abandonable(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs the call in a thread that is left to time out by itself if the quorum is doomed."""
        if not threading.current_thread().name.startswith("async_quorum"):
            return original(*args, **kwargs)
        result: Future[Any] = Future()

        def call() -> None:
            try:
                result.set_result(original(*args, **kwargs))
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=call, name="ftjobs-connect", daemon=True).start()
        while not wait([result], _CHECK_SECS).done:
            self._raise_if_doomed()
        return result.result()

    def _raise_if_doomed(self) -> None:
        if self._quorum_id in self._doomed:
            raise ConnectionAbortedError("ftjobs: a member of this quorum is gone")

    def _checkpoint_port(self) -> int | None:
        """A commit waits for the transfers that this rank serves, even to a dead healer."""
        server = getattr(self._manager._checkpoint_transport, "_server", None)
        return server.socket.getsockname()[1] if server else None
