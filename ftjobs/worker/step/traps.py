"""Stops a rank at a chosen moment of a step, so that the punisher's fault can strike just there."""

import threading
from typing import Any

import torch

from ftjobs.model import worker_messages as messages
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.adapter.stages import Reduction
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.step.gradient_guard import gradients_in

# Shorter than the others would wait for a laggard.
_STAND_SECS = 3


class Traps:
    """Its public methods are stages of a step, and stand in their order."""

    def __init__(self, manager: Manager, link: AgentLink) -> None:
        self._manager, self._link = manager, link
        self._laid: dict[int, messages.LayTrap] = {}
        self._sprung: dict[int, threading.Event] = {}
        self._forward_hook: Any = None

    def take_order(self, order: messages.LayTrap | messages.LiftTrap) -> None:
        if isinstance(order, messages.LayTrap):
            self._laid[order.number] = order
            return
        self._laid.pop(order.number, None)
        if lifted := self._sprung.pop(order.number, None):
            lifted.set()

    def at_the_beginning(self) -> None:
        self._reach(None)
        is_wanted = any(trap.during == "forward" for trap in list(self._laid.values()))
        if is_wanted and not self._forward_hook:
            hooks = torch.nn.modules.module
            self._forward_hook = hooks.register_module_forward_hook(self._after_a_layer)

    def as_a_source(self) -> None:
        self._reach("heal-source")

    def as_a_healer(self, _: int) -> None:
        self._reach("heal")

    def before_an_allreduce(self, reduction: Reduction) -> None:
        """The other groups are then inside it, and wait for this rank's part."""
        if self._laid and gradients_in(reduction).numel():
            self._manager.public.wait_quorum()
            self._reach("allreduce")

    def at_the_vote(self, _: object) -> None:
        self._reach("vote")

    def after_the_vote(self, committed: bool) -> None:
        if committed:
            self._reach("commit", has_counted_it=True)

    def while_saving(self) -> None:
        self._reach("checkpoint", has_counted_it=True)

    def _after_a_layer(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled() and self._forward_hook:
            self._forward_hook = self._forward_hook.remove()
            self._reach("forward")

    def _reach(self, moment: str | None, has_counted_it: bool = False) -> None:
        while trap := self._next_due(moment, has_counted_it):  # one may be laid while it stands
            lifted = self._sprung[trap.number] = threading.Event()
            self._laid.pop(trap.number, None)
            self._link.send(messages.SprangTrap(trap.number))
            lifted.wait(_STAND_SECS)

    def _next_due(self, moment: str | None, has_counted_it: bool) -> messages.LayTrap | None:
        for trap in list(self._laid.values()):
            step = self._manager.public.state_dict()["step"] + (not has_counted_it)
            if trap.during == moment and step >= (trap.at_step or 0):
                return trap
        return None
