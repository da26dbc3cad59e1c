"""What the runner knows. All of it follows from the history, so a resumed runner knows the same."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ftjobs.model.agent_messages import AgentKey
from ftjobs.model.causes import Cause
from ftjobs.model.events import (
    LIGHTHOUSE,
    SPARES,
    BadGradients,
    Check,
    CodeSeen,
    GroupRanges,
    LeftBehind,
    NodeChecked,
    RunCreated,
    RunEnding,
    Straggling,
)

_LAG_MEMORY_STEPS = 20
AVOID_HOST_SECS = 600


@dataclass(frozen=True)
class Reason:
    cause: Cause
    detail: str
    at: float
    rank: int | None = None


@dataclass
class Launch:
    """A job, and its nodes. A spare can stand in for any one, and is then known as that node."""

    group: int
    number: int
    requested_at: float
    exclude: list[str]
    # The group and launch whose job it runs in, if it is a guest.
    inside: tuple[int, int] | None = None
    # The launch before it got no job while it excluded hosts, so this one excludes none.
    starved: bool = False
    job_id: str | None = None
    # The job may exist although no id is known, so it must be looked up, and never sent again.
    unconfirmed: bool = False
    # Its job had to be looked up, so there is no record of which hosts it was told to exclude.
    looked_up: bool = False
    running_since: float | None = None
    waiting_reason: str = ""
    expires_at: float | None = None
    time_limit_secs: float | None = None
    hosts: dict[int, str] = field(default_factory=dict)
    # Where each node's agent answers probes.
    addresses: dict[int, str] = field(default_factory=dict)
    workers_per_node: int = 1
    # Nodes whose agent the current runner can hear, and when that last changed.
    connected: set[int] = field(default_factory=set)
    contact_changed_at: float = 0.0
    lost: set[int] = field(default_factory=set)
    # The first sign that the launch is unusable, and the host that gave it.
    trouble: Reason | None = None
    suspect_host: str | None = None
    # The same for single nodes, where a spare could take their place.
    node_troubles: dict[int, tuple[Reason, str | None]] = field(default_factory=dict)
    # Health checks that failed, until the policy has judged them.
    unfit: dict[int, NodeChecked] = field(default_factory=dict)
    # Nodes that were dropped and wait for a spare, and those that have one.
    vacant: dict[int, Reason] = field(default_factory=dict)
    stand_ins: dict[int, Launch] = field(default_factory=dict)
    # Every node is a spare by now, so its own job can go.
    emptied: Reason | None = None
    # For a spare, the node that it stands in for.
    serves: AgentKey | None = None
    retired: Reason | None = None
    # Its own job has ended.
    gone: bool = False
    # For each attempt in a row that failed here without progress, the node that failed first.
    failures: list[int | None] = field(default_factory=list)
    # The current failure has been counted, so further signs of it are not.
    charged: bool = False

    @property
    def may_exclude_hosts(self) -> bool:
        return bool(self.exclude) or (self.looked_up and not self.starved)

    @property
    def released(self) -> Reason | None:
        """Why its own job is no longer wanted."""
        return self.emptied or self.retired

    @property
    def was_signalled(self) -> bool:
        return self.released is not None and self.released.cause == "terminated"

    @property
    def user(self) -> int:
        """The group that its job runs for."""
        return self.serves[0] if self.serves else self.group

    @property
    def jobs(self) -> list[Launch]:
        """The launches whose jobs its nodes are in."""
        return [*([] if self.emptied else [self]), *self.stand_ins.values()]

    @property
    def all_jobs_gone(self) -> bool:
        return self.gone and all(spare.gone for spare in self.stand_ins.values())

    @property
    def first_to_expire(self) -> Launch:
        if not self.stand_ins:  # the policy asks this of every launch at every turn
            return self
        return min(self.jobs, key=lambda each: each.expires_at or math.inf)

    def spare_at(self, node: int) -> int | None:
        return self.stand_ins[node].number if node in self.stand_ins else None

    def expects(self, node: int, spare: int | None, address: str | None) -> bool:
        """Two agents can claim one node: a spare and the node that it replaced, or those of two
        jobs that got one name because the history had lost the first."""
        return self.spare_at(node) == spare and self.addresses.get(node, address) == address

    def host_of(self, rank: int) -> str | None:
        return self.hosts.get(rank // self.workers_per_node)


@dataclass
class Attempt:
    number: int
    launch: Launch
    started_at: float
    high_water_at_start: int
    rollbacks_at_start: int
    snapshot: int = 0
    address: str | None = None
    # The step at which it asks for a quorum, while that is its first or is behind the run.
    offer: int | None = None
    has_asked: bool = False
    joined: bool = False
    healing: bool = False
    heal_started_at: float | None = None
    # It has received the state in its latest heal, whether or not a commit followed.
    fetched: bool = False
    # The file that it loaded as it started, if that was written during this run.
    checkpoint: str | None = None
    # Heals begun since its last commit, and since any attempt was last stopped.
    heals: int = 0
    # Why its rounds fail, while it has no state.
    error: str = ""
    committed: bool = False
    first_step: int = 0
    holds: bool = False
    # The last step that it took part in, once the others have committed one without it.
    last_step: int = 0
    # The script's own minimum of groups for a step.
    min_groups: int = 1
    lost_guarantees: list[str] = field(default_factory=list)
    # The latest time that it was left behind, and whether it has yet to come back from that.
    left_behind: LeftBehind | None = None
    is_away: bool = False
    # Times in a row that it was left behind soon after a return, and the step of its last return.
    lags: int = 0
    back_at_step: int = 0
    # The latest few rounds in which it gave gradients that were not finite.
    poisonings: list[BadGradients] = field(default_factory=list)
    straggling: Straggling | None = None
    trouble: Reason | None = None
    suspect_node: int | None = None
    stopping: Reason | None = None
    exited: set[int] = field(default_factory=set)
    completed: set[int] = field(default_factory=set)
    ended: bool = False

    @property
    def running(self) -> bool:
        return self.stopping is None

    def recent_lags(self, step: int) -> int:
        return self.lags if step - self.back_at_step < _LAG_MEMORY_STEPS else 0


@dataclass
class Group:
    number: int
    # Jobs that are not yet both retired and gone, oldest first.
    launches: list[Launch] = field(default_factory=list)
    launch_count: int = 0
    attempt: Attempt | None = None
    attempt_count: int = 0
    # Why the group is down, until its next attempt starts.
    setback: Reason | None = None
    # Failures in a row with no progress. `setbacks` counts all of them and sets the backoff.
    # `strikes` counts those blamed on the script, and spends the budget.
    setbacks: int = 0
    strikes: int = 0
    # Its latest failure was the run's Nth. That number is compared with max_restarts.
    failure_number: int = 0
    # Its agents were signalled, and that has not been counted as a cancellation.
    was_signalled: bool = False
    # Why the scheduler will never take its job.
    rejection: str | None = None
    starved: bool = False
    abandoned: str | None = None
    log_tail: str = ""
    # The snapshot that it last trained with after a restart. None means the run's.
    snapshot: int | None = None
    # By node, when it was last swapped for being slow.
    swapped_for_speed: dict[int, float] = field(default_factory=dict)

    @property
    def launch(self) -> Launch | None:
        """The launch in use."""
        for launch in self.launches:
            if launch.retired is None:
                return launch
        return None

    @property
    def successor(self) -> Launch | None:
        """A later launch that waits to take over."""
        if len(self.launches) < 2:
            return None
        return next(iter([each for each in self.launches if not each.retired][1:]), None)

    @property
    def live_attempt(self) -> Attempt | None:
        return self.attempt if self.attempt and not self.attempt.ended else None

    @property
    def holds_state(self) -> bool:
        attempt = self.attempt
        return attempt is not None and attempt.holds and attempt.stopping is None

    def has_attempt_in(self, launch: Launch) -> bool:
        return self.live_attempt is not None and self.live_attempt.launch is launch

    def find_launch(self, number: int) -> Launch | None:
        return next((launch for launch in self.launches if launch.number == number), None)


@dataclass
class Restart:
    """One `ftjobs restart`. It is the turn of the first group that is left."""

    number: int
    groups_left: list[int]
    snapshot: int | None
    # When the turn came, or began.
    since: float
    # Once the turn has begun, the number of the group's first new attempt.
    first_attempt: int | None = None
    error: str | None = None

    @property
    def is_over(self) -> bool:
        return not self.groups_left or self.error is not None


@dataclass
class FailedRounds:
    """Rounds that failed since the last commit."""

    # How many in a row had no fault behind them, and when the first of those ended.
    rounds: int = 0
    since: float = 0.0
    # From the first few groups that had an error. The first is the likeliest culprit, because
    # the others fail only once it has closed its connections.
    errors: dict[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Gap:
    """The time between two commits of one quorum, the second of which was `step`."""

    secs: float = 0.0
    step: int = 0
    at: float = 0.0


@dataclass
class CheckRecord:
    """What tells a broken health check from a bad node."""

    hosts: set[str] = field(default_factory=set)
    passed_at: float | None = None
    # Since then: where it has failed, and why it is not believed.
    failed_on: set[str] = field(default_factory=set)
    overruled: str | None = None


@dataclass
class RunState:
    plan: RunCreated
    replica_count: int
    # Of ftjobs, in the latest runner.
    release: str
    groups: dict[int, Group] = field(default_factory=dict)
    pool: Group = field(default_factory=lambda: Group(SPARES))
    generation: int = 0
    step: int = 0
    step_at: float = 0.0
    # The highest step ever. Progress means passing it, so a crash loop cannot hide in rollbacks.
    high_water: int = 0
    quorum_id: int = -1
    members: GroupRanges = field(default_factory=list)
    longest_recent_gap: Gap = Gap()
    left_behind_at: float = 0.0
    # How long the latest heal took to fetch.
    heal_secs: float = 0.0
    failed_rounds: FailedRounds = field(default_factory=FailedRounds)
    failures: int = 0
    rollbacks: int = 0
    gathered: bool = False
    rolling_back: bool = False
    # When the first group asked for a quorum, at the run's start or in the current rollback.
    first_offer_at: float | None = None
    # Group to its latest dead attempt, and since when.
    dead: dict[int, tuple[int, float]] = field(default_factory=dict)
    # Host to the time at which it was found bad.
    bad_hosts: dict[str, float] = field(default_factory=dict)
    checks: dict[Check, CheckRecord] = field(default_factory=dict)
    diverged: set[tuple[int, str]] = field(default_factory=set)
    fault_count: int = 0
    restart: Restart | None = None
    # The latest snapshot that every group has trained with.
    snapshot: int = 0
    # The latest digest of each of the user's files, and the last time that one had changed.
    code: dict[str, str] = field(default_factory=dict)
    code_change: tuple[CodeSeen, float] | None = None
    # What `ftjobs set` has changed. `plan.recovery` has it too.
    changed_recovery: dict[str, Any] = field(default_factory=dict)
    last_log_tail: str = ""
    last_event_at: float = 0.0
    # Groups whose script has exited with 0, and the run's step and the time when it did. While
    # there is one, training is taken to be over.
    finished: dict[int, tuple[int, float]] = field(default_factory=dict)
    ending: RunEnding | None = None
    grace_over: bool = False
    killing: bool = False
    ended: bool = False

    @classmethod
    def new(cls, plan: RunCreated) -> RunState:
        state = cls(plan, plan.replica_count, plan.release)
        first = 0 if plan.external_lighthouse else LIGHTHOUSE
        state.groups = {number: Group(number) for number in range(first, plan.replica_count)}
        return state

    def nodes_of(self, group: int) -> int:
        return self.plan.nodes if group >= 0 else 1

    def has_owner(self, number: int) -> bool:
        return number in self.groups or number == SPARES

    def owner(self, number: int) -> Group:
        """The group, or the pool, that launches with this group number belong to."""
        return self.pool if number == SPARES else self.groups[number]

    def is_wanted(self, group: Group) -> bool:
        return group.number < self.replica_count and group.abandoned is None

    def trainers(self) -> list[Group]:
        """The replica groups that should be running."""
        return [g for g in self.groups.values() if g.number != LIGHTHOUSE and self.is_wanted(g)]

    def holders(self) -> list[Group]:
        return [group for group in self.groups.values() if group.holds_state]

    def can_spare(self, group: Group) -> bool:
        """Whether the others hold the state, and as many of them as can be are training."""
        others = [each for each in self.trainers() if each is not group]
        holding = sum(each.holds_state for each in others)
        return holding > 0 and holding >= min(self.plan.min_replicas, len(others))

    def snapshot_of(self, group: Group) -> int:
        """The one for its next attempt. Only the group whose turn it is gets unproven code."""
        restart = self.restart
        has_turn = restart and not restart.is_over and restart.groups_left[0] == group.number
        if restart and has_turn and restart.first_attempt is not None and restart.snapshot:
            return restart.snapshot
        return self.snapshot if group.snapshot is None else group.snapshot

    def launches(self) -> Iterator[Launch]:
        for group in self.groups.values():
            yield from group.launches
        yield from self.pool.launches

    def find_launch(self, group: int, number: int) -> Launch | None:
        return self.owner(group).find_launch(number) if self.has_owner(group) else None

    def is_ready(self, launch: Launch) -> bool:
        is_whole = not (launch.vacant or launch.unfit)
        return is_whole and len(launch.connected) == self.nodes_of(launch.group)

    def can_lose_a_node(self, launch: Launch) -> bool:
        """Whether it could outlive one of its nodes. Until all have started, it cannot."""
        has_started = len(launch.hosts) == self.plan.nodes or bool(launch.stand_ins)
        return self.plan.spare_nodes > 0 and launch.group >= 0 and has_started

    def avoided_hosts(self, now: float) -> set[str]:
        return {host for host, at in self.bad_hosts.items() if now - at < AVOID_HOST_SECS}

    def idle_spares(self) -> list[Launch]:
        return [each for each in self.pool.launches if not (each.serves or each.retired)]

    def ready_spares(self) -> list[Launch]:
        return [each for each in self.idle_spares() if self.is_ready(each)]

    def served_by(self, spare: Launch) -> Launch | None:
        """The launch that the spare stands in for a node of, while it does."""
        if spare.serves is None:
            return None
        group, number, node = spare.serves
        launch = self.find_launch(group, number)
        return launch if launch and launch.stand_ins.get(node) is spare else None

    def jobs_of(self, group: Group) -> Iterator[Launch]:
        """Those that have not ended: its own, and the spares that it took."""
        taken = (each for each in self.pool.launches if each.user == group.number)
        return (each for each in (*group.launches, *taken) if not each.gone)

    def hears_every_attempt(self) -> bool:
        attempts = (group.live_attempt for group in self.groups.values())
        return all(self.is_ready(each.launch) for each in attempts if each and each.running)

    def lighthouse(self) -> tuple[str | None, int]:
        """Its URL while it is up, and its generation."""
        if self.plan.external_lighthouse:
            return self.plan.external_lighthouse, 0
        attempt = self.groups[LIGHTHOUSE].attempt
        if attempt is None:
            return None, 0
        is_up = attempt.address and attempt.running
        return (f"http://{attempt.address}" if is_up else None), attempt.number
