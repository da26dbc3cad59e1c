"""Small corrections to torchft's recovery paths, all under `recovery.assist`."""

from __future__ import annotations

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from ftjobs.worker.hooks import patching

_QUORUM_PATIENCE = timedelta(days=1)


def abort_after_failed_commit(manager: Any) -> None:
    """A survivor that saw an error keeps its sockets open, and its neighbours wait on them.

    The failed commit makes the next quorum a new one, so the group is rebuilt anyway.
    """
    from torchft.process_group import ProcessGroupWrapper

    group = patching.innermost_group(manager)

    def abort(committed: bool) -> None:
        if committed:
            return
        if isinstance(group, ProcessGroupWrapper):
            group.abort(errored=False)
        elif child := getattr(group, "_p", None):  # a Baby group's sockets are its child's
            child.kill()

    patching.after_commit(manager, abort)


def wait_patiently_for_quorums(manager: Any) -> None:
    """A quorum timeout kills the healthy groups for a peer that is hung or still queued.

    The runner decides whom to kill, and spares those that hold the state.
    """
    if "TORCHFT_QUORUM_TIMEOUT_SEC" not in os.environ:
        manager._quorum_timeout = max(manager._quorum_timeout, _QUORUM_PATIENCE)


def let_ddp_survive_errors(manager: Any) -> None:
    """torchft 0.2.0's DDP hook asserts that the allreduce worked, which kills the survivors."""
    import torch
    from torchft.ddp import DistributedDataParallel

    def reduce(original: Callable[..., Any], state: Any, bucket: Any) -> Any:
        try:
            return original(state, bucket)
        except (AssertionError, AttributeError):
            if not state.errored():
                raise
        # The step will not be committed, so the gradients' values do not matter.
        unreduced: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        unreduced.set_result(bucket.buffer())
        return unreduced

    patching.wrap(DistributedDataParallel, "_comm_hook", reduce)
    hook = DistributedDataParallel._comm_hook
    DistributedDataParallel._comm_hook = staticmethod(hook)  # type: ignore[method-assign]
