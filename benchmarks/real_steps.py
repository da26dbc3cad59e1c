"""What a kill or a hang costs the other groups: `python -m benchmarks.real_steps [CASE...]`.

Each case runs under ftjobs, under ftjobs with finished steps and leaving behind turned off, and
under stock torchft.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import random
import re
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import fleets
from benchmarks.command_line import parse_with_cases
from benchmarks.fleets import GROUPS, Trainers
from benchmarks.recovery import goodput, others, predict, say
from ftjobs import api

_STEP_SECS = 2
_STEPS_BETWEEN_KILLS = 6
_DILOCO = fleets.TRAINER.with_name("known_gradients.py")
_DEADLOCK = "model.register_forward_pre_hook(lambda *_: deadlocked_here())"
_TURNED_OFF = {"finish_step": False, "leave_behind_secs": 86400}
_LAUNCHERS = ("ftjobs", "turned-off", "stock")
# How many faults each launcher gets. Each can cost stock a minute.
_FAULTS = {"kills": (50, 15, 3), "diloco": (20, 20, 3), "hang": (5, 1, 1), "freeze": (5, 1, 1)}


class Case:
    def __init__(self, directory: Path, launcher: str, faults: int) -> None:
        self._directory, self._launcher, self._faults = directory, launcher, faults
        self._random = random.Random(0)
        self._run: api.Run | None = None

    def kills(self) -> None:
        """One in every six steps, at a random moment of the first."""
        period = _STEPS_BETWEEN_KILLS * _STEP_SECS
        with self._fleet(f"--step-secs={_STEP_SECS}") as trainers:
            trainers.settle(0, steps=14)
            started, lost = time.time(), 0
            for number in range(self._faults):
                lost += self._kill(trainers, self._random.uniform(0, _STEP_SECS))
                time.sleep(max(0, started + (number + 1) * period - time.time()))
        print(f"  {lost} of {self._faults} kills lost a step")
        print(f"  goodput {goodput(trainers, since=started):.3f}")
        if self._run:
            same = predict(self._run, period, None)
            large = predict(self._run, 60, 9, "--replica-count=30")
            print(f"  simulated {same:.3f}; for 30 groups, 9 s steps, a kill a minute {large:.3f}")

    def diloco(self) -> None:
        """Most of the time goes on syncs, so that is where kills land."""
        args = ["diloco", "--elements=500000", "--timeout-secs=60"]
        with self._fleet(*args, script=_DILOCO) as trainers:
            trainers.settle(0)
            lost = sum(self._kill(trainers, self._random.random()) for _ in range(self._faults))
        print(f"  {lost} of {self._faults} kills lost a sync")

    def hang(self) -> None:
        def deadlock(trainers: Trainers, victim: int) -> None:
            (self._directory / "draft").write_text(_DEADLOCK)
            (self._directory / "draft").replace(self._directory / f"{victim}-0")

        self._hold_up(deadlock)

    def freeze(self) -> None:
        self._hold_up(lambda trainers, victim: os.kill(trainers.pid(victim), signal.SIGSTOP))

    def _hold_up(self, strike: Callable[[Trainers, int], None]) -> None:
        gaps = []
        with self._fleet("--step-secs=0.1") as trainers:
            trainers.settle(0, steps=30)
            for victim in range(self._faults):
                time.sleep(self._random.uniform(0, 0.2))
                since = time.time()
                strike(trainers, victim)
                with contextlib.suppress(TimeoutError):
                    trainers.settle(since + 1, groups=others(victim))
                trainers.settle(trainers.kill(victim) + 0.05, steps=30)
                gaps.append(trainers.longest_gap(others(victim), since))
        say("survivors' gap", gaps)

    def _kill(self, trainers: Trainers, after_secs: float) -> bool:
        """Whether a survivor then failed to commit a step."""
        victim = self._random.randrange(GROUPS)
        time.sleep(after_secs)
        killed_at = trainers.kill(victim)
        trainers.settle(killed_at + 0.05, steps=2)
        logs = "\n".join(life for group in others(victim) for life in trainers.lives(group))
        return any(float(at) > killed_at for at in re.findall(r"^failed \d+ (\S+)$", logs, re.M))

    @contextlib.contextmanager
    def _fleet(self, *args: str, script: Path = fleets.TRAINER) -> Iterator[Trainers]:
        args += (f"--orders={self._directory}",)
        if self._launcher == "stock":
            with fleets.under_torchrun(self._directory, args, script=script) as trainers:
                yield trainers
        else:
            recovery = _TURNED_OFF if self._launcher == "turned-off" else {}
            with fleets.under_ftjobs(args, GROUPS, script, recovery) as (trainers, self._run):
                yield trainers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launcher", action="append", choices=_LAUNCHERS, help="default: all")
    parser.add_argument("--faults", type=int)
    options = parse_with_cases(parser, _FAULTS)
    directory = Path(tempfile.mkdtemp(prefix="ftjobs-benchmark-"))
    os.environ["FTJOBS_HOME"] = str(directory / "home")
    print(f"{os.cpu_count()} cores; logs in {directory}")
    fleets.precompile()
    for name in options.cases:
        for launcher in options.launcher or _LAUNCHERS:
            print(f"{name}, {launcher}", flush=True)
            faults = options.faults or _FAULTS[name][_LAUNCHERS.index(launcher)]
            try:
                getattr(Case(Path(tempfile.mkdtemp(dir=directory)), launcher, faults), name)()
            except TimeoutError as error:
                print(f"  did not finish: {error}")


if __name__ == "__main__":
    main()
