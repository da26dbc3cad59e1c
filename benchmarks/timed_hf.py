"""plain_hf.py, with the lines from which the benchmarks take their figures."""

from __future__ import annotations

import argparse
import collections
import os
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torchft import Manager
from torchft.checkpointing import HTTPTransport

from ftjobs.worker.adapter import patching
from ftjobs.worker.state.fingerprints import Fingerprints
from ftjobs.worker.state.transport import PrivateTransport
from ftjobs.worker.step.gradient_guard import GradientGuard
from ftjobs.worker.step.reductions import Reductions
from ftjobs.worker.step.stopwatch import Stopwatch

SCRIPT = Path(__file__).with_name("plain_hf.py")
_spent_secs: dict[str, float] = collections.defaultdict(float)


def size_bytes(state: Any) -> int:
    """Tied weights count once, as they travel once."""
    storages = [leaf.untyped_storage() for leaf in tree_leaves(state) if torch.is_tensor(leaf)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _charged(call: Any, part: str = "checks") -> Any:
    def timed(*args: Any, **keys: Any) -> Any:
        started = time.perf_counter()
        try:
            return call(*args, **keys)
        finally:
            _spent_secs[part] += time.perf_counter() - started

    return timed


def _time_the_hooks() -> None:
    """The checks are the stages of the gradient guard and the stopwatch."""
    checks = {
        GradientGuard: ["mark_if_not_finite", "compare_sizes", "judge"],
        Stopwatch: ["time_the_wait", "end_round"],
    }
    for owner, names in checks.items():
        for name in names:
            setattr(owner, name, _charged(getattr(owner, name)))
    Fingerprints.take_if_due = _charged(Fingerprints.take_if_due, "fingerprints")  # type: ignore[method-assign]
    Reductions.start = _charged(Reductions.start, part="copies")  # type: ignore[method-assign]


def _start_quorum(manager: Manager, start: Any = Manager.start_quorum) -> None:
    while flags.turns and not (flags.turns / f"step-{manager.current_step() + 1}").exists():
        time.sleep(0.01)
    start(manager)


def _should_commit(manager: Manager, vote: Any = Manager.should_commit) -> bool:
    if committed := bool(vote(manager)):
        print(f"commit {manager.current_step()} none {time.time():.4f}", flush=True)
        for part, secs in _spent_secs.items():
            print(f"{part} {secs:.6f} s", flush=True)
    _spent_secs.clear()
    return committed


def _recv_checkpoint(receive: Any, *args: Any, **keys: Any) -> Any:
    started = time.monotonic()
    state = receive(*args, **keys)
    print(f"heal {size_bytes(state) / (time.monotonic() - started):.0f} bytes/s", flush=True)
    return state


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--turns", type=Path, help="wait for the file step-N here before step N")
    flags, sys.argv[1:] = parser.parse_known_args()
    print(f"pid {os.getpid()}", flush=True)
    Manager.start_quorum = _start_quorum  # type: ignore[method-assign, assignment]
    Manager.should_commit = _should_commit  # type: ignore[method-assign, assignment]
    for transport in (HTTPTransport, PrivateTransport):
        patching.wrap(transport, "recv_checkpoint", _recv_checkpoint)
    _time_the_hooks()
    runpy.run_path(str(SCRIPT), run_name="__main__")
