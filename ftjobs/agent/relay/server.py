"""The lighthouse as one attempt's manager sees it: the I/O around `Rules`."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Any

from ftjobs.agent.relay.lighthouse_client import HEARTBEAT_PATIENCE_SECS, LighthouseClient
from ftjobs.agent.relay.quorums import Quorum, sign
from ftjobs.agent.relay.rules import Decision, Rules
from ftjobs.model.agent_messages import Facts
from ftjobs.model.urls import LOOPBACK
from ftjobs.network import lighthouse, rpc

_RETRY_SECS = 0.05
_WITHHELD_SECS = 0.1
# A quorum request counts as a heartbeat, so quick steps need none passed on.
_HEARTBEAT_GAP_SECS = 0.15


class Relay:
    def __init__(
        self, rules: Rules, token: str, on_request: Callable[[], None] = lambda: None
    ) -> None:
        """Without a run's `token`, it trains with whoever comes to the lighthouse."""
        self.rules, self._on_request = rules, on_request
        self._key, self._is_open = token or secrets.token_hex(), not token
        self._lighthouse = LighthouseClient(token)
        self._server = rpc.make_server(lighthouse.SERVICE, Quorum=self._ask, Heartbeat=self._beat)
        self._released = asyncio.Event()

    async def start(self) -> str:
        port = self._server.add_insecure_port(f"{LOOPBACK}:0")
        await self._server.start()
        return f"http://{LOOPBACK}:{port}"

    async def close(self) -> None:
        await self._lighthouse.close()
        await self._server.stop(None)

    def learn(self, facts: Facts) -> None:
        self.rules.learn(facts, time.monotonic())
        self.pause(self.rules.paused)
        self._lighthouse.follow(facts.lighthouse, facts.generation, self.rules.neighbours())

    def pause(self, paused: bool | None) -> None:
        self.rules.paused = paused
        if self.rules.is_held:
            self._released.clear()
        else:
            self._released.set()

    def partition(self, secs: float) -> None:
        self._lighthouse.cut(secs)

    async def _beat(self, body: bytes, context: Any) -> bytes:
        is_due = time.monotonic() - self._lighthouse.spoke_at > _HEARTBEAT_GAP_SECS
        if is_due and self.rules.passes_heartbeats:
            self._lighthouse.heartbeat(self.rules.name)
        return b""

    async def _ask(self, body: bytes, context: Any) -> bytes:
        """Retries until it has a quorum. After an error, the manager's ranks would hang."""
        rules, request = self.rules, lighthouse.QuorumRequest.FromString(body)
        member = request.requester
        rules.tag.replica_id = member.replica_id
        member.replica_id = rules.name
        if not rules.has_asked and not self._released.is_set():
            # The runner may release all groups once it hears of this request. Heartbeat first, so
            # that the lighthouse waits for this group too.
            beat = self._lighthouse.heartbeat(rules.name)
            await asyncio.wait([beat], timeout=HEARTBEAT_PATIENCE_SECS)
        rules.begin_asking(member.step)
        self.pause(rules.paused)
        self._on_request()
        try:
            while (response := await self._try_quorum(request)) is None:
                # Others may have got the answer that we did not, and wait for us in a collective.
                rules.give_up_last_quorum()
                await asyncio.sleep(_RETRY_SECS)
            return response
        finally:
            rules.end_asking()

    async def _try_quorum(self, request: Any) -> bytes | None:
        await self._released.wait()
        await self._lighthouse.ready()
        generation, member = self._lighthouse.generation, request.requester
        if self.rules.needs_a_new_id:  # the lighthouse gives one after a failed commit
            member.commit_failures = max(1, member.commit_failures)
        sign(member, self.rules.member_data(), self._key)
        body = await self._lighthouse.ask(request.SerializeToString())
        if body is None or generation != self._lighthouse.generation:
            return None
        self._lighthouse.stop_vouching()
        response = lighthouse.QuorumResponse.FromString(body)
        quorum = Quorum.restore(response.quorum, self._key, generation, self._is_open)
        decision = self.rules.decide(quorum, time.monotonic())
        if decision is Decision.WITHHOLD:
            await asyncio.sleep(_WITHHELD_SECS)
        return bytes(response.SerializeToString()) if decision is Decision.GRANT else None
