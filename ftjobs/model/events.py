"""Everything that can happen to a run. A history is a list of these, one JSON object a line.

A class's name is stored as its record's `type`. Stored histories must open in every later release,
so never rename or remove a class or a field without a migration. Optional fields can be added
freely. A new event or cause raises FORMAT, because the previous release cannot read it.

`at` is Unix time on the runner's clock. An agent's events can arrive late, so a history is in
order of arrival and only nearly in order of `at`.
"""

import json
from functools import reduce
from operator import or_
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from ftjobs.model.bases import Model, Tagged
from ftjobs.model.causes import Cause
from ftjobs.model.config import Recovery

FORMAT = 4
# Records that name no release come from the first one.
FIRST_RELEASE = "0.1.0"

# The lighthouse is launched and restarted like a group, so it has a group number.
LIGHTHOUSE = -1
# So has the pool of spare nodes. Each spare is one of its launches, and it has no attempts.
SPARES = -2

Outcome = Literal["succeeded", "failed", "stopped"]
# The built-in check through NVML, and the user's `health_check`.
Check = Literal["gpus", "command"]
FaultKind = Literal[
    "cancel",
    "preempt",
    "kill-node",
    "freeze-node",
    "sigkill",
    "sigterm",
    "segfault",
    "exception",
    "oom",
    "pause",
    "deadlock",
    "slow",
    "nan",
    "spike",
    "corrupt",
    "collective-error",
    "abort-comms",
    "kill-comms-process",
    "partition",
    "lighthouse",
    "runner",
]
# Inclusive ranges of group numbers.
GroupRanges = list[tuple[int, int]]


class Event(Tagged):
    model_config = ConfigDict(allow_inf_nan=False)

    at: float = 0.0


class GroupEvent(Event):
    group: int


class LaunchEvent(GroupEvent):
    """About one scheduler job, and any spares that joined it. A group's launches count from 0."""

    launch: int


class NodeEvent(LaunchEvent):
    node: int


class AttemptEvent(GroupEvent):
    """About one start of a group's workers. A group's attempts count from 0, across launches."""

    attempt: int


# The run


class RunCreated(Event):
    """The first record. It leaves out arguments and variables, which can hold secrets."""

    format: int = FORMAT
    release: str = FIRST_RELEASE
    protocol: int = 0
    run_id: str
    name: str
    scheduler: str
    replica_count: int
    min_replicas: int = 1
    nodes: int = 1
    external_lighthouse: str | None = None
    join_timeout_secs: float = 60
    verify: bool | Literal["auto"] = False
    verify_ignore: list[str] | None = None
    recovery: Recovery = Recovery.model_construct()
    # The run whose checkpoints this one goes on from.
    continues: str | None = None
    checkpoint_dir: str | None = None
    # The folders of saved state that it can go on from, the latest run's first.
    earlier_states: list[str] | None = None
    # A group that was cut off from an earlier run may have written the script's checkpoints.
    doubts_checkpoints: bool | None = None
    # The signatures of the counted loops that an earlier run's script began with.
    counted_loops: list[int] | None = None
    spare_nodes: int = 0
    has_health_check: bool = False


class RunnerStarted(Event):
    generation: int
    release: str = FIRST_RELEASE


class Scaled(Event):
    replica_count: int
    # Why the runner took back a request to shrink.
    reason: str | None = None


class SettingsChanged(Event):
    """By `ftjobs set`. The values under `notify` are secrets, so only its keys are named."""

    recovery: dict[str, Any] = {}
    notify: list[str] = []

    @property
    def detail(self) -> str:
        values = [f"recovery.{key}={json.dumps(value)}" for key, value in self.recovery.items()]
        return ", ".join([*values, *(f"notify.{key}" for key in self.notify)])


class RestartRequested(Event):
    """The groups go one at a time, onto the code numbered `snapshot` if there is one.

    It comes from `ftjobs restart`, or is `for_count`: to give the script the new number of groups.
    """

    groups: list[int]
    snapshot: int | None = None
    for_count: bool | None = None


