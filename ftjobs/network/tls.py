"""Plain sockets with mutual TLS, between processes that have a run's identity.

Workers import this, so it uses only the standard library.
"""

import contextlib
import ctypes
import select
import socket
import ssl
from collections.abc import Iterator

from ftjobs.network.identity import NAME

# Beyond this many unfinished handshakes, the oldest is dropped. So a flood takes no more files.
_MAX_UNPROVEN = 128
_BACKLOG = 4096
_SILENT_SECS = 30
_CLOSE_ON_EXEC = 1


def listen(host: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server(
        (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
    )
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def context(identity: str, side: "ssl._SSLMethod") -> ssl.SSLContext:
    tls = ssl.SSLContext(side)
    tls.minimum_version, tls.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
    # OpenSSL reads a key only from a file, and this one is on no disk.
    # Python builds that were made for an old glibc lack `os.memfd_create`.
    fd = ctypes.CDLL(None).memfd_create(b"identity", _CLOSE_ON_EXEC)
    with open(fd, "w", buffering=1) as file:
        file.write(identity)
        tls.load_cert_chain(path := f"/proc/self/fd/{fd}")
        tls.load_verify_locations(path)
    return tls


def connect(tls: ssl.SSLContext, address: tuple[str, int], timeout_secs: float) -> ssl.SSLSocket:
    """The handshake is left to its first use, so that another thread can cut that short too."""
    plain = socket.create_connection(address, timeout_secs)
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return tls.wrap_socket(plain, server_hostname=NAME, do_handshake_on_connect=False)


def cut(connection: socket.socket) -> None:
    """From any thread. An SSLSocket's own `shutdown` would let it go on without TLS."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


def admit(
    listener: socket.socket, tls: ssl.SSLContext, until_readable: int | None = None
) -> Iterator[ssl.SSLSocket | None]:
    """Yields each caller that proves its identity, and None for each that does not.

    No caller can keep it waiting. It ends when the given file has something to read.
    """
    # The kernel keeps a caller that says nothing to itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _SILENT_SECS)
    listener.setblocking(False)
    door, unproven = listener.fileno(), dict[int, ssl.SSLSocket]()
    poller = select.poll()
    poller.register(door, select.POLLIN)
    if until_readable is not None:
        poller.register(until_readable, select.POLLIN)

    def take(fd: int) -> ssl.SSLSocket:
        poller.unregister(fd)
        return unproven.pop(fd)

    try:
        while until_readable not in (ready := [fd for fd, _ in poller.poll()]):
            for fd in filter(unproven.__contains__, ready):
                try:
                    unproven[fd].do_handshake()
                except ssl.SSLWantReadError:
                    continue
                except OSError:
                    take(fd).close()
                    yield None
                else:
                    yield take(fd)
            if door in ready and (caller := _accept(listener, tls)):
                unproven[caller.fileno()] = caller
                poller.register(caller, select.POLLIN)
            if len(unproven) > _MAX_UNPROVEN:
                take(next(iter(unproven))).close()
                yield None
    finally:
        for caller in unproven.values():
            caller.close()


def _accept(listener: socket.socket, tls: ssl.SSLContext) -> ssl.SSLSocket | None:
    with contextlib.suppress(OSError):  # it has hung up already
        plain, _ = listener.accept()
        plain.setblocking(False)
        return tls.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)
    return None
