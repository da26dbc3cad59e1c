"""Faults raised from inside a worker. Each waits for the point where it would really strike."""

import ctypes
import resource
import time
from collections.abc import Callable
from typing import Any

from ftjobs.model import worker_messages as messages
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.hooks import patching
from ftjobs.worker.hooks.gradient_guard import gradients_in

_SLOWDOWN = 3
_SPIKE = 10_000


class InProcessFaults:
    def __init__(self, manager: Any, link: AgentLink) -> None:
        patching.require_torchfts_group(manager)
        self._link, self._manager = link, manager
        self._group = patching.innermost_group(manager)
        self._armed: dict[str, list[messages.RaiseFault]] = {}
        self._last_commit = time.monotonic()
        self._step_secs = 0.0
        self._slow_until = 0.0
        self._spiking = False
        patching.before(manager, "start_quorum", self._before_step)
        patching.after_commit(manager, self._time_step)
        patching.wrap(manager, "allreduce", self._spoil)
        patching.wrap(self._group, "allreduce", self._allreduce)

    def receive(self, fault: messages.RaiseFault) -> None:
        if fault.kind == "segfault":
            self._link.send(messages.FaultOutcome(fault.fault))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        elif fault.kind == "kill-comms-process" and not hasattr(self._group, "_p"):
            reason = "only the Baby process groups have a communication process"
            self._link.send(messages.FaultOutcome(fault.fault, missed=reason))
        else:
            self._armed.setdefault(fault.kind, []).append(fault)

    def _fire(self, kind: str) -> messages.RaiseFault | None:
        if not self._armed.get(kind):
            return None
        fault = self._armed[kind].pop(0)
        self._link.send(messages.FaultOutcome(fault.fault))
        return fault

    def _before_step(self) -> None:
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

    def _time_step(self, committed: bool) -> None:
        now = time.monotonic()
        if now > self._slow_until:
            self._step_secs = now - self._last_commit
        self._last_commit, self._spiking = now, False

    def _spoil(self, reduce: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if self._spiking or self._armed.get("nan") or self._armed.get("spike"):
            values = gradients_in(tensor, *args, **kwargs)
            self._manager.wait_quorum()
            if values.numel() and self._manager.is_participating():
                if self._fire("nan"):
                    values[(-1,) * values.ndim] = float("nan")
                self._spiking = self._spiking or bool(self._fire("spike"))
                if self._spiking:
                    values.mul_(_SPIKE)
        return reduce(tensor, *args, **kwargs)

    def _allreduce(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._fire("collective-error"):
            raise RuntimeError("allreduce failure injected by ftjobs")
        work = original(*args, **kwargs)
        if self._fire("abort-comms"):
            self._group.abort()
        if self._fire("kill-comms-process"):
            self._group._p.kill()
        return work


def _run_out_of_memory() -> None:
    """Raises the allocator's own error, by a request so large that no memory is touched."""
    import torch

    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    torch.empty(1 << 60, dtype=torch.uint8, device=device)


def _deadlock() -> None:
    keeps_the_gil = ctypes.PyDLL(None)
    while True:
        keeps_the_gil.pause()