class TurnBegan(GroupEvent):
    """The next group of a restart gets a new attempt, and its restart budget back."""


class TurnEnded(GroupEvent):
    """With an `error`, the restart is over, and the group goes back to the code that it had."""

    error: str | None = None


class StopRequested(Event):
    """No new step begins. The run ends once its state is saved.

    If that fails, it ends all the same, unless it `may_refuse`.
    """

    message: str
    may_refuse: bool = False
    # The run's outcome is then a failure.
    fails: bool | None = None


class StopRefused(Event):
    """Training goes on, because stopping would lose steps."""

    reason: str


class RunEnding(Event):
    """Nothing starts after this. The first one fixes the outcome.

    Each later one cuts a wait short: first the time to finish, then the time to exit.
    """

    outcome: Outcome
    message: str
    log_tail: str = ""


class RunEnded(Event):
    """Every job is gone."""


class Notice(Event):
    """Something the user should know that changes no state."""

    message: str


# Launches


class LaunchRequested(LaunchEvent):
    """`inside` makes it a guest: it gets no job, and runs in the job of that group and launch.

    An `adopted` launch is an earlier runner's, whose record of it never reached the disk.
    """

    exclude: list[str] = []
    inside: tuple[int, int] | None = None
    adopted: bool | None = None


class LaunchSubmitted(LaunchEvent):
    """`apart_from` has the hosts that it also excludes, because other groups are there."""

    job_id: str
    apart_from: list[str] | None = None


class SubmitFailed(LaunchEvent):
    """Unless it was `rejected`, the job may exist all the same."""

    message: str
    rejected: bool
    for_now: bool = False


class JobSeen(LaunchEvent):
    running: bool
    reason: str = ""
    expires_at: float | None = None
    time_limit_secs: float | None = None


class JobEnded(LaunchEvent):
    """`detail` is in the scheduler's words, and can explain a failure recorded earlier."""

    cause: Cause
    detail: str = ""
    # The node on which it failed before an agent started there.
    suspect_host: str | None = None


class AgentConnected(NodeEvent):
    host: str
    workers: int = 1
    # Where it answers other agents' probes.
    address: str | None = None
    # Groups' attempt numbers that it has heard of and that the history lacks.
    attempts_used: dict[int, int] | None = None


class AgentSilent(NodeEvent):
    """The runner cannot hear the agent. That does not mean that it is lost."""


class AgentLeaving(NodeEvent):
    """The agent was signalled from outside, and is stopping its workers."""


class AgentLost(NodeEvent):
    cause: Literal["node-lost", "agent-died"]
    # It was gone before this runner started, so its node may be sound.
    never_heard: bool | None = None


class NodeChecked(NodeEvent):
    """The outcome of one health check. With no `problem`, the node passed."""

    host: str
    check: Check
    problem: str | None = None


class CheckOverruled(LaunchEvent):
    """The check fails on every node, so the launch's nodes are used although they failed it."""

    check: Check
    problem: str

    @property
    def detail(self) -> str:
        name = "health_check" if self.check == "command" else "the check of the GPUs"
        return f"{name} fails on every node, so it is taken to be broken: {self.problem}"


class NodeDropped(NodeEvent):
    """The launch gives up one node, and keeps the others until a spare takes its place."""

    cause: Cause
    detail: str = ""
    avoid_host: str | None = None


class SpareTaken(NodeEvent):
    """From now on the pool's launch `spare` is this launch's `node`."""

    spare: int
    host: str | None = None


class LaunchRetired(LaunchEvent):
    """The launch gets no further attempt, and its job is to be cancelled."""

    cause: Cause
    detail: str = ""
    avoid_host: str | None = None


class GroupAbandoned(GroupEvent):
    reason: str


# Attempts, in the order of a life


