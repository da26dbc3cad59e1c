"""Network namespaces whose loopback is as slow as a cluster's Ethernet. They need `ip` and `tc`."""

import ctypes
import subprocess
from collections.abc import Sequence

_NEW_NETWORK = 0x40000000


def in_a_namespace(command: Sequence[str]) -> list[str]:
    """There the command may call `move_to_a_new_link`, and reaches only its own loopback."""
    start = 'ip link set lo up && exec "$@"'
    return ["unshare", "--map-root-user", "--net", "sh", "-c", start, "sh", *command]


def move_to_a_new_link() -> None:
    """From now on, this process and its new children share a loopback of 1 Gbit/s."""
    if ctypes.CDLL(None).unshare(_NEW_NETWORK):
        raise OSError("cannot make a network namespace")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    limit = ["tbf", "rate", "1gbit", "burst", "256kb", "latency", "50ms"]
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *limit], check=True)
