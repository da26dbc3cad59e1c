"""Stands in for the runner under the `lighthouse` and `replica_group` components.

It assigns one attempt and leaves when that ends. Restarts are left to the scheduler.
"""

import sys
from collections.abc import Callable

from ftjobs.agent.placement import Placement
from ftjobs.model import events
from ftjobs.model.agent_messages import AgentKey, Assignment, Facts, Order, Report, Stop, Vitals


class StandaloneLink:
    def __init__(self, place: Placement, store_address: str | None) -> None:
        self._place = place
        self._assignment = Assignment(
            attempt=0, replica_count=place.config.replica_count, store_address=store_address
        )
        self._obey: Callable[[Order], None] = lambda order: None
        self.connected = True
        self.failed = False

    async def serve(
        self, obey: Callable[[Order], None], vitals: Callable[[], Vitals | None]
    ) -> None:
        self._obey = obey
        obey(Facts(lighthouse=self._place.config.lighthouse.address))
        obey(self._assignment)

    def report(self, report: Report) -> None:
        if isinstance(report, events.ServiceReady) and self._place.group == events.LIGHTHOUSE:
            print(f"the lighthouse listens at http://{report.address}", flush=True)
        elif isinstance(report, events.Notice | events.WorkerFailed):
            text = report.message if isinstance(report, events.Notice) else report.detail
            print(f"ftjobs: {text}", file=sys.stderr)
            self.failed |= isinstance(report, events.WorkerFailed)
        elif isinstance(report, events.WorkersExited):
            self.failed |= not report.completed and self._place.group != events.LIGHTHOUSE
            self._obey(Assignment(attempt=0, stop=Stop(grace_secs=0), leave=True))

    def become(self, key: AgentKey) -> None:
        raise AssertionError("there are no spares without a runner")

    async def flush(self, timeout_secs: float) -> None:
        """Nothing is buffered."""
