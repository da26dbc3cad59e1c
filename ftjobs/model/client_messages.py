"""Requests from the CLI and the punisher to a runner. RunStatus is also `status --json`."""

from typing import Annotated, Literal

from pydantic import Field

from ftjobs.model.bases import Model, Tagged
from ftjobs.model.config import Changes, Seconds
from ftjobs.model.events import FaultKind, Moment


class GroupStatus(Model):
    group: int
    state: Literal[
        "queued",
        "starting",
        "joining",
        "healing",
        "training",
        "behind",
        "ready",
        "stopping",
        "restarting",
        "completed",
        "abandoned",
        "stopped",
    ]
    holds_state: bool
    restarts: int
    job_id: str | None
    hosts: list[str]
    detail: str


class SpareStatus(Model):
    spare: int
    state: Literal["queued", "starting", "ready", "in use"]
    job_id: str | None
    host: str | None
    # The group that it is in use in.
    group: int | None
    detail: str


class RestartStatus(Model):
    """The latest `ftjobs restart`. It is over when no group is left, or there is an error."""

    number: int
    groups_left: list[int]
    error: str | None


class IncidentStatus(Model):
    at: float
    group: int
    cause: str
    detail: str
    # None until the group has committed again.
    back_after_secs: float | None
    stall_secs: float


class RunStatus(Model):
    run_id: str
    name: str
    scheduler: str
    state: Literal[
        "queued",
        "starting",
        "training",
        "stalled",
        "recovering",
        "ending",
        "succeeded",
        "failed",
        "stopped",
    ]
    message: str
    runner_alive: bool
    created_at: float
    step: int
    replica_count: int
    min_replicas: int
    nodes: int
    groups: list[GroupStatus]
    lighthouse: GroupStatus | None
    lighthouse_address: str | None
    # Of ftjobs, in the latest runner.
    release: str
    warnings: list[str] = []
    secs_since_commit: float | None = None
    # While no step is being committed.
    waiting_for: str = ""
    # With no runner, this is all from the history, whose last record is that old.
    stale_secs: float | None = None
    restart: RestartStatus | None = None
    ended_at: float | None = None
    spare_nodes: int = 0
    spares: list[SpareStatus] = []
    # The newest step that ftjobs has saved, and how many have been committed since.
    saved_step: int = 0
    steps_at_risk: int = 0
    # Why the latest request to stop was refused.
    stop_refused: str | None = None
    # Each curve's latest value, and a few pairs of a step and its loss that span the run.
    curves: dict[str, float | None] = {}
    losses: list[tuple[int, float]] = []
    step_secs: float | None = None
    goodput: float | None = None
    incidents: list[IncidentStatus] = []

    @property
    def ended(self) -> bool:
        return self.state in ("succeeded", "failed", "stopped")


class GetStatus(Tagged):
    """It changes nothing."""


class StopRun(Tagged, tag="stop"):
    """Its JSON must never change, because a runner takes it from any release."""


class StopIfSaved(Tagged):
    """Like StopRun, but the run goes on if its state cannot be saved."""


class ScaleRun(Tagged):
    replica_count: int


class RestartGroups(Tagged):
    """No groups means all of them."""

    groups: list[int] = []
    snapshot: int | None = None
    # So that no code is shipped for a request that will be refused.
    only_check: bool = False


class ChangeSettings(Tagged):
    changes: Changes


class Inject(Tagged):
    """Hit `groups` now, or when the first of them gets to the moment that is named.

    If only some group will get there, as to a heal, that one alone is hit.
    """

    kind: FaultKind
    groups: list[int] = []
    node: int | None = Field(None, ge=0)
    rank: int | None = Field(None, ge=0)
    # In [0, 1): picks the rank or node where none is named, so that a seed decides it.
    draw: float = Field(0, ge=0, lt=1)
    secs: Seconds | None = None
    during: Moment | None = None
    at_step: int | None = Field(None, ge=1)
    allow_last_holder: bool = False
    # The reply comes at once, and the fault strikes whenever its moment comes.
    stays_laid: bool = False

    @property
    def hits_whoever_comes(self) -> bool:
        return self.during in ("heal", "heal-source", "checkpoint")


Request = Annotated[
    GetStatus | StopRun | StopIfSaved | ScaleRun | RestartGroups | ChangeSettings | Inject,
    Field(discriminator="type"),
]


class Hit(Model):
    """`missed` is why the fault could not be delivered."""

    kind: FaultKind
    group: int | None
    node: int | None = None
    rank: int | None = None
    missed: str | None = None


class Reply(Model):
    status: RunStatus | None = None
    hits: list[Hit] = []
    # The request is wrong, and will stay so.
    error: str | None = None
    # The request cannot be met yet.
    wait: str | None = None
