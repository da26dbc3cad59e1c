"""What torch's NCCL backend needs from a worker. None of it touches CUDA."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ftjobs.model import worker_messages as messages
from ftjobs.model.nccl import SURVIVAL_SETTINGS
from ftjobs.worker.hooks import patching


def current_settings() -> dict[str, str]:
    return {name: os.environ[name] for name in SURVIVAL_SETTINGS if name in os.environ}


def keep_settings(manager: Any, settings: dict[str, str]) -> None:
    """Puts the settings back before each quorum, because torchtitan overwrites them."""

    def restore() -> None:
        if current_settings() != settings:  # setenv is not safe beside other threads
            os.environ.update(settings)

    patching.before(manager, "start_quorum", restore)


def refuse_allreduces_under_capture(manager: Any) -> None:
    def allreduce(reduce: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        import torch

        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "ftjobs: a CUDA graph is capturing an allreduce between groups. Its replays would "
                "bypass torchft, and use a communicator that the next failure destroys. Keep the "
                "allreduce out of the graph, or turn CUDA graphs off."
            )
        return reduce(tensor, *args, **kwargs)

    patching.wrap(manager, "allreduce", allreduce)


def survive_a_full_disk(manager_class: type) -> None:
    """torchft makes a directory for flight-recorder dumps at its start and each reconfigure."""

    def if_possible(make_directory: Callable[[Any], None], manager: Any) -> None:
        with contextlib.suppress(OSError):
            make_directory(manager)

    if hasattr(manager_class, "_update_fr_path"):
        patching.wrap(manager_class, "_update_fr_path", if_possible)


def dump_flight_recorder(order: messages.DumpFlightRecorder) -> None:
    """Only for a rank that is about to be killed, because the call can block and keep the GIL."""
    import torch

    c10d = vars(torch._C._distributed_c10d)
    dump = c10d["_dump_nccl_trace" if torch.cuda.is_initialized() else "_dump_fr_trace"]
    Path(order.path).write_bytes(dump())
