"""The faults that a check injects, in their order."""

from typing import NamedTuple

from ftjobs.model.client_messages import Inject
from ftjobs.model.events import FaultKind, Moment


class Strike(NamedTuple):
    name: str
    kind: FaultKind
    # None hits whichever group gets to that moment first, or all if there is no moment.
    group: int | None = 1
    during: Moment | None = None
    at_step: int | None = None

    @property
    def needs_a_heal(self) -> bool:
        return self.during in ("heal", "heal-source")

    @property
    def hits_all(self) -> bool:
        return self.group is None and not self.during

    def request(self, groups: int) -> Inject:
        return Inject(
            kind=self.kind,
            groups=[*range(groups)] if self.group is None else [self.group],
            rank=0,
            during=self.during,
            at_step=self.at_step,
            allow_last_holder=True,
            stays_laid=True,
        )

    def command(self) -> str:
        words = ["kill_all" if self.hits_all else "kill_one", "--fault", self.kind]
        flags = {"--group": self.group, "--during": self.during, "--at-step": self.at_step}
        words += [f"{flag} {value}" for flag, value in flags.items() if value is not None]
        command = f"ftjobs punish {' '.join(words)}"
        return f"{command} & {CAUSES_A_HEAL.command()}" if self.needs_a_heal else command


CAUSES_A_HEAL = Strike("", "sigkill")
HANG = Strike("a hang", "deadlock")
NAN = Strike("a NaN", "nan")
WHILE_SAVING = Strike("a kill while a checkpoint is written", "sigkill", None, "checkpoint")
STRIKES = [
    Strike("a kill in the forward pass", "sigkill", 0, "forward"),
    Strike("a kill inside the allreduce", "sigkill", 1, "allreduce"),
    Strike("a kill at the vote", "sigkill", 1, "vote"),
    Strike("a kill after the commit", "sigkill", 1, "commit"),
    Strike("a kill while it heals", "sigkill", 1, "heal"),
    Strike("a kill while it serves a heal", "sigkill", None, "heal-source"),
    WHILE_SAVING,
    HANG,
    NAN,
    Strike("a failed collective", "collective-error"),
    Strike("an aborted communicator", "abort-comms"),
    Strike("the loss of every group", "sigkill", None),
]