class AttemptStarted(AttemptEvent):
    """It runs the code numbered `snapshot`. None stands for the first.

    A `finale` trains no step. It runs the script's end as group 0, which had missed it.
    """

    launch: int
    snapshot: int | None = None
    finale: bool | None = None


class CodeSeen(AttemptEvent):
    """The digest of a `no_python` program, where it is news to the run.

    `changed` names those that an earlier attempt saw with another digest.
    """

    files: dict[str, str]
    changed: list[str] = []

    @property
    def detail(self) -> str:
        more = f" and {len(self.changed) - 3} more" if self.changed[3:] else ""
        return f"{', '.join(self.changed[:3])}{more} changed under the run"


class ServiceReady(AttemptEvent):
    """The attempt's TCPStore, or the lighthouse, listens at `address`."""

    address: str


class HooksInstalled(AttemptEvent):
    """Rank 0 made its Manager. `versions` has torch, torchft and, with a GPU, nccl."""

    hooks: list[str]
    versions: dict[str, str]
    min_replica_size: int = 1
    # What the user has lost with the hooks that could not be turned on, in plain words.
    losses: list[str] = []


class CheckpointLoaded(AttemptEvent):
    """Before its first quorum, rank 0 loaded a file that was written during this run."""

    name: str


class StepOffered(AttemptEvent):
    """The attempt asked for its first quorum, or asked for one while behind the run."""

    step: int


class QuorumJoined(AttemptEvent):
    """The attempt's first quorum."""


class HealStarted(AttemptEvent):
    """The attempt is in a quorum that is ahead of it, and fetches `step` from group `source`."""

    step: int
    source: int | None = None


class StateFetched(AttemptEvent):
    """One rank has received its part of a heal, in `secs` from its request to its last tensor."""

    rank: int
    step: int
    quorum_id: int
    size_bytes: int
    secs: float


class RoundsFailing(AttemptEvent):
    """The attempt has failed several rounds in a row. `error` is the latest round's first."""

    rank: int
    error: str


class StateHeld(AttemptEvent):
    """The attempt's first commit, or its first after falling behind."""

    step: int


class LeftBehind(AttemptEvent):
    """The others have waited for `rank` long enough, and go on with `step` without its group.

    The attempt is not stopped. It is back at its next HealStarted or StateHeld.
    """

    step: int
    quorum_id: int
    rank: int
    lag_secs: float
    silent: bool = False

    @property
    def detail(self) -> str:
        how = "was silent" if self.silent else "kept the others waiting"
        return f"rank {self.rank} {how} for {self.lag_secs:.1f} s"


class BadGradients(AttemptEvent):
    """`rank` gave NaN or infinite values to an allreduce, so no group committed `step`.

    It is `lasting` under LocalSGD and DiLoCo, where the group's own weights have taken them in.
    With a GradScaler it has that one's `scale`, and is an ordinary overflow unless it keeps coming.
    """

    step: int
    quorum_id: int
    rank: int
    lasting: bool = False
    scale: float | None = None

    @property
    def detail(self) -> str:
        return f"rank {self.rank} gave gradients that are not finite in step {self.step}"


class GradientSpiked(AttemptEvent):
    """The largest value that `rank` reduced was `ratio` times its peers'."""

    step: int
    rank: int
    ratio: float
    # No group committed that try at the step.
    dropped: bool = False

    @property
    def detail(self) -> str:
        times = f"{self.ratio:,.0f}" if self.ratio < 1e6 else f"{self.ratio:.0e}"
        return f"rank {self.rank}'s gradient in step {self.step} was {times} times its peers'"


class Straggling(AttemptEvent):
    """For the last `since_secs`, `rank` has computed `slowdown` times as long as its peers.

    That adds `excess_secs` to each step, until StragglingEnded or the end of the attempt.
    """

    rank: int
    slowdown: float
    excess_secs: float
    since_secs: float

    @property
    def detail(self) -> str:
        return (
            f"rank {self.rank} takes {self.slowdown:.1f} times as long as its peers, "
            f"which adds {self.excess_secs:.3g} s to each step"
        )


