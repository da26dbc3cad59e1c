"""One plain line for each event that a person watching a run wants to hear of."""

import math
from collections.abc import Callable
from datetime import datetime

from ftjobs.control.state import RunState
from ftjobs.model import events as ev
from ftjobs.model.causes import CAUSES
from ftjobs.model.terminal import printable

_PROGRESS_SECS = 10
_ABOUT_A_GROUP = (ev.LaunchEvent, ev.AttemptEvent, ev.GroupAbandoned, ev.LeftEarly)


def stamped(at: float, line: str) -> str:
    return f"{datetime.fromtimestamp(at):%H:%M:%S} {line}"


class Narrator:
    """With `progress`, it also mentions a step now and then, where no table shows them."""

    def __init__(self, state: RunState, say: Callable[[str], None], progress: bool) -> None:
        self._state = state
        self._say = say
        self._progress_at = 0.0 if progress else math.inf

    def __call__(self, event: ev.Event) -> None:
        line = _line_for(event)
        if isinstance(event, ev.StepCommitted) and event.at - self._progress_at > _PROGRESS_SECS:
            self._progress_at = event.at
            line = f"step {event.step}, {event.contributors} of {self._state.replica_count} groups"
        if line:
            self._say(stamped(event.at, line))


def _line_for(event: ev.Event) -> str | None:
    line = _narrate(event)
    if line and isinstance(event, _ABOUT_A_GROUP):
        line = f"{ev.group_label(event.group)}: {line}"
    return line and printable(line)


def _narrate(event: ev.Event) -> str | None:
    match event:
        case ev.RunnerStarted() if event.generation > 1:
            return f"runner {event.generation} has taken over"
        case ev.LaunchRequested(inside=(int(host), _)):
            return f"starting inside the job of group {host}, because it gets none of its own"
        case ev.LaunchSubmitted():
            return f"submitted as job {event.job_id}"
        case ev.SubmitFailed():
            return f"not submitted: {event.message}"
        case ev.JobSeen() if event.reason and not event.running:
            return f"queued: {event.reason}"
        case ev.LaunchRetired() if event.cause != "not-submitted" and not CAUSES[event.cause].quiet:
            return f"giving up its job: {event.detail or event.cause}"
        case ev.AttemptStarted() if event.attempt > 0:
            return f"restart {event.attempt}"
        case ev.ServiceReady() if event.group == ev.LIGHTHOUSE:
            return f"listening at http://{event.address}"
        case ev.StateHeld():
            return f"training, at step {event.step}"
        case ev.RoundsFailing():
            return f"its rounds keep failing: {event.error}"
        case ev.AttemptStopping(cause="cannot-commit" | "bad-gradients"):
            return event.detail
        case ev.WorkerFailed():
            return event.detail + _last_error(event.log_tail)
        case ev.LeftBehind():
            return f"left behind: {event.detail}"
        case ev.HangDetected() | ev.GradientSpiked() | ev.Straggling() | ev.LeftEarly():
            return event.detail
        case ev.BadGradients():
            return f"{event.detail}, so nobody commits it"
        case ev.StragglingEnded():
            return "it keeps up with its peers again"
        case ev.StateNotFinite():
            return f"its state is not finite at step {event.step}: {', '.join(event.entries[:3])}"
        case ev.AttemptStopping(cause="completed"):
            return "finished"
        case ev.GroupAbandoned():
            return f"given up: {event.reason}"
        case ev.RollbackStarted():
            return f"no group holds step {event.step} any more"
        case ev.RollbackEnded():
            return f"going on from step {event.step}"
        case ev.Scaled():
            return f"scaling to {event.replica_count} group(s)"
        case ev.FaultInjected():
            where = "" if event.group in (None, ev.LIGHTHOUSE) else f" in group {event.group}"
            return f"fault injected: {event.kind}{where}"
        case ev.FaultMissed():
            return f"fault not delivered: {event.reason}"
        case ev.Notice():
            return f"warning: {event.message}"
        case ev.RunEnding() if event.outcome != "succeeded":
            return "stopping"
    return None


def _last_error(log_tail: str) -> str:
    """The last traceback in a log, if the log ends with one."""
    lines = log_tail.splitlines()
    heads = ("Traceback (most recent call last):", "Fatal Python error")
    starts = [i for i, line in enumerate(lines) if any(head in line for head in heads)]
    return "".join(f"\n    {line}" for line in lines[starts[-1] :]) if starts else ""
