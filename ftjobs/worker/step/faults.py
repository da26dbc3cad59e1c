"""Faults raised from inside a worker. Each waits for the point where it would really strike."""

import ctypes
import resource
import time
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ftjobs.model import worker_messages as messages
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.adapter.stages import Reduction
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.state.registered import local_shard
from ftjobs.worker.step.gradient_guard import gradients_in

_SLOWDOWN = 3
_SPIKE = 10_000
_CORRUPTION = 0.5


class InProcessFaults:
    def __init__(self, manager: Manager, link: AgentLink) -> None:
        self._link, self._manager, self._group = link, manager.public, manager.group
        self._armed: dict[str, list[messages.RaiseFault]] = {}
        self._last_commit = time.monotonic()
        self._step_secs = 0.0
        self._slow_until = 0.0
        self._spiking = self._will_corrupt = False

    def receive(self, fault: messages.RaiseFault) -> None:
        if fault.kind == "segfault":
            self._link.send(messages.FaultOutcome(fault.fault))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        elif fault.kind == "kill-comms-process" and not self._group.is_baby:
            reason = "only the Baby process groups have a communication process"
            self._link.send(messages.FaultOutcome(fault.fault, missed=reason))
        else:
            if fault.kind == "corrupt" and fault.kind not in self._armed:
                self._will_corrupt = True
            self._armed.setdefault(fault.kind, []).append(fault)

    def _fire(self, kind: str) -> messages.RaiseFault | None:
        if not self._armed.get(kind):
            return None
        fault = self._armed[kind].pop(0)
        self._link.send(messages.FaultOutcome(fault.fault))
        return fault

    def strike(self) -> None:
        if self._will_corrupt:  # here, because torch may be going through its hooks in `receive`
            self._will_corrupt = False
            register_optimizer_step_post_hook(self._corrupt)
        if self._fire("exception"):
            raise RuntimeError("fault injected by ftjobs")
        if self._fire("oom"):
            _run_out_of_memory()
        if self._fire("deadlock"):
            _deadlock()
        if fault := self._fire("slow"):
            self._slow_until = time.monotonic() + fault.secs
        remaining = self._slow_until - time.monotonic()
        if remaining > 0:
            time.sleep(min(remaining, (_SLOWDOWN - 1) * self._step_secs))

    def _corrupt(self, optimizer: Any, *_: Any) -> None:
        """One weight goes wrong for good, as from a flipped bit."""
        weights = (local_shard(each.data) for each in optimizer.param_groups[0]["params"])
        weight = next((each for each in weights if each.numel()), None)
        if weight is not None and self._fire("corrupt"):
            weight[(0,) * weight.ndim] += _CORRUPTION

    def end_round(self, committed: bool) -> None:
        now = time.monotonic()
        if now > self._slow_until:
            self._step_secs = now - self._last_commit
        self._last_commit, self._spiking = now, False

    def spoil_gradients(self, reduction: Reduction) -> None:
        if self._spiking or self._armed.get("nan") or self._armed.get("spike"):
            values = gradients_in(reduction)
            self._manager.wait_quorum()
            if values.numel() and self._manager.is_participating():
                if self._fire("nan"):
                    values[(-1,) * values.ndim] = float("nan")
                self._spiking = self._spiking or bool(self._fire("spike"))
                if self._spiking:
                    values.mul_(_SPIKE)

    def fail_collective(self) -> None:
        if self._fire("collective-error"):
            raise RuntimeError("allreduce failure injected by ftjobs")

    def break_communicator(self) -> None:
        if self._fire("abort-comms"):
            self._group.public.abort()
        if self._fire("kill-comms-process"):
            self._group.child.kill()


def _run_out_of_memory() -> None:
    """Raises the allocator's own error, by a request so large that no memory is touched."""
    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    torch.empty(1 << 60, dtype=torch.uint8, device=device)


def _deadlock() -> None:
    keeps_the_gil = ctypes.PyDLL(None)
    while True:
        keeps_the_gil.pause()
