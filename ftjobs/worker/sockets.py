"""Finding and cutting TCP connections that native code opened."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
from collections.abc import Callable, Collection


def open_sockets() -> dict[int, int]:
    """Inode to file descriptor."""
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            if stat.S_ISSOCK(status.st_mode):
                found[status.st_ino] = fd
    return found


def cut_connections(peers: Collection[str], is_ours: Callable[[int, int], bool]) -> None:
    """Wakes whatever waits on a connection to `peers` for which `is_ours(inode, local port)`.

    shutdown(2), unlike close, interrupts other threads and leaves the descriptor to its owner.
    """
    for inode, fd in open_sockets().items():
        with contextlib.suppress(OSError):
            copy = os.dup(fd)
            if os.fstat(copy).st_ino != inode:  # closed and reused meanwhile
                os.close(copy)
                continue
            with socket.socket(fileno=copy) as connection:
                if connection.family not in (socket.AF_INET, socket.AF_INET6):
                    continue
                peer = connection.getpeername()[0].removeprefix("::ffff:")
                if peer in peers and is_ours(inode, connection.getsockname()[1]):
                    connection.shutdown(socket.SHUT_RDWR)
