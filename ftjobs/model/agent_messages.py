"""The stream between an agent and the runner.

The runner says what should be, not what to do next. An order can therefore be sent twice, or by a
resumed runner, and the agent just converges on it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from ftjobs.model import events
from ftjobs.model.bases import Model, Tagged
from ftjobs.model.config import Recovery
from ftjobs.model.worker_messages import Regroup

# A floor above every step: relays ask for no quorum while groups gather or a rollback is decided.
HOLD = 1 << 62
_FAILURE_GRACE_SECS = 5

# Group, launch, node
AgentKey = tuple[int, int, int]


class Round(events.AttemptEvent):
    """One group's outcome of one round. The runner folds all groups' into one record."""

    step: int
    committed: bool
    quorum_id: int
    contributors: int
    # Whether the script's `min_replica_size` was met. It is False if no hook can tell.
    had_enough_groups: bool = False
    members: events.GroupRanges
    # None means with the agent's next pulse, so that a thousand groups do not all report at once.
    send_after_secs: float | None = Field(0, exclude=True)


class Fingerprint(events.AttemptEvent):
    """Of one rank's state after `step`. The texts are made by `packing.pack`."""

    step: int
    rank: int
    ranks: int = 1
    # How many groups were in that step's quorum.
    members: int
    # The step that this process's latest heal brought.
    healed_at: int = 0
    # It was taken at the script's end.
    is_final: bool = False
    # What the optimizers step, if any is known: each entry's bits and sizes.
    trained: str | None = None
    # The bits of the other registered entries, if they were read, and the names of the tensors
    # among those that have changed since the previous time.
    untrained: str | None = None
    changed: str | None = None
    # Of the trained tensors that are not shards, to compare the ranks of one group.
    weights_digest: int | None = None
    optimizer_digest: int | None = None
    # It sends the other ranks of its group nothing but metrics.
    is_isolated: bool = False


class Interrupt(events.AttemptEvent):
    """From a group's relay, through the runner, to its other nodes: this quorum is broken."""

    quorum_id: int
    regroup: Regroup | None = None
    left_out: bool = False


class Probed(events.Event):
    """The answer to a Probe: whether each of its agents could be reached."""

    asked_at: float
    reached: list[tuple[AgentKey, bool]]


class TrapSprung(events.AttemptEvent):
    number: int


# These come at every step, so they are acknowledged in batches.
ROUTINE = (Round, Fingerprint)
Report = Annotated[
    Round
    | Probed
    | TrapSprung
    | Interrupt
    | Fingerprint
    | events.AgentLeaving
    | events.NodeChecked
    | events.ServiceReady
    | events.HooksInstalled
    | events.CodeSeen
    | events.StepOffered
    | events.QuorumJoined
    | events.HealStarted
    | events.StateFetched
    | events.RoundsFailing
    | events.BadGradients
    | events.GradientSpiked
    | events.StateNotFinite
    | events.CheckpointLoaded
    | events.SaveFound
    | events.SaveBegan
    | events.StateSaved
    | events.SaveFailed
    | events.SaveSettled
    | events.EndReached
    | events.LeadChanged
    | events.OwnCountSeen
    | events.NoTorchftSeen
    | events.GroupCountUsed
    | events.CurvesRead
    | events.WorkerFailed
    | events.WorkersExited
    | events.FaultDelivered
    | events.FaultMissed
    | events.Notice,
    Field(discriminator="type"),
]


class Hello(Model):
    group: int
    launch: int
    node: int
    host: str
    workers: int = Field(1, ge=1)
    protocol: int = 0
    # Where it answers probes.
    address: str | None = None
    # The group and launch whose job it runs in, if it has none of its own.
    inside: tuple[int, int] | None = None
    # A spare that has taken a node's place says hello as that node. This is its own launch.
    spare: int | None = None
    # The rest lets a runner make up for a history that has lost its end. It is the agent's latest
    # attempt, what earlier runners acknowledged about it, and other groups' latest attempts.
    attempt: int | None = None
    stand_ins: dict[int, int] = {}
    milestones: list[Report] = []
    attempts_heard_of: dict[int, int] = {}

    @property
    def key(self) -> AgentKey:
        return self.group, self.launch, self.node


class Pace(Model):
    """What it takes to compare a node's ranks with the same-numbered ranks of other groups."""

    # For each rank that does not wait in torchft, how long it has not.
    lags: dict[int, float]
    silent: list[int] = []
    pause_secs: float
    # The group's latest quorum. Only its first node knows it.
    quorum_id: int = -1
    # By rank, from each one's Pulse.
    busy_secs: dict[int, float] = {}
    positions: dict[int, tuple[int, int]] = {}