class StragglingEnded(AttemptEvent):
    """The attempt keeps up with its peers again."""


class StateNotFinite(AttemptEvent):
    """The first time that a rank's registered state had NaN or infinite values in `entries`."""

    step: int
    rank: int
    entries: list[str]


class CurvesRead(AttemptEvent):
    """Each curve's mean since the previous record. None stands for NaN or infinity."""

    step: int
    values: dict[str, float | None]


class SaveFound(AttemptEvent):
    """The newest saved state that the attempt could read, as it started. 0 means none."""

    step: int


class SaveBegan(AttemptEvent):
    """The attempt writes its state in the foreground, and the others wait for it."""

    step: int


class StateSaved(AttemptEvent):
    """All ranks' parts of `step` are on disk. It took `secs`, and training stood `stall_secs`."""

    step: int
    size_bytes: int
    stall_secs: float
    secs: float


class SaveFailed(AttemptEvent):
    step: int
    error: str


class SaveSettled(AttemptEvent):
    """The attempt is done with a save. With no `error`, `step` is on disk, whoever wrote it."""

    # That of the request to stop which it answers, if any.
    number: int | None = None
    step: int
    error: str | None = None
    has_state: bool = True


class EndReached(AttemptEvent):
    """Rank 0's script has come to its end, with its Manager at `step`."""

    step: int


class LeadChanged(AttemptEvent):
    """Under `ftjobs.loop`, the leader saves the model. Until this says otherwise, group 0 is it."""

    leads: bool


class OwnCountSeen(AttemptEvent):
    """At the run's `step`, the script begins a loop that only a count of its own can end.

    Without `where`, it has missed steps, and has never asked the Manager for the step.
    """

    step: int
    where: str | None = None
    # Equal for two attempts that have as many turns of the same loop before them.
    signature: int | None = None

    @property
    def detail(self) -> str:
        if self.where:
            return f"its loop at {self.where} counts its own steps, and is behind the run's"
        return "its script has missed steps, and never asks the Manager for the step"


class NoTorchftSeen(AttemptEvent):
    """The script trains, and does not use torchft."""


class GroupCountUsed(AttemptEvent):
    """The script reads NUM_REPLICA_GROUPS, or gets `{replica_count}`."""


class HangDetected(AttemptEvent):
    cause: Literal["hung", "startup-timeout"]
    detail: str
    rank: int | None = None


class WorkerFailed(AttemptEvent):
    """The first failure on a node. `detail` reads like "rank 3 was killed by SIGKILL"."""

    node: int
    detail: str
    # None if one of the attempt's services failed.
    rank: int | None = None
    # It was told to end, so an error in its log is not why it did.
    signalled: bool | None = None
    log_tail: str = ""


class AttemptStopping(AttemptEvent):
    """The runner has noticed a failure, or has its own reason. Every AttemptEnded follows one."""

    cause: Cause
    detail: str = ""
    # The rank that the cause lies with, if it lies with one.
    rank: int | None = None


class WorkersExited(AttemptEvent):
    """No process is left on the node. `completed`: every rank there exited 0 unprompted."""

    node: int
    completed: bool = False
    log_tail: str = ""


class AttemptEnded(AttemptEvent):
    """Its workers are gone from every node, or have been written off."""


class LeftEarly(GroupEvent):
    """The group's script exited with 0 after `step`, and the others went on. It is given up."""

    step: int

    @property
    def detail(self) -> str:
        return f"it exited with code 0 at step {self.step}, while the others went on"


# Training. One record per round, however many groups took part.


class GroupsGathered(Event):
    """The groups that started together have all asked for a quorum, and the first may form.

    In a run that continues another, `step` is the checkpoint's.
    """

    step: int | None = None


