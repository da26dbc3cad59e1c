"""Importing before the fork, and undoing what a fresh interpreter would not have inherited."""

import atexit
import contextlib
import gc
import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable
from types import ModuleType

from ftjobs.worker.adapter.torch_internals import is_cuda_spoilt
from ftjobs.worker.process.code import Code
from ftjobs.worker.process.frozen_sources import FrozenSources

# Read once, when torch or torchft is imported.
_IMPORT_TIME_VARIABLES = re.compile(
    r"(OMP|MKL|OPENBLAS)_NUM_THREADS|TORCH_LOGS.*|TORCH_CPP_LOG_LEVEL|TORCH_DISTRIBUTED_DEBUG"
    r"|TORCHDYNAMO_.*|TORCH_COMPILE_.*|PYTORCH_JIT|PYTORCH_(CUDA_)?ALLOC_CONF|TORCHFT_USE_OTEL"
    r"|RUST_LOG"
)
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


class Preloaded:
    """Imports modules. One that fails here fails again in the worker, with its traceback."""

    def __init__(self, modules: list[str], code: Code, argv: list[str] | None) -> None:
        """`argv` is the script's, for modules of the user's that read it as they are imported."""
        unfrozen = list(sys.path)
        sys.path[:] = searched = code.search_path(unfrozen)
        sys.argv[:] = argv or sys.argv
        self._frozen = code.frozen_sources()
        if self._frozen:
            self._frozen.install()
        self.warnings = preload(modules)
        sys.path[:] = [*unfrozen, *(entry for entry in sys.path if entry not in searched)]
        self._code, self._argv = code, argv

    def fits(self, code: Code, args: list[str], warn: Callable[[str], None]) -> bool:
        """Whether this fork would behave as a fresh process does. Ask it after the fork."""
        if is_cuda_spoilt():
            warn("a preloaded module touched the CUDA driver, so workers start cold")
            return False
        if self._argv and self._argv[1:] != args:
            warn("the script's arguments have changed since the preload, so workers start cold")
            return False
        return self._has_loaded(code)

    def _has_loaded(self, code: Code) -> bool:
        """Whether the user's modules among the preloaded ones are those of `code`."""
        before, now = self._frozen, code.frozen_sources()
        if not (before and now):
            return True
        if before.copies != now.copies and self._has_a_rebuilt_extension(before):
            return False
        if before.loaded and before.snapshot != now.snapshot:
            return False
        return all(now.would_load(path) == text for path, text in before.loaded.items())

    def _has_a_rebuilt_extension(self, frozen: FrozenSources) -> bool:
        modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
        for path in (vars(module).get("__file__") or "" for module in modules):
            with contextlib.suppress(OSError):
                is_own = path.endswith(".so") and frozen.is_the_users(path)
                if is_own and (frozen.snapshot or os.stat(path).st_ctime > self._code.started_at):
                    return True
        return False


def preload(modules: list[str]) -> list[str]:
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
    return warnings


def refresh_after_fork(warn: Callable[[str], None]) -> None:
    # `random` reseeds itself. torch.seed() would also queue a seed for CUDA.
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    # Triton lists its objects that are alive at exit as leaks, and would bury the script's error.
    if "triton" in sys.modules:
        atexit.register(gc.unfreeze)
    _warn_of_late_variables(warn)


def _warn_of_late_variables(warn: Callable[[str], None]) -> None:
    putenv, at_import = os.putenv, dict(os.environ)

    def watched_putenv(key: bytes | str, value: bytes | str) -> None:
        name = os.fsdecode(key)
        is_new = _IMPORT_TIME_VARIABLES.fullmatch(name) and at_import.get(name) != os.fsdecode(
            value
        )
        if is_new and not _is_a_librarys_doing():
            warn(
                f"the script sets {name}, but torch was imported before the script started; "
                "pass it with --env, or use --set recovery.warm_start=false"
            )
        putenv(key, value)

    os.putenv = watched_putenv  # type: ignore[assignment]


def _is_a_librarys_doing() -> bool:
    """Accelerate, for one, sets RUST_LOG for the time of an import. The user cannot change that."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package != "ftjobs" and package not in sys.stdlib_module_names:
            return package != "__main__" and "-packages" in frame.f_code.co_filename
    return False
