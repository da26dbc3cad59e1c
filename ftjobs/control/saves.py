"""What the runner knows of the state that is saved on disk."""

from dataclasses import dataclass, field

from ftjobs.control.attempts import Attempt
from ftjobs.model import events as ev
from ftjobs.model.dead_ends import DeadEnd


@dataclass
class Saves:
    # The newest whole one.
    step: int = 0
    writer: Attempt | None = None
    # This run has saved one itself, and did not only find that of an earlier run.
    has_own: bool = False
    # Since then.
    failure: ev.SaveFailed | None = None
    # The groups' state agreed up to this step. Once it is in doubt, no later step counts.
    verified_step: int = 0
    in_doubt: bool = False
    # By group, a dead attempt that the run has yet to go on without, and whether it fell silent.
    strays: dict[int, tuple[int, bool]] = field(default_factory=dict)
    dead_ends: list[DeadEnd] = field(default_factory=list)
    # A group fell silent together with the lighthouse, so it may have trained on by itself.
    doubts_checkpoints: bool = False


@dataclass
class Stopping:
    """One request to stop, from when it is made until it is carried out or refused."""

    number: int
    request: ev.StopRequested
    # By group, the latest answer.
    answers: dict[int, ev.SaveSettled] = field(default_factory=dict)
