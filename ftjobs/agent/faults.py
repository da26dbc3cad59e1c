"""Delivers a fault to this node. Whatever must be undone is undone here, not by the punisher."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable

from ftjobs.agent.attempts.base import Attempt
from ftjobs.agent.attempts.training import TrainingAttempt
from ftjobs.model import events
from ftjobs.model import worker_messages as messages
from ftjobs.model.agent_messages import Fault
from ftjobs.model.faults import FAULTS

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
        if not attempt.links.send(rank, messages.RaiseFault(fault.fault, fault.kind, secs)):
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
