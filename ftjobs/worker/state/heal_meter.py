"""Reports the size of each heal, and how long it took."""

import time
from typing import Any

from ftjobs.model import worker_messages as messages
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.state.registered import tensor_bytes
from ftjobs.worker.state.traffic import Traffic


class HealMeter:
    def __init__(self, manager: Manager, link: AgentLink, traffic: Traffic) -> None:
        self._manager, self._link, self._traffic = manager, link, traffic
        self._bytes_before, self._started_at = 0, 0.0

    def start(self, source: int) -> None:
        self._bytes_before, self._started_at = self._traffic.bytes_received, time.monotonic()

    def report(self, state: Any) -> None:
        secs, quorum_id = round(time.monotonic() - self._started_at, 6), self._manager.quorum_id
        # Another transport's bytes cannot be counted as they arrive.
        size_bytes = self._traffic.bytes_received - self._bytes_before or tensor_bytes(state)
        self._link.send(messages.Fetched(state["torchft"]["step"], quorum_id, size_bytes, secs))
