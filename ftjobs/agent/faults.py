"""Delivers a fault to this node. Whatever must be undone is undone here, not by the punisher."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable

from ftjobs import events
from ftjobs.agent.attempt import Attempt
from ftjobs.agent.training_attempt import TrainingAttempt
from ftjobs.config.faults import FAULTS
from ftjobs.wire.agents import Fault

_SIGNALS = {"sigkill": signal.SIGKILL, "sigterm": signal.SIGTERM}


def obstacle(fault: Fault, attempt: Attempt | None) -> str | None:
    if attempt is None or attempt.number != fault.attempt or attempt.stopping or attempt.exited:
        return "the attempt had already ended"
    if fault.kind == "lighthouse":
        return None if "lighthouse" in attempt.services else "the lighthouse had not started"
    if FAULTS[fault.kind].hits == "rank":
        worker = attempt.workers.get(fault.rank or 0)
        if worker is None or worker.exit.done():
            return f"rank {fault.rank} was not running"
    return None


async def deliver(
    fault: Fault,
    attempt: Attempt,
    flush: Callable[[], Awaitable[None]],
    preempt: Callable[[float], None],
) -> None:
    rank, secs = fault.rank or 0, fault.secs or 0
    if FAULTS[fault.kind].in_process:
        # The worker reports the delivery, when the fault strikes.
        if not attempt.links.send(rank, {"fault": fault.model_dump()}):
            reason = f"rank {rank} has no hooks: it has made no Manager, or runs with --no-python"
            attempt.report(events.FaultMissed(fault=fault.fault, reason=reason))
        return

    attempt.report(events.FaultDelivered(fault=fault.fault))
    if fault.kind == "lighthouse":
        attempt.services["lighthouse"].send(signal.SIGKILL)
    elif fault.kind == "preempt":
        preempt(secs)
    elif fault.kind == "kill-node":
        await flush()
        os.kill(os.getpid(), signal.SIGKILL)  # the fork server takes the workers along
    elif fault.kind == "freeze-node":
        await flush()
        await attempt.forks.freeze(secs)
    elif fault.kind == "partition":
        assert isinstance(attempt, TrainingAttempt) and attempt.relay
        attempt.relay.partition(secs)
    elif fault.kind == "pause":
        attempt.workers[rank].send(signal.SIGSTOP)
        await asyncio.sleep(secs)
        attempt.workers[rank].send(signal.SIGCONT)
    else:
        attempt.prompted.add(rank)
        attempt.workers[rank].send(_SIGNALS[fault.kind])
