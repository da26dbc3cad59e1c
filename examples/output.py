"""What the training scripts print."""

import hashlib
import os
from collections.abc import Iterable
from typing import Any


def log_step(step: int, loss: float, every: int) -> None:
    if step % every == 0 and os.environ.get("RANK", "0") == "0":
        say(f"step {step} loss {loss:.3f}")


def log_weights(step: int, weights: Iterable[Any]) -> None:
    """A digest of this rank's part of them."""
    digest = hashlib.sha256()
    for tensor in weights:
        own = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        digest.update(own.detach().cpu().numpy().tobytes())
    say(f"done step {step} weights {digest.hexdigest()[:16]}")


def say(line: str) -> None:
    print(line + "\n", end="", flush=True)  # one write, as ranks may share a pipe
