"""Asks NVIDIA's driver about GPUs. NVML makes no CUDA context, so it takes none of their memory.

GPUs go by the names that CUDA_VISIBLE_DEVICES takes.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any

import pynvml

from ftjobs.model.background import in_thread

_START_SECS = 30
# These say that a question cannot be asked here, as under MIG, without ECC or with an old driver.
_CANNOT_TELL = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    # The GPUs are another maker's.
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
)


def count() -> int:
    """A driver that is stuck counts as having no GPU, and must not hold up this process's exit."""
    with contextlib.suppress(pynvml.NVMLError, futures.TimeoutError):
        return len(in_thread(_all_gpus).result(_START_SECS))
    return 0


def identifiable(gpus: Sequence[str], order: str | None) -> list[str]:
    """Those whose names mean the same card to CUDA and to NVML, under this CUDA_DEVICE_ORDER.

    NVML numbers cards by their place on the bus. By default CUDA puts the fastest model first.
    """
    with contextlib.suppress(pynvml.NVMLError):
        every_gpu = _all_gpus()
        models = {name for _, name in _ask_each(every_gpu, pynvml.nvmlDeviceGetName)}
        if order != "PCI_BUS_ID" and len(models) > 1 and not {*every_gpu} <= {*gpus}:
            return [gpu for gpu in gpus if not gpu.isdecimal()]
    return list(gpus)


def processes(gpus: Sequence[str]) -> set[int]:
    answers = _ask_each(gpus, pynvml.nvmlDeviceGetComputeRunningProcesses)
    return {process.pid for _, running in answers for process in running}


def used_bytes(gpus: Sequence[str]) -> dict[str, int]:
    return {gpu: memory.used for gpu, memory in _ask_each(gpus, pynvml.nvmlDeviceGetMemoryInfo)}


def first_problem(gpus: Sequence[str], at_least: int = 0) -> str | None:
    """`at_least` is how many GPUs the node was asked for."""
    try:
        present = len(_all_gpus())
    except pynvml.NVMLError as error:
        return None if error.value in _CANNOT_TELL else f"its GPU driver does not answer: {error}"
    if all(gpu.isdecimal() for gpu in gpus) and present < (wanted := max(at_least, len({*gpus}))):
        return f"it has only {present} of its {wanted} GPUs"
    for gpu in gpus:
        if gpu.isdecimal() and int(gpu) >= present:
            return f"GPU {gpu} is missing"
        for look in (_answers, _memory_errors, _remaps):
            try:
                if problem := look(_handle(gpu)):
                    return f"GPU {gpu} {problem}"
            except pynvml.NVMLError as error:
                if error.value == pynvml.NVML_ERROR_NOT_FOUND:
                    return f"GPU {gpu} is missing"
                if error.value not in _CANNOT_TELL:
                    return f"GPU {gpu} does not answer: {error}"
    return None


def _answers(handle: Any) -> None:
    pynvml.nvmlDeviceGetMemoryInfo(handle)


def _memory_errors(handle: Any) -> str | None:
    """The volatile count is since the driver was loaded. Older errors have been remapped."""
    errors = pynvml.nvmlDeviceGetTotalEccErrors(
        handle, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    )
    return f"has had {errors} uncorrected memory error(s)" if errors else None


def _remaps(handle: Any) -> str | None:
    _, _, is_pending, has_failed = pynvml.nvmlDeviceGetRemappedRows(handle)
    if has_failed:
        return "has failed to remap a row of its memory"
    return "must be reset, to remap a row of its memory" if is_pending else None


def _ask_each(gpus: Sequence[str], question: Callable[[Any], Any]) -> Iterator[tuple[str, Any]]:
    for gpu in gpus:
        with contextlib.suppress(pynvml.NVMLError):
            _start()
            yield gpu, question(_handle(gpu))


def _handle(gpu: str) -> Any:
    if gpu.isdecimal():
        return pynvml.nvmlDeviceGetHandleByIndex(int(gpu))
    if "/" in gpu:  # an old driver's name for a MIG instance, which begins with its GPU's UUID
        gpu = gpu.removeprefix("MIG-").partition("/")[0]
    # CUDA takes the start of a UUID, and NVML only a whole one.
    uuids = (uuid for _, uuid in _ask_each(_all_gpus(), pynvml.nvmlDeviceGetUUID))
    whole = next((uuid for uuid in uuids if uuid.startswith(gpu)), gpu)
    return pynvml.nvmlDeviceGetHandleByUUID(whole.encode())


def _all_gpus() -> list[str]:
    _start()
    return [str(index) for index in range(pynvml.nvmlDeviceGetCount())]


@functools.cache
def _start() -> None:
    """Once for each process, because it can take seconds."""
    pynvml.nvmlInit()
