"""Importing before the fork, and undoing what a fresh interpreter would not have inherited."""

import gc
import importlib
import os
import re
import sys
from collections.abc import Callable

from ftjobs.worker.code import Code

# Read once, when torch or torchft is imported.
_IMPORT_TIME_VARIABLES = re.compile(
    r"(OMP|MKL|OPENBLAS)_NUM_THREADS|TORCH_LOGS.*|TORCH_CPP_LOG_LEVEL|TORCH_DISTRIBUTED_DEBUG"
    r"|TORCHDYNAMO_.*|TORCH_COMPILE_.*|PYTORCH_JIT|PYTORCH_(CUDA_)?ALLOC_CONF|TORCHFT_USE_OTEL"
    r"|RUST_LOG"
)
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


class Preloaded:
    """Imports modules. One that fails here fails again in the worker, with its traceback."""

    def __init__(self, modules: list[str], code: Code) -> None:
        unfrozen = list(sys.path)
        sys.path[:] = searched = code.search_path(unfrozen)
        self.warnings = _preload(modules)
        sys.path[:] = [*unfrozen, *(entry for entry in sys.path if entry not in searched)]
        self._code = code
        self._own = code.digests(code.loaded_files(), with_snapshot=True)

    def fits(self, code: Code) -> bool:
        """Whether a fork of this process would run the code that a fresh one would."""
        if not self._own:
            return can_fork_workers()
        now = code.digests(code.loaded_files(), with_snapshot=True)
        return can_fork_workers() and (code, now) == (self._code, self._own)


def _preload(modules: list[str]) -> list[str]:
    warnings = []
    # Otherwise an import that asks whether CUDA is available would start the driver, and no
    # forked child could use it.
    chosen_by_user = _NVML_CHECK in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    gc.disable()  # a fifth of the import time, for nothing that can be collected
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            warnings.append(f"could not preload {module}: {type(error).__name__}: {error}")
    # Collections in a child, above all those at its exit, then skip and share these objects.
    gc.freeze()
    gc.enable()
    if not chosen_by_user:
        del os.environ[_NVML_CHECK]
    if not can_fork_workers():
        warnings.append("a module in recovery.preload started CUDA, so workers start cold")
    return warnings


def can_fork_workers() -> bool:
    torch = sys.modules.get("torch")
    return torch is None or not torch.cuda.is_initialized()


def refresh_after_fork(warn: Callable[[str], None]) -> None:
    # `random` reseeds itself. torch.seed() would also queue a seed for CUDA.
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    _warn_of_late_variables(warn)


def _warn_of_late_variables(warn: Callable[[str], None]) -> None:
    putenv = os.putenv

    def watched_putenv(key: bytes | str, value: bytes | str) -> None:
        name = os.fsdecode(key)
        if _IMPORT_TIME_VARIABLES.fullmatch(name) and os.environ.get(name) != os.fsdecode(value):
            warn(
                f"the script sets {name}, but torch was imported before the script started; "
                "pass it with --env, or use --set recovery.warm_start=false"
            )
        putenv(key, value)

    os.putenv = watched_putenv  # type: ignore[assignment]
