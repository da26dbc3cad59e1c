"""examples/train_hf.py, with the lines from which the benchmarks take their figures."""

from __future__ import annotations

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

from ftjobs.worker.hooks.gradient_guard import GradientGuard
from ftjobs.worker.hooks.stopwatch import Stopwatch

EXAMPLE = Path(__file__).parent.parent / "examples" / "train_hf.py"
_checking_secs: list[float] = []


def size_bytes(state: Any) -> int:
    """Tied weights count once, as they travel once."""
    storages = [leaf.untyped_storage() for leaf in tree_leaves(state) if torch.is_tensor(leaf)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _charged(call: Any, sign: int) -> Any:
    def timed(*args: Any, **keys: Any) -> Any:
        started = time.perf_counter()
        try:
            return call(*args, **keys)
        finally:
            _checking_secs.append(sign * (time.perf_counter() - started))

    return timed


def _charged_less_inner(hook: Any) -> Any:
    def refunded(self: Any, inner: Any, *args: Any, **keys: Any) -> Any:
        return hook(self, _charged(inner, -1), *args, **keys)

    return _charged(refunded, 1)


def _time_the_checks() -> None:
    """Counts the time in the gradient guard and the stopwatch, less that in what they wrap."""
    hooks = [(GradientGuard, "_allreduce"), (GradientGuard, "_vote"), (Stopwatch, "_allreduce")]
    for owner, name in hooks:
        setattr(owner, name, _charged_less_inner(getattr(owner, name)))
    Stopwatch._end_round = _charged(Stopwatch._end_round, 1)  # type: ignore[method-assign]


def _should_commit(manager: Manager, vote: Any = Manager.should_commit) -> bool:
    if committed := bool(vote(manager)):
        print(f"commit {manager.current_step()} none {time.time():.4f}", flush=True)
        print(f"checks {sum(_checking_secs):.6f} s", flush=True)
    _checking_secs.clear()
    return committed


def _recv_checkpoint(*args: Any, receive: Any = HTTPTransport.recv_checkpoint, **keys: Any) -> Any:
    started = time.monotonic()
    state = receive(*args, **keys)
    print(f"heal {size_bytes(state) / (time.monotonic() - started):.0f} bytes/s", flush=True)
    return state


if __name__ == "__main__":
    print(f"pid {os.getpid()}", flush=True)
    Manager.should_commit = _should_commit  # type: ignore[method-assign, assignment]
    HTTPTransport.recv_checkpoint = _recv_checkpoint  # type: ignore[method-assign]
    _time_the_checks()
    sys.path.insert(0, str(EXAMPLE.parent))
    runpy.run_path(str(EXAMPLE), run_name="__main__")
