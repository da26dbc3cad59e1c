"""How fast a heal's state travels: `python -m benchmarks.heals`.

Each source and healer is a process of its own, and a healer is new for every transfer.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
import math
import mmap
import multiprocessing
import os
import resource
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torchft.checkpointing import HTTPTransport

from benchmarks.links import in_a_namespace, move_to_a_new_link
from ftjobs.model.urls import LOOPBACK, split_host_port
from ftjobs.network import identity
from ftjobs.worker.state.traffic import Traffic
from ftjobs.worker.state.transport import PrivateTransport

_TIMEOUT = timedelta(seconds=120)
_TRIALS = 5
_PIECE = 256 << 10
_FORK = multiprocessing.get_context("fork")


class Case(NamedTuple):
    name: str
    transport: str
    tensors: int
    size_bytes: int
    # How many transfers run at once, each on a slow link of its own. 0 is one on loopback.
    links: int = 0
    is_flooded: bool = False


def _transport(kind: str) -> Any:
    if kind == "ftjobs":
        return PrivateTransport(LOOPBACK, identity.derive("benchmark"), Traffic())
    return HTTPTransport(_TIMEOUT, num_chunks=0)


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def _serve(case: Case, parent: Connection) -> None:
    each = case.size_bytes // case.tensors // 4
    state = {str(number): torch.full([each], float(number)) for number in range(case.tensors)}
    transport, before = _transport(case.transport), _peak_bytes()
    parent.send(transport.metadata().replace(socket.gethostname(), LOOPBACK))
    parent.recv()
    transport.send_checkpoint([1], 1, {"torchft": {"step": 1}, "user": state}, _TIMEOUT)
    parent.recv()
    parent.send(_peak_bytes() - before)


def _fetch(case: Case, parent: Connection) -> None:
    transport, before = _transport(case.transport), _peak_bytes()
    parent.send(None)
    state = transport.recv_checkpoint(0, parent.recv(), 1, _TIMEOUT)["user"]
    parent.send((time.monotonic(), _peak_bytes() - before))
    assert all(tensor[0] == tensor[-1] == int(name) for name, tensor in state.items())


def _flood(address: str) -> None:
    """With junk and half-open connections, as fast as one process can."""
    left_open: collections.deque[socket.socket] = collections.deque(maxlen=500)
    for words in itertools.cycle([b"", b"\x16\x03\x01\x02\x00", b"junk" * 9]):
        with contextlib.suppress(OSError):
            left_open.append(socket.create_connection(split_host_port(address), 0.1))
            left_open[-1].send(words)


@contextlib.contextmanager
def _child(call: Any, *args: Any) -> Iterator[Connection]:
    ours, theirs = _FORK.Pipe()
    (process := _FORK.Process(target=call, args=[*args, theirs], daemon=True)).start()
    theirs.close()
    yield ours
    process.join()
    assert process.exitcode == 0


def _warm(size_bytes: int) -> None:
    """A virtual machine's host takes idle memory back, which would set any transport's pace."""
    torch.ones(size_bytes * 3 // 2, dtype=torch.uint8)


def _copy_through_the_cipher(size_bytes: int, parent: Connection) -> None:
    source, between = torch.ones(size_bytes, dtype=torch.uint8).numpy().data, bytearray(_PIECE)
    cipher = Cipher(algorithms.AES(os.urandom(16)), modes.GCM(os.urandom(12)))
    encryptor, decryptor = cipher.encryptor(), cipher.decryptor()
    parent.send(None)
    parent.recv()
    target = memoryview(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
    for at in range(0, size_bytes, _PIECE):
        size = encryptor.update_into(source[at : at + _PIECE], between)
        decryptor.update_into(memoryview(between)[:size], target[at:])
    parent.send(time.monotonic())


def _limit_secs(size_bytes: int) -> float:
    """What all cores need to encrypt a state and decrypt it into new memory, with no socket."""
    cores = len(os.sched_getaffinity(0))
    with contextlib.ExitStack() as stack:
        share = _copy_through_the_cipher, size_bytes // cores
        copiers = [stack.enter_context(_child(*share)) for _ in range(cores)]
        for copier in copiers:
            copier.recv()
        _warm(size_bytes)
        began_at = time.monotonic()
        for copier in copiers:
            copier.send(None)
        return float(max(copier.recv() for copier in copiers) - began_at)


def _transfer(case: Case) -> tuple[float, float, float]:
    """Its seconds, and the source's and the healer's extra memory as shares of the state."""
    if case.transport == "none":
        return _limit_secs(case.size_bytes), math.nan, math.nan
    with contextlib.ExitStack() as stack:
        sources, healers = [], []
        for _ in range(case.links or 1):
            if case.links:
                move_to_a_new_link()
            sources.append(stack.enter_context(_child(_serve, case)))
            healers.append(stack.enter_context(_child(_fetch, case)))
        addresses = [source.recv() for source in sources]
        for healer in healers:
            healer.recv()
        _warm(case.size_bytes * len(healers))
        if case.is_flooded:
            (flood := _FORK.Process(target=_flood, args=addresses)).start()
            stack.callback(flood.join)
            stack.callback(flood.kill)
        began_at = time.monotonic()
        for source, healer, address in zip(sources, healers, addresses, strict=True):
            source.send(None)
            healer.send(address)
        ended_at, taken = max(healer.recv() for healer in healers)
        for source in sources:
            source.send(None)
        given = max(source.recv() for source in sources)
    return ended_at - began_at, given / case.size_bytes, taken / case.size_bytes


def _compare(*cases: Case) -> None:
    """They take turns, because a machine's speed drifts."""
    trials = [[_transfer(case) for case in cases] for _ in range(_TRIALS)]
    for case, results in zip(cases, zip(*trials, strict=True), strict=True):
        secs, given, taken = zip(*results, strict=True)
        rates = [case.size_bytes / each / 1e9 for each in secs]
        speed = f"{statistics.median(rates):.3f} GB/s ({min(rates):.3f} to {max(rates):.3f})"
        memory = f"extra memory {max(given):.1%} at the source, {max(taken):.1%} at the healer"
        line = f"  {case.name}: {statistics.median(secs):.2f} s, {speed}"
        print(line if case.transport == "none" else f"{line}; {memory}", flush=True)


