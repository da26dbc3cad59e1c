"""Puts torchft's own servers on `network.interface`. Left alone, they advertise the host's name."""

import socket
from collections.abc import Callable
from typing import Any

from ftjobs.worker.hooks import patching
from ftjobs.worker.hooks.transfers import over_http


def advertise(manager: Any, host: str) -> None:
    """`host` is written as in a URL. The manager's server gets it as its `hostname` argument."""

    def by_address(original: Callable[[], str]) -> str:
        return original().replace(f"{socket.gethostname()}:", f"{host}:")

    if over_http(manager):
        patching.wrap(manager._checkpoint_transport, "metadata", by_address)
    # It names the store at which the groups meet to reconfigure. torchft 0.2.0 meets at ours.
    if hasattr(manager._pg, "_rendezvous_store"):
        patching.wrap(manager._pg, "get_reconfigure_handle", by_address)
