"""Agents with no workers behind them: the real link to the runner, and made-up training."""

from __future__ import annotations

import asyncio
import random
import sys
import time
from pathlib import Path

from ftjobs import PROTOCOL
from ftjobs.agent.runner_link import RunnerLink
from ftjobs.history.run_dir import RunDir
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Assignment, Hello, Order, Round, Vitals

FAILURE_GAP_SECS = 5


class SimulatedAgent:
    def __init__(self, run: RunDir, group: int, count: int) -> None:
        hello = Hello(group=group, launch=0, node=0, host=f"host-{group}", protocol=PROTOCOL)
        self._link = RunnerLink(run, hello, run.header().recovery.node_timeout_secs)
        self._group, self._count = group, count
        self._attempt = -1
        self._fresh = True
        self.restarted = asyncio.Event()

    async def serve(self) -> None:
        await asyncio.sleep(random.uniform(0, self._count / 200))
        await self._link.serve(self._obey, self._vitals)

    def commit(self, step: int, quorum_id: int) -> None:
        if self._attempt >= 0:
            self._link.report(
                Round(
                    group=self._group,
                    attempt=self._attempt,
                    step=step,
                    committed=True,
                    quorum_id=quorum_id,
                    contributors=self._count,
                    members=[(0, self._count - 1)],
                    send_after_secs=0 if self._group < 2 or self._fresh else None,
                )
            )
            self._fresh = False

    def fail(self) -> None:
        self.restarted.clear()
        self._link.report(
            ev.WorkerFailed(group=self._group, attempt=self._attempt, node=0, detail="made up")
        )
        self._link.report(ev.WorkersExited(group=self._group, attempt=self._attempt, node=0))

    def _obey(self, order: Order) -> None:
        if (
            isinstance(order, Assignment)
            and order.attempt is not None
            and order.attempt > self._attempt
        ):
            self._attempt, self._fresh = order.attempt, True
            self.restarted.set()
            self._link.report(ev.StepOffered(group=self._group, attempt=order.attempt, step=0))
            self._link.report(ev.QuorumJoined(group=self._group, attempt=order.attempt))

    def _vitals(self) -> Vitals:
        return Vitals(attempt=self._attempt, rank=0, idle_secs=0.1, state="running", waiting=False)


async def train(agents: list[SimulatedAgent], epoch: float) -> None:
    """Step N is committed N seconds after the epoch, so separate processes agree on it."""
    while True:
        await asyncio.sleep(1 - (time.time() - epoch) % 1)
        step = round(time.time() - epoch)
        for agent in agents:
            agent.commit(step, quorum_id=step // FAILURE_GAP_SECS)


async def fail_in_turn(agents: list[SimulatedAgent]) -> None:
    """Prints the seconds from each failure to the order to restart."""
    while True:
        await asyncio.sleep(random.uniform(FAILURE_GAP_SECS - 0.5, FAILURE_GAP_SECS + 0.5))
        victim = random.choice(agents)
        await victim.restarted.wait()
        failed_at = time.monotonic()
        victim.fail()
        await victim.restarted.wait()
        print(time.time(), time.monotonic() - failed_at, flush=True)


async def main(run: RunDir, groups: range, fails: bool) -> None:
    header = run.header()
    agents = [SimulatedAgent(run, group, header.replica_count) for group in groups]
    failing = [fail_in_turn(agents)] if fails else []
    await asyncio.gather(*(agent.serve() for agent in agents), train(agents, header.at), *failing)


if __name__ == "__main__":
    directory, first, end, role = sys.argv[1:]
    asyncio.run(main(RunDir(Path(directory)), range(int(first), int(end)), role == "victims"))
