"""The report. Its JSON is public: add keys freely, but never rename or remove one."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from pydantic import AwareDatetime, BaseModel, Field, InstanceOf

from ftjobs.model.causes import Cause
from ftjobs.model.events import FaultKind, Outcome

Phase = Literal["detect", "teardown", "schedule", "start", "join", "heal"]
PHASES: tuple[Phase, ...] = get_args(Phase)
Activity = Phase | Literal["starting", "up", "disturbed"]

# "fault" is the cause of an injected fault that stopped no attempt.
IncidentCause = Cause | Literal["fault"]
Confidence = Literal["high", "medium", "low"]


class Phases(BaseModel):
    """Seconds in each phase, or None for one that did not finish."""

    detect: float | None = None
    teardown: float | None = None
    schedule: float | None = None
    start: float | None = None
    join: float | None = None
    heal: float | None = None


class Setback(BaseModel):
    """A failure or a fault. After an incident's first, the others share its recovery."""

    at_secs: float
    cause: IncidentCause
    detail: str
    fault: FaultKind | None
    log_tail: str
    host: str | None = None
    rank: int | None = None
    error: str = ""


class Incident(Setback):
    """One group's trouble, from its first sign until the group trains again."""

    number: int
    group: int | None
    planned: bool
    recovered: bool
    unfinished: bool
    stall_secs: float | None
    total_secs: float | None
    phases: Phases
    steps_lost: int
    setbacks: list[Setback]
    time: AwareDatetime | None = None
    # The latest committed step when it began.
    step: int = 0
    restarted: bool = True

    @property
    def hits(self) -> list[Setback]:
        return [self, *self.setbacks]


class Heal(BaseModel):
    """The state that one group fetched in one quorum, over all its ranks."""

    at_secs: float
    group: int
    step: int
    bytes: int
    secs: float
    bytes_per_sec: int | None


class Absence(BaseModel):
    """A time that the other groups went on without one that kept them waiting."""

    at_secs: float
    group: int
    step: int
    detail: str
    # Until it was back, or was stopped, or the history ends.
    secs: float
    came_back: bool


class Straggler(BaseModel):
    """A stretch in which one group set a slower pace for all."""

    at_secs: float
    group: int
    host: str | None
    rank: int
    slowdown: float
    secs: float
    cost_secs: float | None


class Spike(BaseModel):
    """A finite gradient that was far above its peers'."""

    at_secs: float
    group: int
    host: str | None
    rank: int
    step: int
    ratio: float
    dropped: bool = False


class Pause(BaseModel):
    """A long gap before `step`, with no incident or laggard behind it."""

    at_secs: float
    step: int
    secs: float


class EarlyExit(BaseModel):
    at_secs: float
    group: int
    step: int


class Host(BaseModel):
    host: str
    groups: list[int]
    # How often each trouble arose there, not counting injected faults and planned restarts.
    troubles: dict[str, int]
    injected: int


class Evidence(BaseModel):
    at_secs: float
    time: AwareDatetime
    detail: str


class SuspectHost(BaseModel):
    """A host to hand to the administrators. `evidence` has the latest few of `count` findings."""

    host: str
    count: int
    evidence: list[Evidence]


class Swap(BaseModel):
    """A spare took a node's place."""

    at_secs: float
    group: int
    node: int
    host: str | None
    spare_host: str | None
    cause: Cause
    # How long the group waited for the spare, and how long the spare's refill was then queued.
    waited_secs: float
    refill_secs: float


class Spares(BaseModel):
    wanted: int
    idle_node_secs: float
    # An estimate: each group that took spares would have been queued as long as their refill was.
    saved_node_secs: float
    swaps: list[Swap]


class CurveGap(BaseModel):
    """Both runs' means of a curve, at the end of the steps that they share."""

    first_step: int
    last_step: int
    mean: float | None
    against_mean: float | None


# Pairs of a step and a value, which is None if it was not finite.
Curve = list[tuple[int, float | None]]


class Against(BaseModel):
    """The run that this one is compared with."""

    run_id: str
    steps: int
    step_secs: float | None
    goodput: float | None
    incidents: int
    curves: dict[str, Curve]
    gaps: dict[str, CurveGap]


class Percentiles(BaseModel):
    p50: float
    p90: float
    p99: float
    max: float


class FaultFigures(BaseModel):
    injected: int
    delivered: int
    recovered: int
    stall_secs: Percentiles | None
    total_secs: Percentiles | None


class UndeliveredFault(BaseModel):
    at_secs: float
    group: int | None
    fault: FaultKind
    reason: str


class Verdict(BaseModel):
    result: Literal["pass", "fail", "unknown"]
    reason: str
    step: int | None = None
    group: int | None = None
    entry: str | None = None
    suspects: list[int] = []
    # In the order in which they began to differ.
    entries: list[str] = []
    weights_agree: bool | None = None
    # Entries that are not trained and differ, which a pass takes to be local by design.
    left_out: list[str] = []


class Span(NamedTuple):
    group: int | None
    activity: Activity
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """What the page draws, in seconds since the run was created. Later spans cover earlier ones."""

    spans: list[Span] = field(default_factory=list)
    # A bounded sample of (time, step, contributing groups).
    commits: list[tuple[float, int, int]] = field(default_factory=list)
    requested_groups: list[tuple[float, int]] = field(default_factory=list)


class Report(BaseModel):
    run_id: str
    name: str
    scheduler: str
    replica_count: int
    nodes: int = 1
    outcome: Outcome | None
    outcome_message: str
    outcome_log_tail: str = ""
    verdict: Verdict
    goodput: float | None
    goodput_confidence: Confidence | None = None
    goodput_evidence: str = ""
    step_efficiency: float | None
    steps: int
    steps_lost: int
    step_secs: float | None
    startup_secs: float | None
    duration_secs: float
    stall_secs: float | None
    incidents: list[Incident]
    heals: list[Heal]
    left_behind: list[Absence] = []
    left_early: list[EarlyExit] = []
    stragglers: list[Straggler] = []
    spikes: list[Spike] = []
    pauses: list[Pause] = []
    hosts: list[Host] = []
    suspect_hosts: list[SuspectHost] = []
    spares: Spares | None = None
    curves: dict[str, Curve] = {}
    against: Against | None = None
    faults: dict[FaultKind, FaultFigures]
    undelivered_faults: list[UndeliveredFault]
    # How often each recovery path has been taken.
    paths: dict[str, int] = {}
    versions: dict[str, str]
    hooks: list[str]
    warnings: list[str] = []
    timeline: InstanceOf[Timeline] = Field(default_factory=Timeline, exclude=True, repr=False)
