"""Where attempts run: a scheduler's jobs give slots, and a launch has a slot for each node."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field
from typing import Any

from ftjobs.model.agent_messages import AgentKey
from ftjobs.model.causes import Reason
from ftjobs.model.events import LIGHTHOUSE, SPARES, NodeChecked


class Role(enum.Enum):
    TRAINER = enum.auto()
    LIGHTHOUSE = enum.auto()
    SPARE = enum.auto()

    @staticmethod
    def of(group: int) -> Role:
        """Histories and job names tell the roles apart by the group's number."""
        return {LIGHTHOUSE: Role.LIGHTHOUSE, SPARES: Role.SPARE}.get(group, Role.TRAINER)


@dataclass
class Job:
    """What was asked of the scheduler for one launch, and what it has answered."""

    group: int
    number: int
    requested_at: float
    exclude: list[str]
    # A guest is never submitted. It runs inside the job of this group and launch.
    inside: tuple[int, int] | None = None
    # The job before it never started while it excluded hosts, so this one excludes none.
    starved: bool = False
    id: str | None = None
    # It may exist although no id is known, so it must be looked up, and never sent again.
    unconfirmed: bool = False
    # It had to be looked up, so there is no record of which hosts it was told to exclude.
    looked_up: bool = False
    running_since: float | None = None
    waiting_reason: str = ""
    expires_at: float | None = None
    time_limit_secs: float | None = None
    # Why it is no longer wanted: its launch is retired, or spares have taken all of its slots.
    released: Reason | None = None
    gone: bool = False

    @property
    def is_known_to_wait(self) -> bool:
        """The scheduler has told the current runner why it has not started."""
        return self.running_since is None and bool(self.waiting_reason)

    @property
    def may_exclude_hosts(self) -> bool:
        return bool(self.exclude) or (self.looked_up and not self.starved)

    @property
    def was_signalled(self) -> bool:
        return self.released is not None and self.released.cause == "terminated"


@dataclass
class Slot:
    """One node of a job, and the agent on it."""

    job: Job
    host: str | None = None
    # Where the agent answers probes.
    address: str | None = None
    # The current runner can hear the agent.
    connected: bool = False
    lost: bool = False
    # The first sign that it is unusable, and a failed health check, until the policy judges them.
    trouble: Reason | None = None
    unfit: NodeChecked | None = None
    # Why it was given up. A spare's slot is to take its place.
    dropped: Reason | None = None


@dataclass
class Launch:
    """The slots that a group's attempts run on, by node. At first all are those of its own job."""

    group: int
    number: int
    role: Role
    job: Job
    slots: list[Slot]
    workers_per_node: int = 1
    # When the runner last began or ceased to hear one of its agents.
    contact_changed_at: float = 0.0
    # The first sign that it is unusable as a whole.
    trouble: Reason | None = None
    retired: Reason | None = None
    # For a spare that was taken, the node that it stands in for.
    serves: AgentKey | None = None
    # For each attempt in a row that failed here without progress, the node that failed first.
    failures: list[int | None] = field(default_factory=list)
    # The current failure has been counted, so further signs of it are not.
    charged: bool = False

    @classmethod
    def in_job(cls, job: Job, nodes: int) -> Launch:
        slots = [Slot(job) for _ in range(nodes)]
        return cls(job.group, job.number, Role.of(job.group), job, slots)

    @property
    def key(self) -> tuple[int, int]:
        return self.group, self.number

    @property
    def whose(self) -> dict[str, Any]:
        """The fields by which an event names it."""
        return {"group": self.group, "launch": self.number}

    @property
    def jobs(self) -> list[Job]:
        """Those that its slots are in. Its own comes first."""
        spares = [slot.job for slot in self.slots if slot.job is not self.job]
        return spares if len(spares) == len(self.slots) else [self.job, *spares]

    @property
    def hosts(self) -> dict[int, str]:
        """By node, for the agents that have been heard of."""
        return {node: slot.host for node, slot in enumerate(self.slots) if slot.host is not None}

    @property
    def vacant(self) -> dict[int, Reason]:
        return {node: slot.dropped for node, slot in enumerate(self.slots) if slot.dropped}

    @property
    def stand_ins(self) -> dict[int, int]:
        """By node, the number of the spare that has taken its place."""
        return {n: slot.job.number for n, slot in enumerate(self.slots) if slot.job is not self.job}

    @property
    def is_ready(self) -> bool:
        return all(slot.connected and not (slot.dropped or slot.unfit) for slot in self.slots)

    @property
    def lacks_agents(self) -> bool:
        return any(slot.host is None for slot in self.slots)

    @property
    def all_jobs_gone(self) -> bool:
        return self.job.gone and all(slot.job.gone for slot in self.slots)

    @property
    def first_to_expire(self) -> Job:
        return min((slot.job for slot in self.slots), key=lambda job: job.expires_at or math.inf)

    def expects(self, node: int, spare: int | None, address: str | None) -> bool:
        """Two agents can claim one node: a spare and the node that it replaced, or those of two
        jobs that got one name because the history had lost the first."""
        is_its_job = 0 <= node < len(self.slots) and self.stand_ins.get(node) == spare
        return is_its_job and self.slots[node].address in (None, address)

    def host_of(self, rank: int) -> str | None:
        return self.hosts.get(rank // self.workers_per_node)
