"""Keeps torch's and torchft's servers to one address. Left alone, they listen on all, and
advertise the host's name. Importing this does not import torch."""

import contextlib
import socket
from collections.abc import Callable
from typing import Any

from ftjobs.model.urls import in_url
from ftjobs.network import tls
from ftjobs.worker.adapter import patching


def host_store(host: str, port: int) -> Any:
    from torch.distributed import TCPStore

    listener = tls.listen(host, port)
    host, port = "localhost" if host == "::" else host, listener.getsockname()[1]
    fd = listener.detach()
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=fd)


def confine(host: str) -> None:
    """Each Manager's server, and the stores at which process groups meet to reconfigure."""
    import torchft

    def serve(original: Callable[..., Any], **options: Any) -> Any:
        port = options["bind"].rpartition(":")[2]
        return original(**options | {"hostname": in_url(host), "bind": f"{in_url(host)}:{port}"})

    def store(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        is_server = options.get("is_master")
        return host_store(host, options["port"]) if is_server else original(*args, **options)

    with contextlib.suppress(AttributeError):  # `requirements` tells of it
        patching.wrap(torchft.manager, "ManagerServer", serve)
        patching.wrap(torchft.process_group, "TCPStore", store)


def advertise(manager: Any, host: str) -> None:
    from torchft.checkpointing import HTTPTransport

    def by_address(original: Callable[[], str]) -> str:
        return original().replace(f"{socket.gethostname()}:", f"{in_url(host)}:")

    if isinstance(manager._checkpoint_transport, HTTPTransport):
        patching.wrap(manager._checkpoint_transport, "metadata", by_address)
    # It names the store at which the groups meet to reconfigure. torchft 0.2.0 meets at ours.
    if hasattr(manager._pg, "_rendezvous_store"):
        patching.wrap(manager._pg, "get_reconfigure_handle", by_address)
