"""Delivers the punisher's faults and records them. The policy must detect each one by itself."""

import asyncio
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass, field

from ftjobs.control.journal import Journal
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Fault, Round
from ftjobs.model.client_messages import Hit, Inject, Reply
from ftjobs.model.errors import UnreachableError, UsageError, require_group
from ftjobs.model.faults import FAULTS
from ftjobs.runner.agent_hub import AgentHub
from ftjobs.runner.ambushes import Ambush, Ambushes
from ftjobs.runner.launcher import Launcher

# How long a request waits for its moment, and then for word of the delivery.
_AMBUSH_SECS = 5
_DELIVERY_SECS = 2
_OVERLAP_SECS = 1


@dataclass
class _Active:
    """A fault whose attempt has neither ended nor got over it."""

    event: ev.FaultInjected
    missed: asyncio.Future[str | None] = field(default_factory=asyncio.Future)
    over_at: float | None = None
    round_began_after: bool = False

    def why_missed(self) -> str | None:
        return self.missed.result() if self.missed.done() else None


class Injector:
    def __init__(
        self, journal: Journal, hub: AgentHub, launcher: Launcher, supervised: bool
    ) -> None:
        self._journal = journal
        self._state = journal.state
        self._hub = hub
        self._launcher = launcher
        self._supervised = supervised
        self._active: dict[int, _Active] = {}
        self._ambushes = Ambushes(journal, hub)
        self._left_to_strike: set[asyncio.Task[Reply]] = set()
        journal.listeners.append(self._note_event)
        hub.round_listeners.append(self._note_round)

    async def inject(self, request: Inject) -> Reply:
        if request.kind == "runner":
            return self._kill_runner()
        groups = self._checked_groups(request)
        if not (request.during or request.at_step):
            return await self._strike(request, groups)
        watched = groups if request.hits_whoever_comes else groups[:1]
        ranks = {group: self._rank_to_hold(request, group) for group in watched}
        striking = self._strike_when_caught(self._ambushes.lay(request, ranks), groups)
        if not request.stays_laid:
            return await striking
        self._left_to_strike.add(task := asyncio.create_task(striking))
        task.add_done_callback(self._left_to_strike.discard)
        return Reply()

    async def _strike_when_caught(self, ambush: Ambush, groups: list[int]) -> Reply:
        request = ambush.request

        def let_go(hit: list[int]) -> None:
            """A rank that is to be killed from outside stands until that has happened."""
            traits = FAULTS[request.kind]
            self._ambushes.lift(
                ambush, but_for=hit if traits.fatal and not traits.in_process else []
            )

        await asyncio.wait([ambush.caught], timeout=None if request.stays_laid else _AMBUSH_SECS)
        if not ambush.caught.done():
            # The punisher asks again at once. Until then this trap stays, or the moment could pass.
            asyncio.get_running_loop().call_later(_OVERLAP_SECS, let_go, [])
            return Reply(wait=f"no group has come to {_moment_of(request)} yet")
        try:
            groups = [ambush.caught.result()] if request.hits_whoever_comes else groups
            return await self._strike(request, groups, let_go)
        finally:
            let_go([])

    async def _strike(
        self,
        request: Inject,
        groups: list[int],
        once_sent: Callable[[list[int]], None] | None = None,
    ) -> Reply:
        if reason := self._reason_to_wait(request, groups):
            return Reply(wait=reason)
        now = self._journal.now()
        faults = [self._record(request, group, now) for group in groups]
        await asyncio.gather(*map(self._deliver, faults))
        if once_sent:
            once_sent(groups)
        await asyncio.wait([fault.missed for fault in faults], timeout=_DELIVERY_SECS)
        return Reply(hits=[Hit(**dict(each.event), missed=each.why_missed()) for each in faults])

    def _checked_groups(self, request: Inject) -> list[int]:
        if request.kind == "lighthouse":
            if self._state.plan.external_lighthouse:
                raise UsageError("the lighthouse is not this run's own, so it cannot be killed")
            return [ev.LIGHTHOUSE]
        if not request.groups:
            raise UsageError("no group to hit")
        for group in request.groups:
            require_group(group, self._state.replica_count)
        if (request.node or 0) >= (nodes := self._state.plan.nodes):
            raise UsageError(f"there is no node {request.node}; a group has {nodes}")
        return sorted(set(request.groups))

    def _reason_to_wait(self, request: Inject, groups: list[int]) -> str | None:
        if self._state.ending or self._state.finished or self._state.stopping:
            return "the run is ending"
        for number in groups:
            group = self._state.groups[number]
            if request.kind == "cancel":
                if not (group.launch and group.launch.jobs[0].id):
                    return f"group {number} has no job"
            elif not (group.attempt and group.attempt.running and group.attempt.address):
                return f"{ev.group_label(number)} is not running"
        doomed = {f.event.group for f in self._active.values() if FAULTS[f.event.kind].fatal}
        if already := doomed.intersection(groups):
            return f"group {already.pop()} has not yet gone down from the last fault"
        if not FAULTS[request.kind].fatal or request.allow_last_holder:
            return None
        # A group that is already hit may not have shown it yet.
        shaken = {*groups, *(fault.event.group for fault in self._active.values())}
        holders = {group.number for group in self._state.holders()}
        if holders & set(groups) and holders <= shaken:
            return "that would take the last group that holds the state"
        return None

    def _record(self, request: Inject, number: int, now: float) -> _Active:
        group, traits = self._state.groups[number], FAULTS[request.kind]
        attempt = group.attempt if group.attempt and group.attempt.running else None
        node, rank = self._aim(request, number)
        event = ev.FaultInjected(
            at=now,
            fault=self._state.fault_count,
            kind=request.kind,
            group=number,
            attempt=attempt.number if attempt else None,
            node=node,
            rank=rank,
            secs=traits.secs and (request.secs or traits.secs),
            during=request.during,
        )
        self._journal.record(event)
        fault = self._active[event.fault] = _Active(event)
        return fault

    def _aim(self, request: Inject, group: int) -> tuple[int | None, int | None]:
        """The node and the rank."""
        hits, nodes = FAULTS[request.kind].hits, self._state.plan.nodes
        if hits == "job":
            return None, None
        if hits in ("relay", "control"):
            return 0, None
        launch = self._state.groups[group].launch
        workers = launch.workers_per_node if launch else 1
        if request.rank is not None:
            if request.rank >= nodes * workers:
                raise UsageError(f"there is no rank {request.rank}; a group has {nodes * workers}")
            rank = request.rank
        elif request.node is not None:
            rank = request.node * workers + int(request.draw * workers)
        else:
            rank = int(request.draw * nodes * workers)
        return rank // workers, rank if hits == "rank" else None

    async def _deliver(self, fault: _Active) -> None:
        event = fault.event
        assert event.group is not None
        launch = self._state.groups[event.group].launch
        if launch is None:
            self._journal.record(ev.FaultMissed(fault=event.fault, reason="its job was gone"))
        elif event.kind == "cancel":
            try:
                await self._launcher.cancel(launch)
                self._journal.record(ev.FaultDelivered(fault=event.fault))
            except UnreachableError as error:
                self._journal.record(ev.FaultMissed(fault=event.fault, reason=str(error)))
            if event.attempt is None:
                self._active.pop(event.fault, None)
        else:
            order = Fault(**event.model_dump(include={"fault", "kind", "attempt", "rank", "secs"}))
            nodes = list(launch.hosts) if event.node is None else [event.node]
            if not [n for n in nodes if self._hub.send_to((event.group, launch.number, n), order)]:
                reason = "its agent was not connected"
                self._journal.record(ev.FaultMissed(fault=event.fault, reason=reason))

    def _kill_runner(self) -> Reply:
        if not self._supervised:
            raise UsageError("nothing would bring this runner back; start the run with --detach")
        number = self._state.fault_count
        self._journal.record(ev.FaultInjected(fault=number, kind="runner"))
        self._journal.record(ev.FaultDelivered(fault=number))
        # After a moment, so that the reply gets out.
        asyncio.get_running_loop().call_later(0.05, os.kill, os.getpid(), signal.SIGKILL)
        return Reply(hits=[Hit(kind="runner", group=None)])

    def _rank_to_hold(self, request: Inject, group: int) -> int:
        (node, rank), launch = self._aim(request, group), self._state.groups[group].launch
        return (node or 0) * (launch.workers_per_node if launch else 1) if rank is None else rank

    def _note_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.FaultDelivered | ev.FaultMissed):
            fault = self._active.get(event.fault)
            if fault and not fault.missed.done():
                fault.missed.set_result(event.reason if isinstance(event, ev.FaultMissed) else None)
                fault.over_at = event.at + (fault.event.secs or 0)
            if isinstance(event, ev.FaultMissed):
                self._active.pop(event.fault, None)
        elif isinstance(event, ev.AttemptEnded):
            for fault in self._faults_at(event):
                del self._active[fault.event.fault]
                if not fault.missed.done() and FAULTS[fault.event.kind].in_process:
                    reason = "the attempt ended before the fault could strike"
                    self._journal.record(ev.FaultMissed(fault=fault.event.fault, reason=reason))

    def _note_round(self, report: Round) -> None:
        for fault in self._faults_at(report):
            kind = fault.event.kind
            survivable = not FAULTS[kind].fatal or FAULTS[kind].may_pass
            if fault.round_began_after and report.committed and survivable:
                del self._active[fault.event.fault]
                self._journal.record(ev.FaultSurvived(at=report.at, fault=fault.event.fault))
            fault.round_began_after = fault.over_at is not None and report.at >= fault.over_at

    def _faults_at(self, where: ev.AttemptEvent) -> list[_Active]:
        target = (where.group, where.attempt)
        return [f for f in self._active.values() if (f.event.group, f.event.attempt) == target]


def _moment_of(request: Inject) -> str:
    step = f"step {request.at_step}" if request.at_step else None
    return " in ".join(filter(None, [request.during and f"`{request.during}`", step]))