class Vitals(Model):
    """A node's ranks as the hang watchdog sees them. `rank` is the likeliest culprit."""

    attempt: int
    rank: int
    # Since the rank last did something that counts as progress.
    idle_secs: float
    state: Literal["running", "silent", "blocked", "queueing"]
    # Some rank here waits for others.
    waiting: bool
    # Since any rank here was last seen to write a file. None if none was.
    written_secs_ago: float | None = None
    # None until every rank's hooks report.
    pace: Pace | None = None


class Update(Model):
    """From the agent. Times are on its monotonic clock, so a wrong wall clock does no harm."""

    sent: float = Field(allow_inf_nan=False)
    hello: Hello | None = None
    # Numbered, so that what is sent again after a reconnect is not taken twice.
    reports: list[tuple[int, Report]] = []
    vitals: Vitals | None = None


class Stop(Model):
    signal: str = "SIGTERM"
    grace_secs: float
    # The attempt has failed, so its relay closes at once and the other groups do not wait for it.
    failed: bool = False
    dump_stacks: bool = False
    # The node may be at fault, so it is checked before its next attempt.
    check_node: bool = False
    # No other group holds the state, so it is saved first. None if only the runner can tell.
    save: bool | None = False

    @classmethod
    def at_once(cls) -> Stop:
        return cls(signal="SIGKILL", grace_secs=0, failed=True)

    @classmethod
    def after_failure(cls, recovery: Recovery, check_node: bool = True) -> Stop:
        """A short grace period: the other ranks are stuck, and waiting for them is downtime."""
        grace_secs = min(recovery.stop_grace_secs, _FAILURE_GRACE_SECS)
        return cls(grace_secs=grace_secs, failed=True, check_node=check_node)


class Assignment(Tagged):
    attempt: int | None = None
    replica_count: int = 1
    store_address: str | None = None
    stop: Stop | None = None
    # Exit once the workers are gone.
    leave: bool = False
    # A launch of the lighthouse whose agent is to be started beside this one.
    guest: int | None = None
    # For a spare: the node whose place it is to take.
    become: AgentKey | None = None
    # The attempt's nodes that are spares, and which spare each is.
    stand_ins: dict[int, int] = {}
    snapshot: int = 0
    # False while the run has yet to choose the step that it starts or goes on from.
    will_heal: bool = True
    # The run has had steps, so saved state may be there to go on from.
    has_history: bool = False
    # The script's own checkpoint may be that of a group which was cut off.
    doubts_checkpoints: bool = False
    # For a finale, the run's last step.
    final_step: int | None = None
    # The number of the stop request for which the state is to be saved.
    save_for: int | None = None
    # What `ftjobs set` has changed.
    recovery: dict[str, Any] = {}


class Facts(Tagged):
    """What a relay cannot see for itself."""

    lighthouse: str | None = None
    generation: int = 0
    floor: int = 0
    # No step may begin, because the state is being saved.
    paused: bool = False
    # No step beyond this one may begin.
    ceiling: int | None = None
    # Group to its latest dead attempt. Relays add these to what they were told before.
    dead: dict[int, int] = {}
    # Group to the quorum that goes on without it.
    left_behind: dict[int, int] = {}
    # Group to the step at which its state was found to differ, until it has healed.
    suspects: dict[int, int] = {}
    # The groups that have asked for a quorum, and are neither dead nor left behind.
    members: events.GroupRanges = []


class Ack(Tagged):
    through: int


class Fault(Tagged):
    fault: int
    kind: events.FaultKind
    attempt: int
    rank: int | None = None
    secs: float | None = None


class Trap(Tagged):
    """That rank is to stand at that moment of a step, until the trap is lifted."""

    number: int
    rank: int
    during: events.Moment | None = None
    at_step: int | None = None
    is_lifted: bool = False


class DumpStacks(Tagged):
    """Every rank is to write its main thread's stack to its log."""


class Probe(Tagged):
    """Try to reach these agents, which the runner cannot hear."""

    asked_at: float
    timeout_secs: float
    addresses: list[tuple[AgentKey, str]]


Order = Annotated[
    Assignment | Facts | Ack | Fault | Trap | Interrupt | DumpStacks | Probe,
    Field(discriminator="type"),
]
Obey = Callable[[Order], None]
ReadVitals = Callable[[], Vitals | None]


def from_ranges(ranges: Iterable[tuple[int, int]]) -> set[int]:
    return {group for first, last in ranges for group in range(first, last + 1)}


def to_ranges(groups: Iterable[int]) -> events.GroupRanges:
    ranges: events.GroupRanges = []
    for group in sorted(groups):
        if ranges and group <= ranges[-1][1] + 1:
            ranges[-1] = (ranges[-1][0], group)
        else:
            ranges.append((group, group))
    return ranges
