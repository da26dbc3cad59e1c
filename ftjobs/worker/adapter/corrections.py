"""Small corrections to torchft that need no stage of a step."""

import contextlib
import functools
import inspect
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torchft
from torchft.checkpointing import HTTPTransport

from ftjobs.worker.adapter import patching

_QUORUM_PATIENCE = timedelta(days=1)


def wait_patiently_for_quorums(manager: Any) -> None:
    """A quorum timeout kills the healthy groups for a peer that is hung or still queued.

    The runner decides whom to kill, and spares those that hold the state.
    """
    if "TORCHFT_QUORUM_TIMEOUT_SEC" not in os.environ:
        manager._quorum_timeout = max(manager._quorum_timeout, _QUORUM_PATIENCE)


@functools.cache
def let_ddp_survive_errors() -> None:
    """torchft 0.2.0's DDP hook asserts that the allreduce worked, which kills the survivors."""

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

    ddp: Any = torchft.ddp.DistributedDataParallel
    patching.wrap(ddp, "_comm_hook", reduce)
    ddp._comm_hook = staticmethod(ddp._comm_hook)


def survive_a_full_disk() -> None:
    """torchft makes a directory for flight-recorder dumps at its start and each reconfigure."""

    def if_possible(make_directory: Callable[[Any], None], manager: Any) -> None:
        with contextlib.suppress(OSError):
            make_directory(manager)

    if hasattr(torchft.Manager, "_update_fr_path"):
        patching.wrap(torchft.Manager, "_update_fr_path", if_possible)


def restart_diloco(loader: Callable[[Any], None], value: Any) -> None:
    """If this is the loader of a DiLoCo fragment, gives the model the fragment's shared weights.

    A script need not register its model. Its untrained weights would then count as a gradient, and
    undo all training.
    """
    if getattr(loader, "__module__", None) == "torchft.local_sgd":
        loader(value)
        inspect.getclosurevars(loader).nonlocals["self"].restore_parameters()


def advertise(manager: Any, host: str) -> None:
    """Left alone, torchft's servers advertise the host's name. `host` is written as in a URL.

    The manager's own server gets it as its `hostname` argument.
    """

    def by_address(original: Callable[[], str]) -> str:
        return original().replace(f"{socket.gethostname()}:", f"{host}:")

    if isinstance(manager._checkpoint_transport, HTTPTransport):
        patching.wrap(manager._checkpoint_transport, "metadata", by_address)
    # It names the store at which the groups meet to reconfigure. torchft 0.2.0 meets at ours.
    if hasattr(manager._pg, "_rendezvous_store"):
        patching.wrap(manager._pg, "get_reconfigure_handle", by_address)
