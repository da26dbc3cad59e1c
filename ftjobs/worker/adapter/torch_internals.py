"""What torch tells only through private names. Importing this does not import torch."""

import contextlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from ftjobs.worker.adapter import patching


def is_cuda_spoilt() -> bool:
    """Whether this process is a fork of one that had touched the driver."""
    cuda = sys.modules.get("torch.cuda")
    return bool(getattr(cuda, "_is_in_bad_fork", bool)())


def flight_recorder_dump() -> bytes:
    """The call can block, and keep the GIL."""
    import torch

    c10d = vars(torch._C._distributed_c10d)
    return bytes(c10d["_dump_nccl_trace" if torch.cuda.is_initialized() else "_dump_fr_trace"]())


def offset_of_shard(tensor: Any) -> tuple[int, ...]:
    """Where this rank's part of a DTensor begins in the whole."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset as compute

    return tuple(compute(tensor.shape, tensor.device_mesh, tensor.placements)[1])


def layout_of(tensor: Any) -> Any:
    """A DTensor's mesh, placements and shape."""
    return tensor._spec


def with_layout(shard: Any, layout: Any) -> Any:
    """Unlike `DTensor.from_local`, it leaves the shard on its device."""
    from torch.distributed.tensor import DTensor

    return DTensor(shard, layout, requires_grad=False)


def version_of(tensor: Any) -> int:
    """It counts the tensor's changes in place."""
    return int(tensor._version)


def can_swap_memory(tensor: Any) -> bool:
    storage = tensor.untyped_storage()
    is_all_of_it = tensor.is_contiguous() and storage.nbytes() == tensor.nbytes
    return bool(tensor.is_cpu and is_all_of_it and hasattr(storage, "_swap_data_ptr_"))


def swap_memory(one: Any, other: Any) -> None:
    """Each tensor, with all its views, gets the other's values, and nothing is copied."""
    one.untyped_storage()._swap_data_ptr_(other.untyped_storage())


def unseen_by_autograd() -> contextlib.AbstractContextManager[Any]:
    """In-place changes inside it do not make a pending backward pass raise."""
    import torch

    guard: contextlib.AbstractContextManager[Any] = torch._C._AutoDispatchBelowADInplaceOrView()
    return guard


def on_loader_start(action: Callable[[], None]) -> None:
    """In each process that a DataLoader forks, as it sets its signals' handlers."""
    import torch

    with contextlib.suppress(AttributeError):
        module = torch.utils.data._utils.signal_handling
        patching.before(module, "_set_worker_signal_handlers", action)


# For the next two, `requirements` turns the feature off if torch lacks the name.


def on_loss_scaling(notice: Callable[[Any], None]) -> None:
    """Every enabled GradScaler calls this method as it scales its first loss."""
    import torch

    def begin(original: Callable[..., None], scaler: Any, *args: Any) -> None:
        notice(scaler)
        original(scaler, *args)

    with contextlib.suppress(AttributeError):
        patching.wrap(torch.amp.GradScaler, "_lazy_init_scale_growth_tracker", begin)


def on_torch_load(notice: Callable[[Any], None]) -> None:
    """`notice` gets the file. Scripts pickle `torch.load`, so that has to stay what it is."""
    import torch

    def open_file(original: Callable[..., Any], file: Any, mode: str) -> Any:
        if "r" in mode:
            notice(file)
        return original(file, mode)

    with contextlib.suppress(AttributeError):
        patching.wrap(torch.serialization, "_open_file_like", open_file)


def torchft_extension() -> Any:
    """torchft's compiled module alone. Its package would first import torch, for seconds."""
    package = importlib.util.find_spec("torchft")
    places = package.submodule_search_locations if package else None
    spec = importlib.machinery.PathFinder.find_spec("torchft._torchft", places) if places else None
    if spec is None or spec.loader is None:
        sys.exit(f"torchft is not installed for {sys.executable}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
