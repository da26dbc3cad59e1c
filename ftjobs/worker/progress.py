"""Tells the agent what a rank has committed, and whether it works, waits or does nothing."""

from __future__ import annotations

import time
from typing import Any

from ftjobs.worker import patching
from ftjobs.worker.agent_link import AgentLink, Message


def report_rounds(manager: Any, link: AgentLink) -> None:
    """The relay would learn of a commit only at the next quorum, and never of the last one."""
    patching.require(manager, "_quorum_id", "_group_rank")

    def report(committed: bool) -> None:
        outcome = {
            "step": manager.current_step() + (not committed),
            "committed": committed,
            "quorum_id": manager._quorum_id,
            "contributors": manager.num_participants(),
        }
        link.send({"round": outcome})

    if manager._group_rank == 0:
        patching.after_commit(manager, report)


class Activity:
    """As a context, marks time spent in a torchft call that waits for other ranks."""

    def __init__(self) -> None:
        self._waits = 0
        self._last_active = time.monotonic()

    def watch(self, manager: Any) -> None:
        import torchft.manager

        for name in ("start_quorum", "wait_quorum", "allreduce", "should_commit"):
            patching.around(manager, name, lambda: self)
        patching.around(torchft.manager._ManagedWork, "wait", lambda: self)
        # LocalSGD and DiLoCo call this at every inner step, however far apart their syncs are.
        patching.before(manager, "allow_state_dict_read", self._touch)
        self._touch()

    def pulse(self) -> Message:
        return {"idle_secs": time.monotonic() - self._last_active, "waiting": self._waits > 0}

    def __enter__(self) -> None:
        self._waits += 1
        self._touch()

    def __exit__(self, *_: object) -> None:
        self._waits -= 1
        self._touch()

    def _touch(self) -> None:
        self._last_active = time.monotonic()
