"""`ftjobs check`: a clean run, and then runs with aimed faults."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

from ftjobs.api._checking import judging, strikes
from ftjobs.api._checking.faulty import MIN_STEPS, Faulty, NotDeliveredError
from ftjobs.api._checking.judging import FailedError
from ftjobs.api._checking.trial import Trial
from ftjobs.api._planning import Job, config_of
from ftjobs.api._run import Run, remove
from ftjobs.jobs import workload
from ftjobs.model import events as ev
from ftjobs.model import testimony
from ftjobs.model.checks import Check, Checks
from ftjobs.model.config import Notify, RunConfig
from ftjobs.model.errors import FtjobsError, UsageError

_Curves = dict[str, list[tuple[int, float | None]]]
_BUNDLED_ARGS = ["--steps=100", "--step-secs=0.02", "--log-every=5"]


class _NotCheckedError(Exception):
    pass


def check(
    job_file: Job = None,
    /,
    *,
    max_secs: float = 300,
    say: Callable[[Check], object] | None = None,
    **keys: Any,
) -> Checks:
    """Will this job survive, with the right model? `say` gets each check as it is decided.

    The script's own output files get written. Its runs are removed unless a check fails.
    """
    config = config_of(job_file, keys, {"replica_count": 3})
    name = config.name or workload.default_name(config)
    checker = _Checker(_harmless(config, name), max_secs, say or (lambda each: None))
    try:
        checker.check_all()
    finally:
        for trial in checker.trials:
            with contextlib.suppress(FtjobsError):
                trial.run.stop(force=True)
    result = Checks(name=name, checks=checker.checks, **checker.curves)
    if result.passed:
        remove(*(trial.run for trial in checker.trials), checkpoints=True)
    return result


def _harmless(config: RunConfig, name: str) -> RunConfig:
    """It keeps away from what a real run of this job may be using."""
    if config.no_python:
        raise UsageError("check needs the worker hooks, which a --no-python program does not get")
    if config.replica_count < 2:
        raise UsageError("check needs two groups or more, so that one can heal from another")
    changes = {
        "name": f"check-{name}"[:200],
        "args": [*_BUNDLED_ARGS * workload.is_bundled(config), *config.args],
        "env": config.env | {testimony.VARIABLE: "1"},
        "checkpoint_dir": None,
        "notify": Notify(),
        "metrics_port": None,
        "verify": config.verify or "auto",
    }
    recovery = dict.fromkeys(["state_dir", "max_restarts", "pause_at_step"])
    recovery["max_restarts_without_progress"] = 3  # for a job that cannot start
    sections = {"lighthouse": {"address": None}, "recovery": recovery}
    return config.model_copy(update=changes).with_changes(sections)


class _Checker:
    def __init__(self, config: RunConfig, max_secs: float, say: Callable[[Check], object]) -> None:
        self._config, self._max_secs, self._say = config, max_secs, say
        self.checks: list[Check] = []
        self.trials: list[Trial] = []
        self.curves: dict[str, Any] = {}
        self._has_failed = False

    def check_all(self) -> None:
        self._check("it joins and commits, and its groups and ranks agree", self._run_clean)
        for strike in strikes.STRIKES:
            self._check(strike.name, functools.partial(self._inject, strike), strike.command())
        self._check("a stop and continue", self._stop_and_continue, "ftjobs stop; ftjobs continue")
        last_step = 0 if self._has_failed else self._faulty.last_step or 0
        strike = strikes.Strike("a kill just before the end", "sigkill", 0, at_step=last_step - 1)
        self._check(strike.name, lambda: self._kill_before_the_end(strike), strike.command())
        self._check("the result, against the clean run's", self._compare)

    def _check(self, name: str, action: Callable[[], str], repeat: str = "") -> None:
        began_at, found = time.monotonic(), Check(name=name, result="pass")
        try:
            if self._has_failed:
                raise _NotCheckedError("an earlier check has failed")
            found.detail = action()
        except _NotCheckedError as reason:
            found.result, found.detail = "not checked", str(reason)
        except FailedError as failure:
            self._has_failed = not isinstance(failure, NotDeliveredError)
            found = Check(name=name, result="fail", repeat=repeat, **vars(failure))
            found.run_id = self.trials[-1].run.id
        found.secs = round(time.monotonic() - began_at, 1)
        self.checks.append(found)
        self._say(found)

    def _start(self, config: RunConfig, continues: Run | None = None) -> Trial:
        self.trials.append(Trial(config, continues))
        return self.trials[-1]

    def _run_clean(self) -> str:
        def has_ended() -> bool:
            judging.require_a_sound_model(clean)
            judging.require_no_other_failure(clean, 0)
            return clean.state.ended

        clean = self._start(self._config)
        if not (ends := clean.wait(has_ended, self._max_secs)):
            clean.run.stop(force=True)
        steps, report = clean.state.step, clean.run.report()
        if steps < MIN_STEPS:
            when = "in all" if ends else f"in {self._max_secs:g} s"
            advice = f"the faults need {MIN_STEPS} steps; train for longer, or raise --max-secs"
            raise FailedError(f"it has committed {steps} step(s) {when}", advice)
        if report.verdict.result != "pass":
            raise FailedError(f"the verdict is {report.verdict.result}: {report.verdict.reason}")
        self._faulty = Faulty(self._config, clean, self._start)
        self.curves["clean_curves"] = report.curves
        return f"{steps} steps" + ("" if ends else f", and no end within {self._max_secs:g} s")

    def _inject(self, strike: strikes.Strike) -> str:
        if strike is strikes.WHILE_SAVING and not self._config.recovery.checkpoints:
            raise _NotCheckedError("recovery.checkpoints is off")
        if strike is strikes.NAN and not self._config.recovery.guard_gradients:
            raise _NotCheckedError("recovery.guard_gradients is off")
        return self._faulty.inject(strike)

    def _stop_and_continue(self) -> str:
        try:
            return self._faulty.stop_and_continue()
        except FtjobsError as error:
            raise FailedError(str(error)) from None

    def _kill_before_the_end(self, strike: strikes.Strike) -> str:
        self._require_an_end()
        return self._faulty.kill_before_the_end(strike)

    def _compare(self) -> str:
        self._require_an_end()
        clean, words = self.trials[0], []
        exact = _end_of(clean)
        for trial in self._faulty.ended:
            report = trial.run.report()
            curves = self.curves["faulty_curves"] = self._curves_up_to(trial, report.curves)
            if report.verdict.result == "fail":
                raise FailedError(f"the verdict is a fail: {report.verdict.reason}")
            if exact and _end_of(trial) != exact:
                advice = "give Loop all the state, seed the model and use deterministic kernels"
                raise FailedError("it is exact, but its bits are not the clean run's", advice)
            shared = (each for each in self.curves["clean_curves"].items() if each[0] in curves)
            words = [judging.compare_curves(name, curve, curves[name]) for name, curve in shared]
        if exact:
            return "the same bits"
        if not any(words):
            raise _NotCheckedError("the script has no curve to compare; set `curves`")
        return "; ".join(filter(None, words))

    def _curves_up_to(self, trial: Trial, own: _Curves) -> _Curves:
        """With those of the run that it continues."""
        earlier = [each for each in self.trials if each.run.id == trial.state.plan.continues]
        parts = [*(each.run.report().curves for each in earlier), own]
        names = dict.fromkeys(name for each in parts for name in each)
        return {n: [point for each in parts for point in each.get(n, [])] for n in names}

    def _require_an_end(self) -> None:
        if self._faulty.last_step is None:
            raise _NotCheckedError(f"the script did not end within {self._max_secs:g} s")


def _end_of(trial: Trial) -> set[testimony.End]:
    """Each rank's, in the attempts that have run the script to its end."""
    stops = (each for each in trial.of(ev.AttemptStopping) if each.cause == "completed")
    lines = [line for each in stops for line in trial.run.logs(each.group, each.attempt)]
    return set(testimony.records_in(lines, testimony.End))
