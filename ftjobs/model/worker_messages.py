"""What a worker and its agent say to each other, as JSON lines on a Unix socket.

They are plain dataclasses, so that nothing of ftjobs imports pydantic into the user's process.
"""

import json
from dataclasses import dataclass, field

from typing_extensions import dataclass_transform


@dataclass(frozen=True)
class HookSettings:
    assist: bool
    finish_step: bool | None
    guard_gradients: bool
    verify_every: int | None
    verify_ignore: list[str]
    # A file from the run's start. Checkpoints are newer than it.
    oldest_file: str
    hang_timeout_secs: float
    # The one address at which this node listens.
    host: str
    # Where the state is saved, if it is, and how often.
    state_dir: str | None = None
    checkpoint_secs: float | None = None
    # The folders to seek a saved state in, the best first. Empty if this attempt will heal.
    restore_from: list[str] = field(default_factory=list)
    # The script's own checkpoint may be that of a group which was cut off.
    doubts_checkpoints: bool = False
    # For a finale, the run's last step.
    final_step: int | None = None
    group: int = 0
    attempt: int = 0
    replica_count: int = 1
    ranks_on_node: int = 1
    # What the job was granted on each node, if that is known.
    memory_mb: int | None = None
    verifies_untrained: bool = False
    overlap_allreduces: bool | None = None
    # The run's key and certificate, unless there is no run.
    identity: str | None = field(default=None, repr=False)


_BY_NAME: dict[str, type["Message"]] = {}


@dataclass_transform(field_specifiers=(field,))
class Message:
    def __init_subclass__(cls) -> None:
        _BY_NAME[cls.__name__] = dataclass(cls)


class Listening(Message):
    """From the attempt's store, lighthouse or watchdog."""

    service: str
    port: int


class Hooked(Message):
    hooks: list[str]
    versions: dict[str, str]
    min_replica_size: int = 1
    losses: list[str] = field(default_factory=list)


class UsesCode(Message):
    """The digest of a `no_python` program."""

    files: dict[str, str]


class Pulse(Message):
    idle_secs: float
    # It is in a torchft call that waits for other ranks.
    waiting: bool
    # How long it has been busy in the script, not counting while its quorum or heal was under way.
    lag_secs: float = 0.0
    # The longest that it has lately taken between two of torchft's calls, or inside one.
    pause_secs: float = 0.0
    # Its median time in a round, not counting waits for other groups.
    busy_secs: float | None = None
    # Its step, and how many allreduces it has queued on a GPU since its last vote.
    position: tuple[int, int] = (0, 0)
    # A thread of ftjobs writes the state, which says nothing of the script's progress.
    saves_in_background: bool = False
    # These would not end it at once, although the script has no handler for them.
    deferred_signals: list[int] = field(default_factory=list)


class RoundEnded(Message):
    step: int
    committed: bool
    quorum_id: int
    contributors: int
    had_enough_groups: bool = False


class RoundsFail(Message):
    error: str


class GaveBadGradients(Message):
    step: int
    quorum_id: int
    lasting: bool
    scale: float | None = None


class Spiked(Message):
    step: int
    ratio: float
    dropped: bool


class FoundNotFinite(Message):
    step: int
    entries: list[str]


class LoadedCheckpoint(Message):
    name: str


class Fetched(Message):
    step: int
    quorum_id: int
    size_bytes: int
    secs: float


class Fingerprinted(Message):
    """`agent_messages.Fingerprint` explains the fields."""

    step: int
    rank: int
    ranks: int
    members: int
    healed_at: int
    is_final: bool
    trained: str | None
    untrained: str | None = None
    changed: str | None = None
    weights_digest: int | None = None
    optimizer_digest: int | None = None
    is_isolated: bool = False


class CountsSteps(Message):
    step: int
    where: str | None = None
    signature: int | None = None


class LacksTorchft(Message):
    """The script's optimizer has stepped several times, and there is no sign of a Manager."""


class ReadsGroupCount(Message):
    pass


class FoundSave(Message):
    step: int


class BeganSave(Message):
    step: int


class Saved(Message):
    step: int
    size_bytes: int
    stall_secs: float
    secs: float


class CouldNotSave(Message):
    step: int
    error: str


class Settled(Message):
    """This rank is done with a save. `number` is that of the SaveNow that it answers, if any."""

    number: int | None
    step: int
    error: str | None = None
    has_state: bool = True


class ReachedEnd(Message):
    step: int


class Leads(Message):
    """Under `ftjobs.loop`, this group has become the leader or has ceased to be."""

    leads: bool


class Logged(Message):
    step: int
    values: dict[str, float]


class SprangTrap(Message):
    number: int


class FaultOutcome(Message):
    fault: int
    # Why it could not be delivered.
    missed: str | None = None


class Warned(Message):
    text: str


class Failing(Message):
    """The script has raised, and the process is about to exit."""

    has_traceback: bool


# The rest go from the agent to a worker.


@dataclass
class Regroup:
    """The survivors are to finish the round that began at `step`, and meet in `store`."""

    step: int
    store: str
    gone: list[int]
    # How many survive, and this group's place among them.
    size: int
    position: int


class GiveUpQuorum(Message):
    quorum_id: int
    regroup: Regroup | None = None
    # This group is one of those that the others go on without.
    left_out: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.regroup, dict):  # as it comes from JSON
            self.regroup = Regroup(**self.regroup)


class RaiseFault(Message):
    fault: int
    kind: str
    secs: float


class LayTrap(Message):
    number: int
    during: str | None
    at_step: int | None


class LiftTrap(Message):
    number: int


class Reconfigure(Message):
    """Those of HookSettings that `ftjobs set` and `ftjobs scale` can change."""

    hang_timeout_secs: float
    checkpoint_secs: float | None
    replica_count: int


class SaveNow(Message):
    """From now on, every step is to be on disk before the next. None takes that back."""

    number: int | None


class AgentLeaves(Message):
    """A signal was the scheduler's, so the agent will say when to die."""


class DumpFlightRecorder(Message):
    path: str


def encode(rank: int, message: Message) -> bytes:
    return json.dumps([rank, type(message).__name__, vars(message)], default=vars).encode() + b"\n"


def decode(line: bytes) -> tuple[int, Message]:
    try:
        rank, name, fields = json.loads(line)
        return rank, _BY_NAME[name](**fields)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"not a message of this ftjobs: {error}") from None
