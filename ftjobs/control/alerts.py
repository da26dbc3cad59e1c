"""What is worth a notification, and when it is sent."""

from dataclasses import dataclass, field

from ftjobs.control.state import RunState
from ftjobs.control.status import last_words
from ftjobs.model import events as ev
from ftjobs.model.client_messages import RunStatus
from ftjobs.model.config import NotifyEvent
from ftjobs.model.noise import last_error
from ftjobs.model.notifications import Notification
from ftjobs.model.terminal import printable

_QUIET_SECS = 600
_MAX_ERROR_CHARACTERS = 2000


@dataclass
class _Topic:
    sent_at: float = -_QUIET_SECS
    waiting: list[Notification] = field(default_factory=list)


class Alerts:
    """The first of each kind is due at once. Its repeats are summed up every ten minutes."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._topics: dict[NotifyEvent, _Topic] = {}
        self._stalled_after: float | None = None

    def note(self, event: ev.Event) -> None:
        state = self._state
        match event:
            case ev.GroupAbandoned() | ev.LeftEarly():
                group = state.groups[event.group]
                message = f"{ev.group_label(event.group)} was given up: {group.abandoned}"
                tail = group.log_tail if isinstance(event, ev.GroupAbandoned) else ""
                self.add("given-up", message, tail)
            case ev.SaveFailed():
                risk = f"{state.step - state.saves.step} step(s) are at risk"
                self.add("save-failed", f"the state cannot be saved, so {risk}: {event.error}")
            case ev.StateDiffered():
                steps = f"it may have touched the steps after {event.since}"
                self.add("differs", f"{ev.groups_label(event.suspects)}: {event.detail}; {steps}")
            case ev.RollbackStarted():
                causes = [a.stop for g in state.trainers() if (a := g.attempt) and a.stop]
                last = max(causes, key=lambda reason: reason.at, default=None)
                why = f"; the last went because {last.detail or last.cause}" if last else ""
                message = f"no group holds step {event.step} any more, so it rolls back{why}"
                crashed = last is not None and last.cause == "crashed"
                self.add("rollback", message, state.last_log_tail if crashed else "")

    def may_be_stalled(self, now: float) -> bool:
        state = self._state
        overdue = state.step_at and now - state.step_at > state.plan.recovery.hang_timeout_secs
        return bool(overdue) and self._stalled_after != state.step_at

    def note_status(self, status: RunStatus) -> None:
        if status.state in ("stalled", "recovering"):
            self._stalled_after = self._state.step_at
            parts = [
                f"no step for {status.secs_since_commit:.0f} s",
                f"it waits for {status.waiting_for}",
                status.message,
            ]
            one_is_down = any(group.setback for group in self._state.trainers())
            tail = self._state.last_log_tail if one_is_down else ""
            self.add("stall", "; ".join(filter(None, parts)), tail)

    def note_end(self, ending: ev.RunEnding) -> None:
        self.add("ended", f"{ending.outcome}: {last_words(self._state, ending)}", ending.log_tail)

    def add(self, event: NotifyEvent, message: str, log_tail: str = "") -> None:
        state = self._state
        notification = Notification(
            event=event,
            run_id=state.plan.run_id,
            name=state.plan.name,
            step=state.step,
            outcome=state.ending.outcome if state.ending else None,
            message=printable(message),
            error="\n".join(last_error(log_tail))[-_MAX_ERROR_CHARACTERS:],
        )
        self._topics.setdefault(event, _Topic()).waiting.append(notification)

    def take_due(self, now: float, everything: bool = False) -> list[Notification]:
        due = []
        for topic in self._topics.values():
            if topic.waiting and (everything or now - topic.sent_at >= _QUIET_SECS):
                due.append(topic.waiting[-1].model_copy(update={"count": len(topic.waiting)}))
                topic.sent_at, topic.waiting = now, []
        return due
