"""Which address and ports this machine offers to others."""

import contextlib
import ipaddress
import random
import socket
from collections.abc import Callable
from typing import TypeVar

import psutil

from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UsageError
from ftjobs.model.urls import LOOPBACK

T = TypeVar("T")


def interfaces() -> dict[str, list[str]]:
    """The IPv4 and routable IPv6 addresses of each interface that is up, IPv4 first."""
    is_up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return {
        name: [
            entry.address
            for entry in sorted(entries, key=lambda entry: entry.family)
            if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
        ]
        for name, entries in psutil.net_if_addrs().items()
        if name in is_up
    }


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    except OSError:
        return host.strip("[]") == "::1"


def advertised_host(config: RunConfig) -> str:
    """The address at which others reach this machine. Never loopback if the run spans machines."""
    if config.platform.one_machine and not config.network.interface:
        return LOOPBACK
    by_interface = interfaces()
    if name := config.network.interface:
        if name not in by_interface:
            raise UsageError(
                f"network.interface: {socket.gethostname()} has no interface {name}; "
                f"it has {', '.join(by_interface)}"
            )
        candidates = by_interface[name]
    else:
        candidates = [address for addresses in by_interface.values() for address in addresses]
        with contextlib.suppress(OSError):
            named = socket.gethostbyname(socket.gethostname())
            candidates.sort(key=lambda address: address != named)
    # `auto` is left unsettled only by the components, which may or may not be on a cluster.
    for address in sorted(candidates, key=is_loopback):
        if config.platform.one_machine or config.scheduler == "auto" or not is_loopback(address):
            return address
    raise UsageError(
        f"{socket.gethostname()} has only a loopback address to offer, which other nodes "
        "cannot reach; set network.interface to the cluster's network"
    )


def candidate_ports(ports: str | None) -> list[int]:
    """Ports to try in turn. Shuffled, so that processes on one node rarely race for one."""
    if ports is None:
        return [0]
    first, last = map(int, ports.split("-"))
    return random.sample(range(first, last + 1), min(last - first + 1, 256))


def on_a_free_port(ports: str | None, bind: Callable[[int], T]) -> T:
    for port in candidate_ports(ports):
        with contextlib.suppress(OSError, RuntimeError):  # gRPC raises the latter
            return bind(port)
    raise UsageError(f"network.ports: no port in {ports} is free; widen the range")