class StepCommitted(Event, tag="step"):
    """`step` counts commits, so the first is 1. `members` is given when the quorum changed.

    A step is recorded twice only if two quorums committed it. Steps can be missing if the runner
    was down for longer than the agents could buffer.
    """

    step: int
    quorum_id: int
    contributors: int
    members: GroupRanges | None = None


class StepFailed(Event):
    """Some group failed to commit `step` in this quorum. Others may have committed it.

    `unexplained` is False if the script may just be waiting for groups that are down.
    """

    step: int
    quorum_id: int
    unexplained: bool = False


class RollbackStarted(Event):
    """No live attempt holds `step`, the run's latest."""

    step: int


class RollbackEnded(Event):
    """Training goes on from `step`, the best one offered. Later steps are lost."""

    step: int


class Split(Model):
    """The groups on one side agree on these entries, and differ from those on the other sides."""

    entries: list[str]
    sides: list[GroupRanges]


class StateCompared(Event):
    """One rank's shard of the state, compared across two or more groups after `step`.

    The `trained` entries agreed on all ranks, or else it is a StateDiffered. Since format 4 the
    rest is about the other entries, and ranks above 0 are recorded only when they have news.
    `diverged` maps each entry that differs for the first time in this run to a group that differs,
    and `splits` says who agrees with whom on those entries.
    `shared` counts the tensors that changed since the previous comparison and have never
    differed; it is None when there is no previous comparison. Once any entry has differed,
    `equal_weights` counts the model's weights that never have.
    """

    step: int
    rank: int
    groups: int
    entries: int
    shared: int | None = None
    diverged: dict[str, int] = {}
    splits: list[Split] | None = None
    equal_weights: int | None = None
    trained: int | None = None
    # Some trained entries differ, but only as rounding would make them.
    last_bits: bool | None = None


class StateDiffered(Event):
    """Trained `entries` of `rank` differ after `step`, and agreed after `since`.

    The `suspects` are to heal. They were outvoted or had just healed, or else nothing tells.
    """

    step: int
    since: int
    rank: int
    entries: list[str]
    weights_agree: bool
    suspects: list[int]
    why: Literal["outvoted", "healed", "undecided"]

    @property
    def detail(self) -> str:
        more = " and other entries differ" if self.entries[1:] else " differs"
        why = {
            "outvoted": "from the majority's",
            "healed": "right after a heal",
            "undecided": "from another group's, and nothing tells which is right",
        }[self.why]
        return f"{self.entries[0]}{more} at step {self.step} {why}"


class ModelFailed(Event):
    """The model is wrong, or cannot be trusted. It fails the verdict."""

    message: str
    step: int
    entries: list[str] = []
    suspects: list[int] = []
    weights_agree: bool | None = None


# Faults. The policy never sees these.


Moment = Literal["forward", "allreduce", "vote", "commit", "heal", "heal-source", "checkpoint"]


class FaultInjected(Event):
    """One fault at one target. Those injected together share `at`.

    `group` is LIGHTHOUSE for a `lighthouse` fault and None for a `runner` fault.
    """

    fault: int
    kind: FaultKind
    group: int | None = None
    attempt: int | None = None
    node: int | None = None
    rank: int | None = None
    secs: float | None = None
    during: Moment | None = None


class FaultDelivered(Event):
    fault: int


class FaultMissed(Event):
    fault: int
    reason: str


class FaultSurvived(Event):
    """The attempt that was hit committed a round that began after the fault was over."""

    fault: int


# What a history can hold. Other modules add subclasses that are never stored.
Stored: Any = Annotated[reduce(or_, Event.kinds()), Field(discriminator="type")]


def group_label(group: int) -> str:
    return {LIGHTHOUSE: "lighthouse", SPARES: "spare"}.get(group, f"group {group}")


def groups_label(groups: list[int]) -> str:
    return group_label(groups[0]) + (f" and {len(groups) - 1} more" if groups[1:] else "")
