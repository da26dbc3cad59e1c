"""One generation of the stock lighthouse."""

from __future__ import annotations

import contextlib

import psutil

from ftjobs.agent.attempt import Attempt
from ftjobs.wire import addresses
from ftjobs.wire.agents import Stop


class LighthouseAttempt(Attempt):
    async def start(self) -> None:
        config = self.place.config
        port = await self.start_service(
            "lighthouse",
            host=addresses.in_url(addresses.bind_host(config)),
            ports=addresses.candidate_ports(config.network.ports),
            options={
                "min_replicas": config.min_replicas,
                "join_timeout_ms": round(config.lighthouse.join_timeout_secs * 1000),
                "heartbeat_timeout_ms": round(config.lighthouse.heartbeat_timeout_secs * 1000),
                "quorum_tick_ms": config.lighthouse.quorum_tick_ms,
            },
        )
        self.announce(port)

    async def end_workers(self, stop: Stop) -> None:
        """It holds nothing worth a grace period, so the sweep ends it."""

    def in_use(self) -> bool:
        with contextlib.suppress(psutil.Error, KeyError):
            connections = psutil.Process(self.services["lighthouse"].pid).net_connections("tcp")
            return any(each.status == psutil.CONN_ESTABLISHED for each in connections)
        return False
