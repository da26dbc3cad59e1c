"""One generation of the stock lighthouse."""

import contextlib

import psutil

from ftjobs.agent.attempts.base import Attempt
from ftjobs.model import urls
from ftjobs.model.agent_messages import Stop
from ftjobs.network import addresses


class LighthouseAttempt(Attempt):
    async def start(self) -> None:
        place, config = self.place, self.place.config
        port = await self.start_service(
            "lighthouse",
            host=place.service_host,
            identity=None if place.host == urls.LOOPBACK else place.identity,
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
        """Does nothing. The lighthouse has no state to save, so the sweep can kill it at once."""

    def in_use(self) -> bool:
        with contextlib.suppress(psutil.Error, KeyError):
            connections = psutil.Process(self.services["lighthouse"].pid).net_connections("tcp")
            return any(each.status == psutil.CONN_ESTABLISHED for each in connections)
        return False
