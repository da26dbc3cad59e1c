"""What the runner knows. All of it follows from the history, so a resumed runner knows the same."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ftjobs.control.attempts import Attempt
from ftjobs.control.launches import Job, Launch, Role
from ftjobs.control.saves import Saves, Stopping
from ftjobs.control.so_far import SoFar
from ftjobs.control.verification import Verification
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Vitals
from ftjobs.model.causes import CAUSES, Reason
from ftjobs.model.lifecycle import Phase
from ftjobs.model.urls import lighthouse_url

AVOID_HOST_SECS = 600

# What one node says of its ranks, with the attempt that they belong to.
Sighting = tuple[Attempt, Vitals]


@dataclass
class Group:
    """A replica group. The lighthouse and the pool of spares get their jobs in the same way."""

    number: int
    # Those that are not yet both retired and gone, oldest first.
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
    # The times in a row that its state differed, with few steps of agreement in between.
    differences: list[ev.StateDiffered] = field(default_factory=list)
    # By node, when it was last swapped for being slow.
    swapped_for_speed: dict[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.role = Role.of(self.number)

    @property
    def launch(self) -> Launch | None:
        """The launch in use."""
        return next((launch for launch in self.launches if launch.retired is None), None)

    @property
    def successor(self) -> Launch | None:
        """A later launch that waits to take over."""
        later = [each for each in self.launches if not each.retired][1:]
        return later[0] if later else None

    @property
    def live_attempt(self) -> Attempt | None:
        return self.attempt if self.attempt and self.attempt.phase is not Phase.ENDED else None

    @property
    def holds_state(self) -> bool:
        attempt = self.attempt
        return attempt is not None and attempt.holds and attempt.stop is None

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
    plan: ev.RunCreated
    replica_count: int
    # Of ftjobs, in the latest runner.
    release: str
    groups: dict[int, Group] = field(default_factory=dict)
    pool: Group = field(default_factory=lambda: Group(ev.SPARES))
    generation: int = 0
    step: int = 0
    step_at: float = 0.0
    # The highest step ever. Progress means passing it, so a crash loop cannot hide in rollbacks.
    high_water: int = 0
    quorum_id: int = -1
    members: ev.GroupRanges = field(default_factory=list)
    longest_recent_gap: Gap = Gap()
    left_behind_at: float = 0.0
    # How long the latest heal took to fetch.
    heal_secs: float = 0.0
    failed_rounds: FailedRounds = field(default_factory=FailedRounds)
    failures: int = 0
    rollbacks: int = 0
    gathered: bool = False
    rolling_back: bool = False
    # When the first group offered a step, since the latest commit or the start of a rollback.
    first_offer_at: float | None = None
    # Group to its latest dead attempt, and since when.
    dead: dict[int, tuple[int, float]] = field(default_factory=dict)
    # Host to the time at which it was found bad.
    bad_hosts: dict[str, float] = field(default_factory=dict)
    checks: dict[ev.Check, CheckRecord] = field(default_factory=dict)
    verification: Verification = field(default_factory=Verification)
    # What the script has shown of itself. `counted_loops` has the signatures that it began with.
    uses_torchft: bool = False
    lacks_torchft: bool = False
    uses_group_count: bool = False
    counted_loops: set[int] = field(default_factory=set)
    # The number of groups has changed, and no restart has been tried for that.
    has_new_count: bool = False
    fault_count: int = 0
    restart: Restart | None = None
    # The latest snapshot that every group has trained with.
    snapshot: int = 0
    # The latest digest of each of the user's files, and the last time that one had changed.
    code: dict[str, str] = field(default_factory=dict)
    code_change: tuple[ev.CodeSeen, float] | None = None
    # What `ftjobs set` has changed. `plan.recovery` has it too.
    changed_recovery: dict[str, Any] = field(default_factory=dict)
    last_log_tail: str = ""
    so_far: SoFar = field(default_factory=SoFar, compare=False)
    last_event_at: float = 0.0
    # Groups whose script has exited with 0, and the run's step and the time when it did. While
    # there is one, training is taken to be over.
    finished: dict[int, tuple[int, float]] = field(default_factory=dict)
    uses_the_loop: bool = False
    # The step at which the group that saves the model, or a finale, ran the script to its end.
    end_run_at: int | None = None
    # The latest finale, and how many have failed by the script's fault.
    finale: Attempt | None = None
    failed_finales: int = 0
    saves: Saves = field(default_factory=Saves)
    stop_requests: int = 0
    stopping: Stopping | None = None
    stop_refused: str | None = None
    ending: ev.RunEnding | None = None
    grace_over: bool = False
    killing: bool = False
    ended: bool = False

    @classmethod
    def new(cls, plan: ev.RunCreated) -> RunState:
        state = cls(plan, plan.replica_count, plan.release)
        state.saves.doubts_checkpoints = bool(plan.doubts_checkpoints)
        state.counted_loops = set(plan.counted_loops or ())
        first = 0 if plan.external_lighthouse else ev.LIGHTHOUSE
        state.groups = {number: Group(number) for number in range(first, plan.replica_count)}
        return state

    @property
    def chooses_a_step(self) -> bool:
        """Whether the step to start or to go on from is still open."""
        return self.rolling_back or not self.gathered

    @property
    def is_paused(self) -> bool:
        """No step may begin while the state is written in the foreground, or past the end."""
        is_saving = any(g.attempt.is_saving for g in self.holders() if g.attempt)
        return bool(self.stopping) or is_saving or self.would_overtrain

    @property
    def would_overtrain(self) -> bool:
        """A script with a true count has ended, and all who may go on have a false one."""
        attempts = [group.attempt for group in self.groups.values() if group.attempt]
        if not any(each.false_count and each.end_step is None for each in attempts):
            return False
        true = [each for each in attempts if each.holds and not each.false_count]
        sound = [each for each in true if not each.stop or each.stop.cause == "completed"]
        return bool(sound) and all((each.end_step or 0) >= self.step > 0 for each in sound)

    @property
    def who_saves(self) -> str:
        return "the leader" if self.uses_the_loop else "group 0"

    @property
    def has_run_its_end(self) -> bool:
        return self.end_run_at is not None and self.end_run_at >= self.step

    def nodes_of(self, group: int) -> int:
        return self.plan.nodes if Role.of(group) is Role.TRAINER else 1

    def has_owner(self, number: int) -> bool:
        return number in self.groups or number == ev.SPARES

    def owner(self, number: int) -> Group:
        """The group, or the pool, that launches with this group number belong to."""
        return self.pool if number == ev.SPARES else self.groups[number]

    def is_wanted(self, group: Group) -> bool:
        return group.number < self.replica_count and group.abandoned is None

    def trainers(self) -> list[Group]:
        """The replica groups that should be running."""
        return [g for g in self.groups.values() if g.role is Role.TRAINER and self.is_wanted(g)]

    def holders(self) -> list[Group]:
        return [group for group in self.groups.values() if group.holds_state]

    def last_holder_is_leaving(self) -> bool:
        """It was asked to stop, and may yet end its step and save it."""
        attempts = (group.live_attempt for group in self.groups.values())
        leaves = (a and a.holds and a.stop and not CAUSES[a.stop.cause].fatal for a in attempts)
        return any(leaves) and not self.holders()

    def running_attempts(self) -> dict[int, Attempt]:
        """By group. The lighthouse's is among them."""
        return {n: a for n, g in self.groups.items() if (a := g.attempt) and a.running}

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

    def can_lose_a_node(self, launch: Launch) -> bool:
        """Whether it could outlive one of its nodes. Until all have started, it cannot."""
        has_started = not launch.lacks_agents or bool(launch.stand_ins)
        return self.plan.spare_nodes > 0 and launch.role is Role.TRAINER and has_started

    def avoided_hosts(self, now: float) -> set[str]:
        return {host for host, at in self.bad_hosts.items() if now - at < AVOID_HOST_SECS}

    def idle_spares(self) -> list[Launch]:
        return [each for each in self.pool.launches if not (each.serves or each.retired)]

    def ready_spares(self) -> list[Launch]:
        return [each for each in self.idle_spares() if each.is_ready]

    def served_by(self, spare: Launch) -> Launch | None:
        """The launch that the spare stands in for a node of, while it does."""
        if spare.serves is None:
            return None
        group, number, node = spare.serves
        launch = self.find_launch(group, number)
        return launch if launch and launch.slots[node].job is spare.job else None

    def jobs_of(self, group: Group) -> Iterator[Job]:
        """Those that have not ended: its own, and the spares that it took."""
        taken = (s for s in self.pool.launches if s.serves and s.serves[0] == group.number)
        return (each.job for each in (*group.launches, *taken) if not each.job.gone)

    def guests_in(self, launch: Launch) -> list[Launch]:
        lighthouses = self.groups[ev.LIGHTHOUSE].launches if ev.LIGHTHOUSE in self.groups else []
        return [each for each in lighthouses if each.job.inside == launch.key]

    def hears_every_attempt(self) -> bool:
        return all(each.launch.is_ready for each in self.running_attempts().values())

    def lighthouse(self) -> tuple[str | None, int]:
        """Its URL while it is up, and its generation."""
        if self.plan.external_lighthouse:
            return self.plan.external_lighthouse, 0
        attempt = self.groups[ev.LIGHTHOUSE].attempt
        if attempt is None:
            return None, 0
        address = attempt.running and attempt.address
        return (lighthouse_url(address) if address else None), attempt.number
