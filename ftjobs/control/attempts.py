"""What the runner knows of one start of a group's workers."""

from dataclasses import dataclass, field
from typing import Any

from ftjobs.control.launches import Launch
from ftjobs.model.causes import Cause, Reason
from ftjobs.model.events import (
    AttemptStopping,
    BadGradients,
    LeftBehind,
    OwnCountSeen,
    StateDiffered,
    Straggling,
)
from ftjobs.model.lifecycle import Lifecycle, Phase

_LAG_MEMORY_STEPS = 20


@dataclass
class Heals:
    # Those begun since the attempt's last commit, and since any attempt was last stopped.
    count: int = 0
    # Of the latest: when it began, whether the state arrived, and of which step.
    started_at: float | None = None
    fetched: bool = False
    step: int = 0
    # Why the attempt's rounds fail, while it has no state.
    error: str = ""


@dataclass
class Lags:
    latest: LeftBehind | None = None
    # Times in a row that it was left behind soon after a return, and the step of its last return.
    count: int = 0
    back_at_step: int = 0

    def recent(self, step: int) -> int:
        return self.count if step - self.back_at_step < _LAG_MEMORY_STEPS else 0


@dataclass
class Attempt(Lifecycle):
    number: int
    launch: Launch
    started_at: float
    high_water_at_start: int
    rollbacks_at_start: int
    snapshot: int
    # False if it started while the run had yet to choose the step to go on from.
    will_heal: bool = True
    # The number of groups that its script was told.
    replica_count: int = 0
    is_finale: bool = False
    # What it has told of itself as it started.
    address: str | None = None
    min_groups: int = 1
    has_hooks: bool = False
    can_save: bool = False
    lost_guarantees: list[str] = field(default_factory=list)
    # The file that it loaded, if that was written during this run.
    checkpoint: str | None = None

    # It has the run's latest step.
    holds: bool = False
    # The step at which it asks for a quorum, while that is its first or is behind the run.
    offer: int | None = None
    # Its first commit, and its last once the others have committed one without it.
    first_step: int = 0
    last_step: int = 0
    heals: Heals = field(default_factory=Heals)
    lags: Lags = field(default_factory=Lags)

    # It writes its state in the foreground.
    is_saving: bool = False
    # It is being stopped, and its state is worth saving first.
    must_save: bool = False
    # What it has last said under `ftjobs.loop`.
    leads: bool | None = None
    # The step at which its script ended.
    end_step: int | None = None
    # The sign that its script counts its own steps, and has missed some.
    false_count: OwnCountSeen | None = None
    # The latest time that its state differed from the others'.
    difference: StateDiffered | None = None

    # The latest few rounds in which it gave gradients that were not finite, with no GradScaler
    # and with one.
    poisonings: list[BadGradients] = field(default_factory=list)
    overflows: list[BadGradients] = field(default_factory=list)
    straggling: Straggling | None = None
    # The first sign that it has failed, and the node that failed first.
    trouble: Reason | None = None
    suspect_node: int | None = None
    # The nodes whose workers are gone, and those of them on which all exited with 0 unprompted.
    exited: set[int] = field(default_factory=set)
    completed: set[int] = field(default_factory=set)

    @property
    def group(self) -> int:
        return self.launch.group

    @property
    def whose(self) -> dict[str, Any]:
        """The fields by which an event names it."""
        return {"group": self.group, "attempt": self.number}

    def stopping(self, cause: Cause, detail: str = "", rank: int | None = None) -> AttemptStopping:
        return AttemptStopping(**self.whose, cause=cause, detail=detail, rank=rank)

    @property
    def saves_the_model(self) -> bool:
        return self.group == 0 if self.leads is None else self.leads

    @property
    def differs(self) -> bool:
        """Its state is wrong, and it has yet to begin a heal."""
        return self.difference is not None and self.heals.step < self.difference.step

    @property
    def has_asked(self) -> bool:
        return Phase.ASKING in self.reached

    @property
    def has_joined(self) -> bool:
        return Phase.JOINED in self.reached

    @property
    def has_committed(self) -> bool:
        return Phase.TRAINING in self.reached

    @property
    def is_member(self) -> bool:
        """It has joined a quorum, and has been neither left behind nor stopped."""
        return self.phase in (Phase.JOINED, Phase.HEALING, Phase.TRAINING)
