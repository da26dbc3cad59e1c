"""One plain line for each event that a person watching a run wants to hear of."""

import math
from collections.abc import Callable
from datetime import datetime

from ftjobs.control.state import RunState
from ftjobs.model import events as ev
from ftjobs.model.causes import CAUSES
from ftjobs.model.faults import FAULTS
from ftjobs.model.noise import explained, last_error
from ftjobs.model.terminal import printable
from ftjobs.model.urls import lighthouse_url

_PROGRESS_SECS = 10
_SYMPTOMS = (ev.WorkerFailed, ev.HangDetected, ev.LeftBehind, ev.LaunchRetired, ev.NodeDropped)


def stamped(at: float, line: str) -> str:
    return f"{datetime.fromtimestamp(at):%H:%M:%S} {line}"


class Narrator:
    """With `progress`, it also mentions a step now and then, where no table shows them."""

    def __init__(self, state: RunState, say: Callable[[str], None], progress: bool) -> None:
        self._state = state
        self._say = say
        self._progress_at = 0.0 if progress else math.inf

    def __call__(self, event: ev.Event) -> None:
        line = self._line_for(event)
        if isinstance(event, ev.StepCommitted) and event.at - self._progress_at > _PROGRESS_SECS:
            self._progress_at = event.at
            line = f"step {event.step}, {event.contributors} of {self._state.replica_count} groups"
        if line:
            self._say(stamped(event.at, line))

    def _line_for(self, event: ev.Event) -> str | None:
        return line_for(event)


class CalmNarrator(Narrator):
    """For a console: one line for each incident. `ftjobs logs --runner` has the rest."""

    def __init__(self, state: RunState, say: Callable[[str], None], progress: bool) -> None:
        super().__init__(state, say, progress)
        # By group, the latest fault that is meant to bring it down.
        self._blows: dict[int | None, ev.FaultInjected] = {}
        self._broken_checks: set[ev.Check] = set()

    def _line_for(self, event: ev.Event) -> str | None:
        match event:
            case ev.FaultInjected() if FAULTS[event.kind].ends_attempt:
                self._blows[event.group] = event
            case ev.FaultSurvived() | ev.FaultMissed():
                self._blows = {g: b for g, b in self._blows.items() if b.fault != event.fault}
            case ev.AttemptStarted():
                self._blows.pop(event.group, None)
                if not event.finale:
                    return None
            case ev.StateSaved() if not (self._state.stopping or self._state.rolling_back):
                return None
            case ev.NodeChecked(problem=None):
                self._broken_checks.discard(event.check)
            case ev.CheckOverruled():
                if event.check in self._broken_checks:
                    return None
                self._broken_checks.add(event.check)
            case ev.LaunchRetired(cause="unfit") | ev.NodeDropped(cause="unfit"):
                return line_for(event)  # no injected fault explains that
            case ev.GroupEvent() if isinstance(event, _SYMPTOMS):
                blow = self._blows.get(event.group)
                if blow and not _is_scripts_own(event, blow):
                    return None
            case ev.StateHeld() if past := self._state.so_far.trouble_of.get(event.group):
                back = f"back at step {event.step}, after {past.back_after_secs or 0:.1f} s"
                return f"group {event.group}: {back}; that cost the run {past.stall_secs:.1f} s"
            case ev.LaunchSubmitted() | ev.StateHeld() | ev.ServiceReady():
                if self._state.high_water > 0:
                    return None
        return line_for(event)


def _is_scripts_own(event: ev.Event, blow: ev.FaultInjected) -> bool:
    """A script that catches a fault can go on to fail in a way of its own."""
    if not (FAULTS[blow.kind].may_pass and isinstance(event, ev.WorkerFailed)):
        return False
    return bool(last_error(event.log_tail, or_last_words=False))


def line_for(event: ev.Event) -> str | None:
    line = _narrate(event)
    if line and isinstance(event, ev.GroupEvent):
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
        case ev.NodeDropped():
            return f"giving up node {event.node}: {event.detail or event.cause}"
        case ev.SpareTaken():
            return f"the spare on {event.host or 'another host'} is now its node {event.node}"
        case ev.CheckOverruled():
            return f"warning: {event.detail}"
        case ev.AttemptStarted(finale=True):
            return "running the script's end as group 0, with the final state"
        case ev.AttemptStarted() if event.attempt > 0:
            return f"restart {event.attempt}"
        case ev.ServiceReady() if event.group == ev.LIGHTHOUSE:
            return f"listening at {lighthouse_url(event.address)}"
        case ev.StateHeld():
            return f"training, at step {event.step}"
        case ev.RoundsFailing():
            return f"its rounds keep failing: {event.error}"
        case ev.AttemptStopping(cause="cannot-commit" | "bad-gradients" | "diverged"):
            return event.detail
        case ev.WorkerFailed():
            return explained(event.detail, event.log_tail)
        case ev.LeftBehind():
            return f"left behind: {event.detail}"
        case ev.BadGradients(scale=None) | ev.GradientSpiked(dropped=True):
            return f"{event.detail}, so nobody commits it"
        case ev.HangDetected() | ev.GradientSpiked() | ev.Straggling() | ev.LeftEarly():
            return event.detail
        case ev.StragglingEnded():
            return "it keeps up with its peers again"
        case ev.StateDiffered():
            return f"{ev.groups_label(event.suspects)}: {event.detail}; it is to heal"
        case ev.ModelFailed():
            return f"the verdict is a fail: {event.message}"
        case ev.OwnCountSeen() if event.step and event.where:
            return f"warning: {event.detail}, so it cannot tell where training ends"
        case ev.RestartRequested(for_count=True):
            return "restarting the groups in turn, to give their script the new number of groups"
        case ev.StateNotFinite():
            return f"its state is not finite at step {event.step}: {', '.join(event.entries[:3])}"
        case ev.AttemptStopping(cause="completed"):
            return "finished"
        case ev.StateSaved():
            return f"saved step {event.step}"
        case ev.SaveFailed():
            return f"warning: step {event.step} was not saved: {event.error}"
        case ev.StopRefused():
            return f"training goes on: {event.reason}"
        case ev.GroupAbandoned():
            return f"given up: {event.reason}"
        case ev.RollbackStarted():
            return f"no group holds step {event.step} any more"
        case ev.RollbackEnded():
            return f"going on from step {event.step}"
        case ev.Scaled():
            why = f" again, because {event.reason}" if event.reason else ""
            return f"scaling to {event.replica_count} group(s){why}"
        case ev.SettingsChanged():
            return f"set {event.detail}"
        case ev.TurnBegan():
            return "restarting it, in its turn"
        case ev.TurnEnded(error=str(error)):
            return f"its restart failed, so no other group is touched: {error.splitlines()[0]}"
        case ev.CodeSeen() if event.changed:
            return f"warning: {event.detail}, and it runs the new code; `snapshot` prevents that"
        case ev.GroupsGathered(step=int(step)):
            return f"going on from step {step}"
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