def loopback() -> None:
    _compare(
        Case("ftjobs", "ftjobs", 8, 2 * 10**9),
        Case("torchft", "torchft", 8, 2 * 10**9),
        Case("the cipher and new memory alone", "none", 1, 2 * 10**9),
        Case("ftjobs, 10,000 tensors", "ftjobs", 10_000, 2 * 10**9),
        Case("ftjobs, 10,000 tensors of 10 kB", "ftjobs", 10_000, 10**8),
    )


def links() -> None:
    """Each source has a link of its own, of 1 Gbit/s, which is 0.125 GB/s."""
    _compare(
        Case("ftjobs", "ftjobs", 8, 3 * 10**8, links=1),
        Case("torchft", "torchft", 8, 3 * 10**8, links=1),
        Case("ftjobs, 10,000 tensors", "ftjobs", 10_000, 3 * 10**8, links=1),
        Case("ftjobs, three heals at once", "ftjobs", 8, 3 * 10**8, links=3),
        Case("ftjobs, flooded", "ftjobs", 8, 3 * 10**8, links=1, is_flooded=True),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", choices=["loopback", "links"], help=argparse.SUPPRESS)
    torch.set_num_threads(1)
    if case := parser.parse_args().case:
        print(case, flush=True)
        {"loopback": loopback, "links": links}[case]()
    else:
        for case in ("loopback", "links"):
            command = [sys.executable, "-m", "benchmarks.heals", case]
            subprocess.run(in_a_namespace(command), check=True)


if __name__ == "__main__":
    main()
