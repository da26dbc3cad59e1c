"""Attaches to each torchft Manager that the script makes.

A hook that does not fit the installed torchft turns itself off with a warning.
"""

import dataclasses
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ftjobs.model import guarantees
from ftjobs.model import worker_messages as messages
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.hooks import assist, fingerprints, interface, nccl, patching, progress
from ftjobs.worker.hooks.checkpoints import CheckpointWatch
from ftjobs.worker.hooks.doom import DoomedQuorums
from ftjobs.worker.hooks.faults import InProcessFaults
from ftjobs.worker.hooks.gradient_guard import GradientGuard
from ftjobs.worker.hooks.heals import WholeHeals
from ftjobs.worker.hooks.interrupts import Interrupts
from ftjobs.worker.hooks.stopwatch import Stopwatch
from ftjobs.worker.hooks.transfers import Transfers


def install_when_imported(
    link: AgentLink, settings: messages.HookSettings, on_manager: Callable[[], None]
) -> None:
    hooks = _Hooks(link, settings, on_manager)
    if "torchft" in sys.modules:
        hooks.install()
    else:
        # A cold worker leaves the import to the script, which may set variables first.
        sys.meta_path.insert(0, _AfterImport("torchft", hooks.install))


class _Hooks:
    def __init__(
        self, link: AgentLink, settings: messages.HookSettings, on_manager: Callable[[], None]
    ) -> None:
        self._link = link
        self._on_manager = on_manager
        self._settings = settings
        self._nccl_settings = nccl.current_settings()  # before the script can change them
        self._activity, self._stopwatch = progress.Activity(), Stopwatch()
        self._guard = GradientGuard(link)
        self._checkpoints = CheckpointWatch(link, settings.oldest_file)
        self._handlers: dict[type, Callable[[Any], None]] = {
            messages.DumpFlightRecorder: nccl.dump_flight_recorder,
            messages.SetHangTimeout: self._set_hang_timeout,
        }
        self._listening = False

    def install(self) -> None:
        import torchft

        patching.wrap(torchft.Manager, "__init__", self._construct)
        self._checkpoints.start()
        if self._settings.assist:
            nccl.survive_a_full_disk(torchft.Manager)
        if self._settings.guard_gradients:
            self._guard.watch_for_loss_scaling()

    def _construct(
        self, init: Callable[..., None], manager: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._settings.host:
            kwargs["hostname"] = self._settings.host
        self._on_manager()
        init(manager, *args, **kwargs)
        names, losses = [], []
        for name, attach in self._wanted().items():
            try:
                if attach(manager) is not False:
                    names.append(name)
            except patching.UnsuitedError as reason:
                losses.append(guarantees.loss(name, str(reason)))
            except (AttributeError, ImportError, TypeError) as error:
                self._link.warn(f"the {name} hook does not fit this torchft, and is off: {error}")
                losses.append(guarantees.loss(name, "ftjobs does not fit this torchft"))
        min_replica_size = getattr(manager, "_min_replica_size", 1)
        self._link.send(messages.Hooked(names, _versions(), min_replica_size, losses))
        if not self._listening:
            self._listening = True
            self._link.listen(self._handle, self._pulse)

    def _set_hang_timeout(self, order: messages.SetHangTimeout) -> None:
        self._settings = dataclasses.replace(self._settings, hang_timeout_secs=order.secs)

    def _pulse(self) -> messages.Pulse:
        busy_secs, sizes = self._stopwatch.busy_secs, self._guard.sizes
        return dataclasses.replace(self._activity.pulse(), busy_secs=busy_secs, sizes=sizes)

    def _wanted(self) -> dict[str, Callable[[Any], object]]:
        """Each hook wraps those before it. One that returns False has nothing to do."""
        link, settings, doomed = self._link, self._settings, DoomedQuorums()
        transfers = Transfers(link, doomed)

        def attach_interrupts(manager: Any) -> None:
            self._handlers[messages.GiveUpQuorum] = Interrupts(manager, doomed, transfers).interrupt

        def attach_finish_step(manager: Any) -> bool:
            from ftjobs.worker.hooks.finish_step import FinishStep, require_a_fitting_group

            if settings.finish_step is False:
                return False
            require_a_fitting_group(manager, settings.finish_step)
            if not (interrupt := self._handlers.get(messages.GiveUpQuorum)):
                raise patching.UnsuitedError("they cannot be interrupted")
            self._handlers[messages.GiveUpQuorum] = FinishStep(manager, interrupt).hear
            return True

        def attach_whole_heals(manager: Any) -> None:
            WholeHeals(manager, doomed, transfers, lambda: self._settings.hang_timeout_secs)

        def attach_baby(manager: Any) -> bool:
            from ftjobs.worker.hooks import baby

            return baby.attach(manager)

        hooks: dict[str, Callable[[Any], object]] = {
            "rounds": lambda manager: progress.RoundReporter(manager, link),
            "transfers": transfers.watch,
            "checkpoints": self._checkpoints.attach,
        }
        if host := settings.host:
            hooks["interface"] = lambda manager: interface.advertise(manager, host)
        if settings.assist:
            hooks |= {
                "abort-after-failed-commit": assist.abort_after_failed_commit,
                "interrupts": attach_interrupts,
                "whole-heals": attach_whole_heals,
                "finish-step": attach_finish_step,
                "patient-quorum": assist.wait_patiently_for_quorums,
                "ddp-survives-errors": assist.let_ddp_survive_errors,
                "baby-groups": attach_baby,
                "nccl-settings": lambda manager: nccl.keep_settings(manager, self._nccl_settings),
            }
        if settings.guard_gradients:
            hooks["gradient-guard"] = self._guard.attach
        hooks["stopwatch"] = self._stopwatch.attach
        # Outside `whole-heals`, so that a rank which waits for a heal counts as waiting.
        hooks["phases"] = self._activity.watch
        if settings.verify_every:
            hooks["fingerprints"] = lambda manager: fingerprints.attach(manager, link, settings)
        hooks["no-cuda-graphs"] = nccl.refuse_allreduces_under_capture
        # Last, so that it is outermost: a rank that it holds up must not look as if it waits.
        hooks["faults"] = self._attach_faults
        return hooks

    def _attach_faults(self, manager: Any) -> None:
        self._handlers[messages.RaiseFault] = InProcessFaults(manager, self._link).receive

    def _handle(self, order: object) -> None:
        if handler := self._handlers.get(type(order)):  # its hook may be off
            handler(order)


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
