"""Turns what the relay and the hooks see of one attempt's training into reports."""

from collections.abc import Callable
from typing import Any, Protocol

from ftjobs.agent.relay.quorums import Quorum
from ftjobs.model import events
from ftjobs.model import worker_messages as messages
from ftjobs.model.agent_messages import Report, Round, to_ranges

# This many members report each round at once. The others report with their next pulse.
_SPOKESMEN = 2
# They wait this long, because right at the commit every worker needs a core for its next step.
_SPOKESMAN_DELAY_SECS = 0.03


class Curves(Protocol):
    def note_round(self, step: int | None) -> None: ...
    def read_soon(self) -> None: ...


class RoundWatcher:
    """The relay calls this at each quorum, and the hooks at each commit."""

    def __init__(
        self,
        whose: dict[str, Any],
        report: Callable[[Report], None],
        broken: Callable[[messages.GiveUpQuorum], None],
        curves: Curves,
    ) -> None:
        self._whose, self._report, self.broken, self._curves = whose, report, broken, curves
        self._healed_step = -1
        self._last: Quorum | None = None
        # A rank's report can arrive after the next quorum has.
        self._members: dict[int, list[int]] = {}
        self._in_step = self._has_met_strangers = False
        self._failures = 0
        self.hooks_report_rounds = False
        self.healing = False
        # Under `ftjobs.loop`, where only the leader prints.
        self.leads: bool | None = None

    @property
    def quorum_id(self) -> int:
        return self._last.quorum_id if self._last else -1

    def asked(self, step: int) -> None:
        self.healing = False
        if self._last and not self.hooks_report_rounds:
            best = self._last.best_step
            ahead = sum(member_step == best for member_step in self._last.steps.values())
            self.round_ended(messages.RoundEnded(best + 1, step > best, self.quorum_id, ahead))
            self._failures = 0 if step > best else self._failures + 1
            if self._failures == 2:
                error = "without hooks, only the program's own log can say why"
                self._report(events.RoundsFailing(**self._whose, rank=0, error=error))
        self._curves.read_soon()

    def offered(self, step: int) -> None:
        self._report(events.StepOffered(**self._whose, step=step))

    def met_strangers(self) -> None:
        if not self._has_met_strangers:
            message = (
                "a group that is not this run's has come to the lighthouse. Nobody trains with it, "
                "but quorums may wait for it: stop it, or give each run a lighthouse of its own"
            )
            self._report(events.Notice(message=message))
        self._has_met_strangers = True

    def granted(self, quorum: Quorum, replica_id: str) -> None:
        if self._last is None:
            self._report(events.QuorumJoined(**self._whose))
        self._last = quorum
        self._members[quorum.quorum_id] = sorted(quorum.groups)
        if len(self._members) > 4:
            del self._members[next(iter(self._members))]
        self.healing = quorum.steps[replica_id] < quorum.best_step
        if self.healing:
            self._in_step, self._healed_step = False, quorum.best_step + 1
            source = quorum.source_for(replica_id)
            self._report(events.HealStarted(**self._whose, step=quorum.best_step, source=source))

    def round_ended(self, ended: messages.RoundEnded) -> None:
        if ended.quorum_id not in self._members:
            message = "the script ignores TORCHFT_LIGHTHOUSE, so ftjobs cannot see its steps"
            self._report(events.Notice(message=message))
            return
        members = self._members[ended.quorum_id]
        delay = _SPOKESMAN_DELAY_SECS if self._whose["group"] in members[:_SPOKESMEN] else None
        report = Round(**self._whose, **vars(ended), members=to_ranges(members))
        report.send_after_secs = delay if self._in_step else 0
        self._report(report)
        self._in_step |= ended.committed
        # One group's curves are enough. In the step that it heals in, its loss is of stale weights.
        leads = members[:1] == [self._whose["group"]] and ended.step != self._healed_step
        is_wanted = leads if self.leads is None else self.leads
        self._curves.note_round(ended.step if is_wanted and ended.committed else None)
