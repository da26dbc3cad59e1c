"""What the spare nodes cost, and what they saved."""

from dataclasses import dataclass

from ftjobs.model import events as ev
from ftjobs.model.causes import Cause
from ftjobs.report.model import Spares, Swap


@dataclass
class _Spare:
    requested_at: float
    started_at: float | None = None
    # When it was taken, or given back.
    done_at: float | None = None


class Pool:
    def __init__(self, header: ev.RunCreated) -> None:
        self._header = header
        self._spares: dict[int, _Spare] = {}
        self._hosts: dict[tuple[int, int, int], str | None] = {}
        self._drops: dict[tuple[int, int, int], ev.NodeDropped] = {}
        # Why each group last gave up a whole job.
        self._lost_for: dict[int, Cause] = {}
        # Each with the time from which a refill was wanted.
        self._swaps: list[tuple[float, Swap]] = []

    def add(self, event: ev.LaunchEvent) -> None:
        if not self._header.spare_nodes:
            return
        if event.group == ev.SPARES:
            spare = self._spares.setdefault(event.launch, _Spare(event.at))
            if isinstance(event, ev.AgentConnected) or getattr(event, "running", False):
                spare.started_at = spare.started_at or event.at
            elif isinstance(event, ev.LaunchRetired | ev.JobEnded):
                spare.done_at = spare.done_at or event.at
        elif isinstance(event, ev.AgentConnected):
            self._hosts[event.group, event.launch, event.node] = event.host
        elif isinstance(event, ev.LaunchRetired):
            self._lost_for[event.group] = event.cause
        elif isinstance(event, ev.NodeDropped):
            self._drops[event.group, event.launch, event.node] = event
        elif isinstance(event, ev.SpareTaken):
            self._take(event)

    def describe(self, last_at: float) -> Spares | None:
        if not self._header.spare_nodes:
            return None
        spares = self._spares.values()
        saved: dict[tuple[float, int], float] = {}
        for at, swap in self._swaps:
            swap.refill_secs = round(self._refill_secs(at, last_at), 3)
            # A group that had to wait for its spare was in the queue all the same.
            saved[swap.at_secs, swap.group] = max(0, swap.refill_secs - swap.waited_secs)
        idle = sum(max(0, (e.done_at or last_at) - e.started_at) for e in spares if e.started_at)
        return Spares(
            wanted=self._header.spare_nodes,
            idle_node_secs=round(idle, 3),
            saved_node_secs=round(sum(saved.values()) * self._header.nodes, 3),
            swaps=[swap for _, swap in self._swaps],
        )

    def _take(self, event: ev.SpareTaken) -> None:
        spare = self._spares.setdefault(event.spare, _Spare(event.at))
        spare.done_at = event.at
        drop = self._drops.pop(key := (event.group, event.launch, event.node), None)
        swap = Swap(
            at_secs=round(event.at - self._header.at, 3),
            group=event.group,
            node=event.node,
            host=self._hosts.get(key),
            spare_host=event.host,
            cause=drop.cause if drop else self._lost_for.get(event.group, "requeued"),
            waited_secs=round(max(0, (spare.started_at or 0) - (drop or event).at), 3),
            refill_secs=0,
        )
        self._swaps.append(((drop or event).at, swap))
        self._hosts[key] = event.host

    def _refill_secs(self, wanted_at: float, last_at: float) -> float:
        """From the next request until any later spare started, since a job may be queued again."""
        later = [spare for spare in self._spares.values() if spare.requested_at >= wanted_at]
        if not later:
            return 0
        queued_until = max(spare.done_at or last_at for spare in later)
        return min(spare.started_at or queued_until for spare in later) - later[0].requested_at
