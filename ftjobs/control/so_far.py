"""How a run has done so far, kept up as its events come. The report has the exact figures."""

import collections
import statistics
from dataclasses import dataclass

from ftjobs.model import events as ev
from ftjobs.model.causes import CAUSES

_GAPS_KEPT, _MIN_GAPS = 50, 3
_POINTS_KEPT = 128
_INCIDENTS_KEPT = 5


@dataclass
class Trouble:
    """One group's, until it commits again."""

    at: float
    group: int
    cause: str
    detail: str
    back_after_secs: float | None = None
    # How much longer than usual the run's steps took meanwhile.
    stall_secs: float = 0.0


class SoFar:
    def __init__(self) -> None:
        self.curves: dict[str, float | None] = {}
        self.losses: list[tuple[int, float]] = []
        self.troubles: collections.deque[Trouble] = collections.deque(maxlen=_INCIDENTS_KEPT)
        # By group, the latest.
        self.trouble_of: dict[int, Trouble] = {}
        self._open: dict[int, Trouble] = {}
        self._gaps: collections.deque[float] = collections.deque(maxlen=_GAPS_KEPT)
        self._last: ev.StepCommitted | None = None
        # The latest useful steps, the time of the earlier ones, and the time of the whole run.
        self._steps = self._earlier_secs = self._secs = 0.0
        self._loss_stride = 1

    @property
    def step_secs(self) -> float | None:
        return statistics.median(self._gaps) if len(self._gaps) >= _MIN_GAPS else None

    @property
    def goodput(self) -> float | None:
        if not (self._secs and (step_secs := self.step_secs)):
            return None
        return min(1, max(0, self._earlier_secs + self._steps * step_secs) / self._secs)

    def note_commit(self, event: ev.StepCommitted, share: float) -> None:
        """`share` is the part of a whole step that it counts for."""
        last, self._last = self._last, event
        if last is None:
            return
        self._secs += (gap := event.at - last.at)
        self._steps += share * max(1, event.step - last.step)
        is_calm = event.quorum_id == last.quorum_id and event.step == last.step + 1
        if is_calm and not (self._open and self.step_secs):
            self._gaps.append(gap)
        elif self._open and (step_secs := self.step_secs):
            for trouble in self._open.values():
                trouble.stall_secs += max(0, gap - step_secs)
        if self._steps >= _GAPS_KEPT:
            self._count_steps_as_time()

    def note(self, event: ev.Event) -> None:
        match event:
            case ev.CurvesRead():
                self.curves |= event.values
                self._note_loss(event.step, event.values.get("loss"))
            case ev.AttemptStopping() if CAUSES[event.cause].final:
                self._open.pop(event.group, None)
            case ev.AttemptStopping() if event.group >= 0:
                self._begin(Trouble(event.at, event.group, event.cause, event.detail))
            case ev.LeftBehind():
                self._begin(Trouble(event.at - event.lag_secs, event.group, "behind", event.detail))
            case ev.StateHeld():
                if trouble := self._open.pop(event.group, None):
                    trouble.back_after_secs = max(0, event.at - trouble.at)
                else:
                    self.trouble_of.pop(event.group, None)
            case ev.GroupAbandoned():
                self._open.pop(event.group, None)
            case ev.RollbackEnded() if self._last:
                self._steps -= max(0, self._last.step - event.step)
                self.losses = [point for point in self.losses if point[0] <= event.step]
            case ev.Scaled():
                self._count_steps_as_time()
                self._gaps.clear()
                self._open = {n: each for n, each in self._open.items() if n < event.replica_count}

    def _count_steps_as_time(self) -> None:
        """So that a later change of pace does not change what these steps were worth."""
        self._earlier_secs += self._steps * (self.step_secs or 0)
        self._steps = 0

    def _begin(self, trouble: Trouble) -> None:
        if trouble.group not in self._open:
            self._open[trouble.group] = self.trouble_of[trouble.group] = trouble
            self.troubles.append(trouble)

    def _note_loss(self, step: int, loss: float | None) -> None:
        """The points thin out, so that a few of them cover the whole run."""
        if loss is not None and (not self.losses or step >= self.losses[-1][0] + self._loss_stride):
            self.losses.append((step, loss))
        if len(self.losses) > _POINTS_KEPT:
            self.losses = self.losses[::2]
            self._loss_stride = self.losses[-1][0] - self.losses[-2][0]
