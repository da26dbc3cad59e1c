"""The lighthouse as one attempt's manager sees it."""

import asyncio
import time
from typing import Any, Protocol

import grpc

from ftjobs.agent.relay.lighthouse_client import HEARTBEAT_PATIENCE_SECS, LighthouseClient
from ftjobs.agent.relay.quorums import Quorum, Tag
from ftjobs.model.agent_messages import HOLD, Facts, to_ranges
from ftjobs.model.worker_messages import GiveUpQuorum
from ftjobs.network import lighthouse, rpc
from ftjobs.network.addresses import LOOPBACK

_RETRY_SECS = 0.05
_WITHHELD_SECS = 0.1
# A quorum request counts as a heartbeat, so quick steps need none passed on.
_HEARTBEAT_GAP_SECS = 0.15
# Each member tells a new lighthouse of this many others. That covers all of them without N x N
# heartbeats.
_MAX_VOUCHED = 32
_FORMING_SECS = 10


class Observer(Protocol):
    def asked(self, step: int) -> None: ...
    def offered(self, step: int) -> None: ...
    def granted(self, quorum: Quorum, replica_id: str) -> None: ...
    def doomed(self, order: GiveUpQuorum) -> None: ...


class Relay:
    """`alias` is the name that all of a launch's attempts go by at the lighthouse.

    A restarted attempt then takes its predecessor's place, so the survivors need not wait for the
    dead one's heartbeat to expire. Without one, the manager's own id is passed on.
    """

    def __init__(self, tag: Tag, alias: str | None, observer: Observer, min_replicas: int) -> None:
        self._min_replicas = min_replicas
        self._tag = tag
        self._alias = alias
        self._observer = observer
        self._lighthouse = LighthouseClient()
        self._server = grpc.aio.server(options=rpc.SERVER_OPTIONS)
        self._facts = Facts()
        self._released = asyncio.Event()
        self._has_asked = False
        self._asking_for: int | None = None
        self._offered: int | None = None
        self._last: Quorum | None = None
        # False once the last quorum's process group is known to be unusable.
        self._intact = False
        self._gone: set[int] = set()
        # The group was left behind, and has not asked for a quorum since.
        self._is_away = False
        self._forming_until = 0.0
        self.granted_at = 0.0

    @property
    def asking(self) -> bool:
        return self._asking_for is not None

    async def start(self) -> str:
        handlers = {
            "Quorum": grpc.unary_unary_rpc_method_handler(self._quorum),
            "Heartbeat": grpc.unary_unary_rpc_method_handler(self._heartbeat),
        }
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(lighthouse.SERVICE, handlers)]
        )
        port = self._server.add_insecure_port(f"{LOOPBACK}:0")
        await self._server.start()
        return f"http://{LOOPBACK}:{port}"

    async def close(self) -> None:
        await self._lighthouse.close()
        await self._server.stop(None)

    def learn(self, facts: Facts) -> None:
        self._tag.floor = facts.floor
        self._facts = facts
        self._note_who_is_gone()
        if self._last and self._last.quorum_id <= facts.left_behind.get(self._tag.group, -1):
            self._is_away = not self.asking
        if facts.floor == HOLD:
            self._released.clear()
        else:
            self._released.set()
        self._lighthouse.follow(facts.lighthouse, facts.generation, self._neighbours())
        self._offer_if_behind()
        # A lighthouse that dies as it announces a new quorum may not have told every member, and
        # the others would wait for those to connect.
        if facts.lighthouse is None and time.monotonic() < self._forming_until:
            self._give_up_last_quorum()

    def partition(self, secs: float) -> None:
        self._lighthouse.cut(secs)

    async def _heartbeat(self, body: bytes, context: Any) -> bytes:
        # The lighthouse waits for all who heartbeat, so a slow starter or a laggard would block the
        # others.
        is_awaited = self._has_asked and not self._is_away
        if is_awaited and time.monotonic() - self._lighthouse.spoke_at > _HEARTBEAT_GAP_SECS:
            self._lighthouse.heartbeat(self._alias or self._tag.replica_id)
        return b""

    async def _quorum(self, body: bytes, context: Any) -> bytes:
        """Retries until it has a quorum. After an error, the manager's ranks would hang."""
        request = lighthouse.QuorumRequest.FromString(body)
        member = request.requester
        self._tag.replica_id = member.replica_id
        member.replica_id = self._alias or member.replica_id
        if not self._has_asked and not self._released.is_set():
            # The runner may release all groups once it hears of this request. Heartbeat first, so
            # that the lighthouse waits for this group too.
            beat = self._lighthouse.heartbeat(member.replica_id)
            await asyncio.wait([beat], timeout=HEARTBEAT_PATIENCE_SECS)
        self._asking_for = member.step
        self._observer.asked(member.step)
        self._offer_if_behind()
        self._has_asked, self._is_away = True, False
        try:
            while (response := await self._try_quorum(request)) is None:
                # Others may have got the answer that we did not, and wait for us in a collective.
                self._give_up_last_quorum()
                await asyncio.sleep(_RETRY_SECS)
            return response
        finally:
            self._asking_for = None

    async def _try_quorum(self, request: Any) -> bytes | None:
        await self._released.wait()
        await self._lighthouse.ready()
        generation = self._lighthouse.generation
        last = self._last
        self._tag.peers = to_ranges(last.groups - self._gone) if last else self._facts.members
        request.requester.data = self._tag.model_dump_json()
        if not self._intact and (self._alias or last):
            # The lighthouse answers this with a new quorum id, even if the names are the same.
            request.requester.commit_failures = max(1, request.requester.commit_failures)
        body = await self._lighthouse.ask(request.SerializeToString())
        if body is None or generation != self._lighthouse.generation:
            return None
        self._lighthouse.stop_vouching()
        response = lighthouse.QuorumResponse.FromString(body)
        quorum = Quorum.restore(response.quorum, self._tag.run_id, generation)
        if self._tag.replica_id not in quorum.steps:
            return None
        could_fork = quorum.could_fork()
        if last and not could_fork:  # even if it is withheld, since it cannot train without us
            self._tag.seen_through = quorum.quorum_id
        if quorum.gone(self._facts):
            return None
        if could_fork or quorum.best_step < max(quorum.floor, self._tag.floor):
            await asyncio.sleep(_WITHHELD_SECS)
            return None
        self._grant(quorum)
        return bytes(response.SerializeToString())

    def _grant(self, quorum: Quorum) -> None:
        self.granted_at = time.monotonic()
        self._tag.seen_through = quorum.quorum_id
        self._tag.finished_without = self._strays(quorum)
        is_new = self._last is None or self._last.quorum_id != quorum.quorum_id
        self._forming_until = self.granted_at + _FORMING_SECS if is_new else 0.0
        self._last, self._intact, self._offered, self._gone = quorum, True, None, set()
        if quorum.steps[self._tag.replica_id] < quorum.best_step:
            self._tag.healed_to = quorum.best_step
        self._observer.granted(quorum, self._tag.replica_id)

    def _strays(self, quorum: Quorum) -> tuple[int, list[int]] | None:
        """A step that failed here may have succeeded in a group that is not there to redo it."""
        last, best = self._last, quorum.best_step
        step, gone = self._tag.finished_without or (-1, [])
        if last and last.best_step == best:
            began = last.groups.union(gone if step == best + 1 else [])
            if absent := began - quorum.groups:
                return best + 1, sorted(absent)
        return (step, gone) if step == best else None

    def _offer_if_behind(self) -> None:
        step = self._asking_for
        if step is None or step == self._offered:
            return
        if step < self._tag.floor or not self._has_asked:
            self._offered = step
            self._observer.offered(step)

    def _note_who_is_gone(self) -> None:
        """The first news lets the survivors finish their step. Later news makes them drop it."""
        last, group = self._last, self._tag.group
        if last is None or (gone := self._gone | last.gone(self._facts)) == self._gone:
            return
        regroup = last.regroup(group, gone, self._min_replicas) if self._intact else None
        if regroup:
            self._tag.finished_without = (regroup.step + 1, regroup.gone)
        if group in gone:  # the others will not wait for it
            self._tag.seen_through = 0
        self._gone, self._intact = gone, False
        self._observer.doomed(GiveUpQuorum(last.quorum_id, regroup, left_out=group in gone))

    def _give_up_last_quorum(self) -> None:
        if self._last and self._intact:
            self._intact = False
            self._observer.doomed(GiveUpQuorum(self._last.quorum_id))

    def _neighbours(self) -> list[str]:
        if self._last is None:
            return []
        gone = {t.replica_id for t in self._last.tags if t.group in self._gone}
        names = [name for name, own_id in self._last.names.items() if own_id not in gone]
        own = self._alias or self._tag.replica_id
        start = names.index(own) if own in names else 0
        return (names[start:] + names[:start])[:_MAX_VOUCHED]
