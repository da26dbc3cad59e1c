"""Stands in for the runner under the `lighthouse` and `replica_group` components.

It assigns one attempt and leaves when that ends. Restarts are left to the scheduler.
"""

import sys

from ftjobs.agent.placement import Placement
from ftjobs.model import agent_messages as wire
from ftjobs.model import events


class StandaloneLink:
    def __init__(self, place: Placement, store_address: str | None) -> None:
        self._place = place
        self._assignment = wire.Assignment(
            attempt=0, replica_count=place.config.replica_count, store_address=store_address
        )
        self.connected = True
        self.failed = False

    async def serve(self, obey: wire.Obey, vitals: wire.ReadVitals) -> None:
        self._obey = obey
        obey(wire.Facts(lighthouse=self._place.config.lighthouse.address))
        obey(self._assignment)

    def report(self, report: wire.Report) -> None:
        if isinstance(report, events.ServiceReady) and self._place.group == events.LIGHTHOUSE:
            print(f"the lighthouse listens at http://{report.address}", flush=True)
        elif isinstance(report, events.Notice | events.WorkerFailed):
            text = report.message if isinstance(report, events.Notice) else report.detail
            print(f"ftjobs: {text}", file=sys.stderr)
            self.failed |= isinstance(report, events.WorkerFailed)
        elif isinstance(report, events.WorkersExited):
            self.failed |= not report.completed and self._place.group != events.LIGHTHOUSE
            self._obey(wire.Assignment(attempt=0, stop=wire.Stop(grace_secs=0), leave=True))

    def become(self, key: wire.AgentKey) -> None:
        raise AssertionError("there are no spares without a runner")

    async def flush(self, timeout_secs: float) -> None:
        """Nothing is buffered."""
