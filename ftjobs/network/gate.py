"""Lets a run's own processes reach a server on this node's loopback, which asks for no proof."""

import contextlib
import resource
import select
import socket
import ssl
import threading

from ftjobs.model.urls import LOOPBACK
from ftjobs.network import tls

_PIECE_BYTES = 1 << 18


def serve(listener: socket.socket, identity: str, inner_port: int) -> None:
    """For ever."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # two for each group
    context = tls.context(identity, ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["h2"])  # gRPC insists on it
    for caller in filter(None, tls.admit(listener, context)):
        threading.Thread(target=_pass_on, args=[caller, inner_port], daemon=True).start()


def _pass_on(caller: ssl.SSLSocket, port: int) -> None:
    with contextlib.suppress(OSError), caller, socket.create_connection((LOOPBACK, port)) as inner:
        inner.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        caller.setblocking(True)
        ways = {caller.fileno(): (caller, inner), inner.fileno(): (inner, caller)}
        poller = select.poll()
        for fd in ways:
            poller.register(fd, select.POLLIN)
        while True:
            for source, target in (ways[fd] for fd, _ in poller.poll()):
                if not (piece := source.recv(_PIECE_BYTES)):
                    return
                target.sendall(piece)
