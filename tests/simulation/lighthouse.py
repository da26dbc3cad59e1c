"""torchft's rules for a quorum, behind its two calls."""

import asyncio

import grpc

from ftjobs.network import lighthouse as protocol

_TICK_SECS = 0.5


class Lighthouse:
    def __init__(self, loop, min_replicas, join_timeout_ms, heartbeat_timeout_ms, **_):
        self._loop, self._min_replicas = loop, min_replicas
        self._join_secs, self._heartbeat_secs = join_timeout_ms / 1000, heartbeat_timeout_ms / 1000
        self._heard_at = {}
        # By name: when it asked, and as which member.
        self._asking = {}
        self._last_names, self._quorum_id = [], 0
        self._next = asyncio.Future()

    async def serve(self, server):
        handlers = {
            "Quorum": grpc.unary_unary_rpc_method_handler(self._quorum),
            "Heartbeat": grpc.unary_unary_rpc_method_handler(self._heartbeat),
        }
        server.handlers = grpc.method_handlers_generic_handler(protocol.SERVICE, handlers)
        await server.start()
        while True:
            await asyncio.sleep(_TICK_SECS)
            self._tick()

    async def _heartbeat(self, body, context):
        self._heard_at[protocol.HeartbeatRequest.FromString(body).replica_id] = self._loop.now
        return b""

    async def _quorum(self, body, context):
        member = protocol.QuorumRequest.FromString(body).requester
        self._heard_at[member.replica_id] = self._loop.now
        while True:
            self._asking[member.replica_id] = (self._loop.now, member)
            quorum = self._next
            self._tick()
            names, answer = await asyncio.shield(quorum)
            if member.replica_id in names:
                return answer

    def _tick(self):
        now = self._loop.now
        if not self._asking:
            return
        alive = {name for name, at in self._heard_at.items() if now - at < self._heartbeat_secs}
        names = sorted(alive.intersection(self._asking))
        if not (self._last_names and set(self._last_names) <= set(names)):
            if len(names) < self._min_replicas or len(names) <= len(alive) // 2:
                return
            waited = now - min(self._asking[name][0] for name in names)
            if len(names) < len(alive) and waited < self._join_secs:
                return
        members = [self._asking[name][1] for name in names]
        if names != self._last_names or any(member.commit_failures for member in members):
            self._quorum_id += 1
        response = protocol.QuorumResponse()
        response.quorum.quorum_id = self._quorum_id
        response.quorum.participants.extend(members)
        self._last_names, self._asking = names, {}
        quorum, self._next = self._next, asyncio.Future()
        quorum.set_result((names, response.SerializeToString()))
