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

EXAMPLE = Path(__file__).parent.parent / "examples" / "train_hf.py"


def size_bytes(state: Any) -> int:
    """Tied weights count once, as they travel once."""
    storages = [leaf.untyped_storage() for leaf in tree_leaves(state) if torch.is_tensor(leaf)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _should_commit(manager: Manager, vote: Any = Manager.should_commit) -> bool:
    if committed := bool(vote(manager)):
        print(f"commit {manager.current_step()} none {time.time():.4f}", flush=True)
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
    sys.path.insert(0, str(EXAMPLE.parent))
    runpy.run_path(str(EXAMPLE), run_name="__main__")
