"""Attaches the stages of a step to each torchft Manager that the script makes."""

import dataclasses
import functools
import importlib.metadata
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torchft

from ftjobs.model import guarantees
from ftjobs.model import worker_messages as messages
from ftjobs.worker.adapter import corrections, listeners, patching, requirements, torch_internals
from ftjobs.worker.adapter.seams import Seams
from ftjobs.worker.adapter.stages import Stage
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.state.checkpoints import CheckpointWatch
from ftjobs.worker.state.registered import RegisteredState
from ftjobs.worker.state.traffic import Traffic
from ftjobs.worker.state.transport import PrivateTransport
from ftjobs.worker.step import signals
from ftjobs.worker.step.gradient_guard import LossScaling
from ftjobs.worker.step.nccl import NcclSettings
from ftjobs.worker.step.order import one_step
from ftjobs.worker.step.parts import Parts, Process


class Hooks:
    def __init__(
        self,
        link: AgentLink,
        settings: messages.HookSettings,
        env_at_start: dict[str, str],
        on_manager: Callable[[], None],
    ) -> None:
        checkpoints, scaling = CheckpointWatch(link, settings.oldest_file), LossScaling()
        self._process = Process(link, settings, NcclSettings(env_at_start), checkpoints, scaling)
        self._on_manager = on_manager
        self._states: WeakKeyDictionary[Any, RegisteredState] = WeakKeyDictionary()
        # Those of the latest Manager.
        self._parts: Parts | None = None
        self._finished = Stage()
        patching.wrap(torchft.Manager, "__init__", self._construct)
        patching.wrap(torchft.Manager, "register_state_dict_fn", self._register)
        listeners.confine(settings.host)
        torch_internals.on_torch_load(checkpoints.note_load)
        torch_internals.on_loader_start(signals.obey_only_the_parent)
        if settings.guard_gradients:
            torch_internals.on_loss_scaling(scaling.notice)
        if settings.assist:
            corrections.survive_a_full_disk()

    def script_has_ended(self) -> None:
        self._finished()

    def _construct(
        self, init: Callable[..., None], manager: Any, *args: Any, **kwargs: Any
    ) -> None:
        link, settings = self._process.link, self._process.settings
        state, traffic = RegisteredState(), Traffic()
        if settings.identity and kwargs.get("checkpoint_transport") is None:
            transport = PrivateTransport(settings.host, settings.identity, traffic)
            kwargs["checkpoint_transport"] = transport
        self._on_manager()
        self._states[manager] = state
        init(manager, *args, **kwargs)
        if name := requirements.first_missing(manager):
            link.warn(f"ftjobs does not fit this torchft, so its hooks are off: no {name}")
            link.send(messages.Hooked([], _versions(), losses=[guarantees.ALL_LOST]))
            return
        parts = Parts(manager, state, traffic, self._process)
        is_first, self._parts = self._parts is None, parts
        Seams(parts.manager, stages := one_step(parts))
        self._finished = stages.finished
        # A later Manager trains on from what this process has.
        self._process.settings = dataclasses.replace(self._process.settings, restore_from=[])
        min_groups = parts.manager.min_groups
        link.send(messages.Hooked(parts.features, _versions(), min_groups, parts.losses))
        if is_first:
            link.listen(self._obey, self._pulse)

    def _register(
        self, register: Callable[..., None], manager: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._states[manager].register(functools.partial(register, manager), *args, **kwargs)

    def _pulse(self) -> messages.Pulse:
        assert self._parts is not None
        parts, deferring = self._parts, self._process.signals
        deferring.die_if_due()
        pulse = parts.activity.pulse()
        pulse.busy_secs = parts.stopwatch.busy_secs
        pulse.saves_in_background = bool(parts.saves.is_in_background)
        pulse.deferred_signals = deferring.deferred()
        return pulse

    def _obey(self, order: object) -> None:
        assert self._parts is not None
        parts, process = self._parts, self._process
        match order:
            case messages.GiveUpQuorum():
                Stage(parts.finish.hear, parts.interrupts.interrupt)(order)
            case messages.RaiseFault():
                Stage(parts.faults.receive)(order)
            case messages.LayTrap() | messages.LiftTrap():
                parts.traps.take_order(order)
            case messages.Reconfigure():
                process.settings = dataclasses.replace(process.settings, **vars(order))
            case messages.SaveNow():
                Stage(parts.saves.take_order)(order)
            case messages.AgentLeaves():
                process.signals.agent_leaves = True
            case messages.DumpFlightRecorder(path):  # only a rank that is about to be killed
                Path(path).write_bytes(torch_internals.flight_recorder_dump())


def _versions() -> dict[str, str]:
    versions = {"torch": str(torch.__version__)}
    for distribution in ("torchft", "torchft-nightly"):
        for found in importlib.metadata.distributions(name=distribution):
            if torchft.__file__ == str(found.locate_file("torchft/__init__.py")):
                versions["torchft"] = found.version
    if torch.distributed.is_nccl_available():
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return versions
