"""The phases of an attempt. The runner and the report follow them by the same table."""

import enum
from dataclasses import dataclass, field

from ftjobs.model import events as ev
from ftjobs.model.causes import Reason


class Phase(enum.Enum):
    STARTING = enum.auto()
    # It has asked for its first quorum, and then it has got it.
    ASKING = enum.auto()
    JOINED = enum.auto()
    HEALING = enum.auto()
    TRAINING = enum.auto()
    # The others waited for it long enough, and go on without it.
    BEHIND = enum.auto()
    STOPPING = enum.auto()
    ENDED = enum.auto()


_RUNNING = set(Phase) - {Phase.STOPPING, Phase.ENDED}
# For each event, the phases that it moves an attempt from, and the one that it moves it to.
_TRANSITIONS: dict[type[ev.AttemptEvent], tuple[set[Phase], Phase]] = {
    ev.StepOffered: ({Phase.STARTING}, Phase.ASKING),
    ev.QuorumJoined: ({Phase.STARTING, Phase.ASKING}, Phase.JOINED),
    ev.HealStarted: (_RUNNING, Phase.HEALING),
    ev.StateHeld: (_RUNNING, Phase.TRAINING),
    ev.LeftBehind: (_RUNNING, Phase.BEHIND),
    ev.AttemptStopping: (_RUNNING, Phase.STOPPING),
    ev.AttemptEnded: (set(Phase), Phase.ENDED),
}


@dataclass(kw_only=True)
class Lifecycle:
    phase: Phase = Phase.STARTING
    # When each phase was first reported. A report that is too late to change the phase counts too.
    reached: dict[Phase, float] = field(default_factory=dict)
    stop: Reason | None = None

    @property
    def running(self) -> bool:
        return self.stop is None

    def follow(self, event: ev.AttemptEvent) -> None:
        if transition := _TRANSITIONS.get(type(event)):
            sources, target = transition
            self.phase = target if self.phase in sources else self.phase
            self.reached.setdefault(target, event.at)
        if isinstance(event, ev.AttemptStopping) and self.running:
            self.stop = Reason(event.cause, event.detail, event.at, event.rank)
