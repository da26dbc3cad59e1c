"""Small corrections to torchft that need no stage of a step."""

import contextlib
import inspect
import os
import urllib.request
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torchft

from ftjobs.worker.adapter import patching

_QUORUM_PATIENCE = timedelta(days=1)


def wait_patiently_for_quorums(manager: Any) -> None:
    """A quorum timeout kills the healthy groups for a peer that is hung or still queued.

    The runner decides whom to kill, and spares those that hold the state.
    """
    if "TORCHFT_QUORUM_TIMEOUT_SEC" not in os.environ:
        manager._quorum_timeout = max(manager._quorum_timeout, _QUORUM_PATIENCE)


def fetch_without_proxies() -> None:
    """For torchft's HTTP transport alone, so that the script's downloads still use the proxy."""

    def open_directly(url: str, timeout: float) -> Any:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(url, timeout=timeout)

    ours = SimpleNamespace(request=SimpleNamespace(urlopen=open_directly))
    vars(torchft.checkpointing.http_transport)["urllib"] = ours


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
