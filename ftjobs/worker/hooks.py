"""Attaches to each torchft Manager that the script makes.

A hook that does not fit the installed torchft turns itself off with a warning.
"""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ftjobs.worker import assist, fingerprints, patching, progress
from ftjobs.worker.agent_link import AgentLink, Message
from ftjobs.worker.faults import InProcessFaults
from ftjobs.worker.interrupts import Interrupts


def install_when_imported(link: AgentLink, use_assist: bool, verify_every: int | None) -> None:
    hooks = _Hooks(link, use_assist, verify_every)
    if "torchft" in sys.modules:
        hooks.install()
    else:
        # A cold worker leaves the import to the script, which may set variables first.
        sys.meta_path.insert(0, _AfterImport("torchft", hooks.install))


class _Hooks:
    def __init__(self, link: AgentLink, use_assist: bool, verify_every: int | None) -> None:
        self._link = link
        self._use_assist = use_assist
        self._verify_every = verify_every
        self._activity = progress.Activity()
        self._handlers: dict[str, Callable[[Any], None]] = {}
        self._listening = False

    def install(self) -> None:
        import torchft

        patching.wrap(torchft.Manager, "__init__", self._construct)

    def _construct(
        self, init: Callable[..., None], manager: Any, *args: Any, **kwargs: Any
    ) -> None:
        init(manager, *args, **kwargs)
        names = []
        for name, attach in self._wanted().items():
            try:
                attach(manager)
                names.append(name)
            except (AttributeError, ImportError, TypeError) as error:
                self._link.warn(f"the {name} hook does not fit this torchft, and is off: {error}")
        self._link.send({"hooks": names, "versions": _versions()})
        if not self._listening:
            self._listening = True
            self._link.listen(self._handle, self._activity.pulse)

    def _wanted(self) -> dict[str, Callable[[Any], None]]:
        hooks: dict[str, Callable[[Any], None]] = {
            "rounds": lambda manager: progress.report_rounds(manager, self._link),
            "phases": self._activity.watch,
        }
        if self._use_assist:
            hooks |= {
                "abort-after-failed-commit": assist.abort_after_failed_commit,
                "interrupts": self._attach_interrupts,
                "whole-heals": assist.heal_all_ranks_or_none,
                "patient-quorum": assist.wait_patiently_for_quorums,
                "ddp-survives-errors": assist.let_ddp_survive_errors,
            }
        if every := self._verify_every:
            hooks["fingerprints"] = lambda manager: fingerprints.attach(manager, self._link, every)
        # Last, so that it is outermost: a rank that it holds up must not look as if it waits.
        hooks["faults"] = self._attach_faults
        return hooks

    def _attach_interrupts(self, manager: Any) -> None:
        self._handlers["interrupt"] = Interrupts(manager).interrupt

    def _attach_faults(self, manager: Any) -> None:
        self._handlers["fault"] = InProcessFaults(manager, self._link).receive

    def _handle(self, message: Message) -> None:
        for key, body in message.items():
            if handler := self._handlers.get(key):
                handler(body)


def _versions() -> dict[str, str]:
    import torch

    versions = {"torch": str(torch.__version__)}
    for distribution in ("torchft", "torchft-nightly"):
        for found in importlib.metadata.distributions(name=distribution):
            if sys.modules["torchft"].__file__ == str(found.locate_file("torchft/__init__.py")):
                versions["torchft"] = found.version
    if torch.distributed.is_nccl_available():
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return versions


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action
        self._searching = False

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            patching.wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, exec_module: Callable[[ModuleType], None], module: ModuleType) -> None:
        exec_module(module)
        self._action()
