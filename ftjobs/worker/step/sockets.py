"""Finding and cutting connections, including those that native code opened.

A connection is known by its inode, because a descriptor's number is soon used again.
"""

import contextlib
import math
import os
import socket
import stat
import struct
from collections.abc import Collection, Iterator

from ftjobs.worker.adapter.manager import Group

_TIMEVAL = struct.Struct("ll")


def open_sockets() -> dict[int, int]:
    """Inode to file descriptor."""
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            if stat.S_ISSOCK(status.st_mode):
                found[status.st_ino] = fd
    return found


def opened_by(group: Group, since: Collection[int]) -> set[int]:
    """Gloo sets SO_RCVTIMEO to its group's timeout, which tells its connections from others."""
    found, candidates, timeout = set(), open_sockets().keys() - since, group.timeout
    assert timeout is not None
    for inode, connection in _borrow(candidates):
        option = connection.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEVAL.size)
        secs, microseconds = _TIMEVAL.unpack(option)
        # The kernel rounds it up to its own ticks.
        if math.isclose(secs + microseconds / 1e6, timeout.total_seconds(), abs_tol=0.02):
            found.add(inode)
    return found


def cut(inodes: Collection[int]) -> None:
    """shutdown(2), unlike close, wakes other threads and leaves the descriptor to its owner."""
    for _, connection in _borrow(inodes):
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def _borrow(inodes: Collection[int]) -> Iterator[tuple[int, socket.socket]]:
    for inode, fd in open_sockets().items():
        if inode not in inodes:
            continue
        try:
            copy = os.dup(fd)
        except OSError:
            continue
        if os.fstat(copy).st_ino != inode:  # closed and reused meanwhile
            os.close(copy)
            continue
        # Without this flag, a default timeout set by the script would make the owner's socket
        # non-blocking too.
        with socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=copy) as borrowed:
            yield inode, borrowed
