"""Takes a script through faults. If it is too short for all of them, it is run several times."""

import math
import time
from collections.abc import Callable

from ftjobs.api._checking import judging, strikes
from ftjobs.api._checking.judging import FailedError
from ftjobs.api._checking.strikes import Strike
from ftjobs.api._checking.trial import Trial
from ftjobs.api._run import Run
from ftjobs.model import events as ev
from ftjobs.model.config import RunConfig
from ftjobs.model.faults import FAULTS

# Before the first fault; for the fault to strike; and together afterwards.
_FIRST_STEPS, _STRIKE_STEPS, _RECOVERY_STEPS = 3, 4, 3
_STEPS_A_FAULT = 9
MIN_STEPS = _FIRST_STEPS + _STEPS_A_FAULT + 2
# The groups' fingerprints come a moment after their commit.
_COMPARISON_SECS = 2
# A save is written beside the steps, and may take a while to begin.
_LAST_CHANCE_SECS = 20


class NotDeliveredError(FailedError):
    """The script has done nothing wrong, so the check goes on."""


class Faulty:
    def __init__(
        self, config: RunConfig, clean: Trial, start: Callable[[RunConfig, Run | None], Trial]
    ) -> None:
        self._config, self._clean, self._start = config, clean, start
        self.last_step = clean.state.step if clean.state.ended else None
        commits = clean.of(ev.StepCommitted)
        self._step_secs = (commits[-1].at - commits[0].at) / len(commits)
        start_secs = commits[0].at - clean.of(ev.AttemptStarted)[0].at
        self._patience_secs = 120 + 5 * start_secs + 30 * self._step_secs
        self.trial: Trial | None = None
        # Those that have run to the script's end.
        self.ended: list[Trial] = []

    def inject(self, strike: Strike) -> str:
        trial = self._with_room()
        since, usual = len(trial.events), self._config.recovery
        if strike is strikes.HANG:
            trial.set(hang_timeout_secs=max(3, 3 * self._clean.state.longest_recent_gap.secs))
        if strike is strikes.WHILE_SAVING:
            trial.set(checkpoint_secs=0.001)
        try:
            self._strike(trial, strike, since)
            if strike is strikes.HANG:
                self._wait(trial, since, lambda: trial.of(ev.HangDetected, since), "the hang's end")
        finally:
            if strike in (strikes.HANG, strikes.WHILE_SAVING) and not trial.state.ending:
                trial.set(**usual.model_dump(include={"hang_timeout_secs", "checkpoint_secs"}))
        self._recover(trial, since)
        if strike is strikes.NAN and any(each.scale for each in trial.of(ev.BadGradients, since)):
            trial.run.stop(force=True)  # its GradScaler has skipped a step that the clean one took
            self.trial = None
        return _outcome(trial, since)

    def stop_and_continue(self) -> str:
        earlier = self._with_room()
        step = earlier.run.stop().step
        folder = {"checkpoint_dir": earlier.run.settings()["checkpoint_dir"]}
        self.trial = trial = self._start(
            self._paused_at(step).model_copy(update=folder), earlier.run
        )
        self._recover(trial, 0)
        resumed = trial.of(ev.StepCommitted)[0].step - 1
        detail = f"it stopped at step {step}, and went on from step {resumed}"
        if resumed != step and self._config.recovery.checkpoints:
            raise FailedError(detail)
        return detail

    def kill_before_the_end(self, strike: Strike) -> str:
        trial = self.trial or self._with_room()
        since = len(trial.events)
        trial.run._access.call(strike.request(self._config.replica_count))
        self._run_to_the_end(trial, since)
        if not trial.of(ev.FaultDelivered, since):
            raise NotDeliveredError("the fault was not delivered before the script's end")
        return f"it ends at step {self.last_step}, as the clean run does"

    def _paused_at(self, step: int) -> RunConfig:
        # After a rollback, our own kills would use up a smaller budget.
        recovery = {"pause_at_step": step, "max_restarts_without_progress": 100}
        return self._config.with_changes({"recovery": recovery})

    def _with_room(self) -> Trial:
        trial, last = self.trial, self.last_step
        if trial and last and trial.state.step + _STEPS_A_FAULT > last - 2:
            self._run_to_the_end(trial, len(trial.events))
        if self.trial is None:
            self.trial = trial = self._start(self._paused_at(1), None)
            self._recover(trial, 0)
            if (first := trial.of(ev.StepCommitted)[0].step) > 1:
                advice = "keep its checkpoints in $FTJOBS_CHECKPOINT_DIR, which is new for each run"
                raise FailedError(f"a new run began at step {first}, from an earlier one", advice)
        return self.trial

    def _strike(self, trial: Trial, strike: Strike, since: int) -> None:
        last_chance, hopeless_at = trial.state.step + _STRIKE_STEPS, math.inf

        def inject(each: Strike) -> None:
            request = each.request(self._config.replica_count)
            self._wait(trial, since, lambda: not trial.run._access.call(request).wait, "its turn")

        def has_struck() -> bool:
            nonlocal hopeless_at
            faults = {
                e.fault for e in trial.of(ev.FaultInjected, since) if e.during == strike.during
            }
            if missed := [each for each in trial.of(ev.FaultMissed, since) if each.fault in faults]:
                raise NotDeliveredError(f"the fault was not delivered: {missed[0].reason}")
            if any(each.fault in faults for each in trial.of(ev.FaultDelivered, since)):
                return True
            is_waiting = self._is_waiting(trial)
            if not (is_waiting and trial.state.step >= last_chance):
                hopeless_at = time.monotonic() + _LAST_CHANCE_SECS
                if is_waiting and (not faults or FAULTS[strike.kind].in_process):
                    trial.allow(trial.state.step + 1)
            elif time.monotonic() > hopeless_at:
                raise NotDeliveredError("the fault was not delivered: no rank came to that moment")
            return False

        inject(strike)
        if strike.needs_a_heal:
            inject(strikes.CAUSES_A_HEAL)
        self._wait(trial, since, has_struck, "the fault")
        if not strike.hits_all:  # the others take a step by themselves, if they can
            trial.allow(max(trial.allowed or 0, trial.state.step) + 1)

    def _recover(self, trial: Trial, since: int) -> None:
        """Until all groups have trained together again, and have been compared."""
        idle_since = time.monotonic()

        def has_recovered() -> bool:
            nonlocal idle_since
            steps = self._steps_together(trial, since)
            is_enough = len(steps) >= _RECOVERY_STEPS
            if not self._is_waiting(trial):
                idle_since = time.monotonic()
            elif is_enough and any(e.step >= steps[0] for e in trial.of(ev.StateCompared, since)):
                return True
            elif not is_enough or time.monotonic() - idle_since > _COMPARISON_SECS:
                trial.allow(trial.state.step + 1)
            return False

        self._wait(trial, since, has_recovered, "all groups to train together")
        for group in trial.state.trainers():
            attempts = range(0 if trial.state.plan.continues else 1, group.attempt_count)
            if restarts := [trial.batches(group.number, each) for each in attempts]:
                clean = self._clean.batches(group.number, 0)
                judging.require_that_nothing_begins_again(clean, restarts)

    def _steps_together(self, trial: Trial, since: int) -> list[int]:
        """Those of the latest quorum, if it has all groups and came after the last trouble."""
        commits: list[ev.StepCommitted] = []
        for event in trial.events[since:]:
            if isinstance(event, ev.FaultDelivered | ev.AttemptStopping):
                commits = []
            elif isinstance(event, ev.StepCommitted):
                commits = [*(each for each in commits if each.quorum_id == event.quorum_id), event]
        return [each.step for each in commits if each.contributors == self._config.replica_count]

    def _is_waiting(self, trial: Trial) -> bool:
        """All groups are up, and have taken the steps that they were allowed."""
        delivered = {each.fault for each in trial.of(ev.FaultDelivered)}
        fatal = (each for each in trial.of(ev.FaultInjected) if FAULTS[each.kind].fatal)
        doomed = {(each.group, each.attempt) for each in fatal if each.fault in delivered}
        # Under LocalSGD and DiLoCo, a group is restarted for a NaN.
        doomed |= {(each.group, each.attempt) for each in trial.of(ev.BadGradients) if each.lasting}
        running = {(n, each.number) for n, each in trial.state.running_attempts().items()}
        if doomed & running or not trial.all_are_up():
            return False
        if trial.of(ev.RollbackEnded) and trial.state.step + 1 < (trial.allowed or 0):
            trial.allow(trial.state.step + 1)
        return trial.state.step >= (trial.allowed or 0)

    def _run_to_the_end(self, trial: Trial, since: int) -> None:
        def has_ended() -> bool:
            if trial.state.step > last:
                detail = f"it trains past step {last}, where the clean run ended"
                raise FailedError(detail, judging.END_BY_THE_STEP)
            return trial.state.ended

        last = self.last_step or 0
        trial.allow(last + 1)
        more_secs = 3 * (self._clean.state.last_event_at - self._clean.of(ev.StepCommitted)[0].at)
        self._wait(trial, since, has_ended, "its end", more_secs)
        if trial.state.step < last:
            detail = f"it ends at step {trial.state.step}, and the clean run at step {last}"
            raise FailedError(detail, judging.END_BY_THE_STEP)
        self.ended, self.trial = [*self.ended, trial], None

    def _wait(
        self, trial: Trial, since: int, until: Callable[[], object], what: str, more_secs: float = 0
    ) -> None:
        def holds() -> object:
            judging.require_a_sound_model(trial)
            judging.require_no_other_failure(trial, since)
            return until()

        if not trial.wait(holds, patience_secs := self._patience_secs + more_secs):
            if trial.state.ended:
                detail = f"it ends at step {trial.state.step}, before the clean run does"
                raise FailedError(detail, judging.END_BY_THE_STEP)
            whom = trial.run.status().waiting_for
            detail = f"{patience_secs:.0f} s were not enough for {what}"
            advice = f"see `ftjobs logs {trial.run.id} --runner`"
            raise FailedError(f"{detail}; it waited for {whom}" if whom else detail, advice)


def _outcome(trial: Trial, since: int) -> str:
    parts = []
    if restarts := trial.of(ev.AttemptStarted, since):
        parts.append(f"{len(restarts)} restart(s)")
    if dropped := trial.of(ev.StepFailed, since):
        parts.append(f"{len(dropped)} dropped round(s)")
    parts += [f"went on from step {each.step}" for each in trial.of(ev.RollbackEnded, since)]
    return ", ".join([*parts, "the groups agree"])
