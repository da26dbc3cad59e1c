"""What each fault is, as far as the punisher and the runner need to know."""

from dataclasses import dataclass
from typing import Literal

from ftjobs.model.events import FaultKind


@dataclass(frozen=True)
class FaultTraits:
    hits: Literal["job", "node", "rank", "relay", "control"]
    # A fatal fault costs the group its state, so it is kept from the last holder.
    fatal: bool
    # How long it lasts, or the grace that it gives, unless the punisher says otherwise.
    secs: float | None = None
    # Raised from inside the worker, so the script must have made its Manager.
    in_process: bool = False
    # It is fatal as a rule, but a script can catch it or outlast it.
    may_pass: bool = False

    @property
    def ends_attempt(self) -> bool:
        """Killing the lighthouse costs no state, but does end the lighthouse's attempt."""
        return self.fatal or self.hits == "control"


FAULTS: dict[FaultKind, FaultTraits] = {
    "cancel": FaultTraits("job", fatal=True),
    "preempt": FaultTraits("job", fatal=True, secs=5),
    "kill-node": FaultTraits("node", fatal=True),
    "freeze-node": FaultTraits("node", fatal=True, secs=30, may_pass=True),
    "sigkill": FaultTraits("rank", fatal=True),
    "sigterm": FaultTraits("rank", fatal=True, secs=5, may_pass=True),
    "segfault": FaultTraits("rank", fatal=True, in_process=True),
    "exception": FaultTraits("rank", fatal=True, in_process=True, may_pass=True),
    "oom": FaultTraits("rank", fatal=True, in_process=True, may_pass=True),
    "pause": FaultTraits("rank", fatal=False, secs=5),
    "deadlock": FaultTraits("rank", fatal=True, in_process=True),
    "slow": FaultTraits("rank", fatal=False, secs=10, in_process=True),
    "nan": FaultTraits("rank", fatal=False, in_process=True),
    "spike": FaultTraits("rank", fatal=False, in_process=True),
    "corrupt": FaultTraits("rank", fatal=False, in_process=True),
    "collective-error": FaultTraits("rank", fatal=False, in_process=True),
    "abort-comms": FaultTraits("rank", fatal=False, in_process=True),
    "kill-comms-process": FaultTraits("rank", fatal=False, in_process=True),
    "partition": FaultTraits("relay", fatal=False, secs=5),
    "lighthouse": FaultTraits("control", fatal=False),
    "runner": FaultTraits("control", fatal=False),
}
