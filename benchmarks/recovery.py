"""What a failure costs: `python -m benchmarks.recovery [CASE...]`."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import fleets
from benchmarks.fleets import GROUPS, Trainers
from ftjobs import api
from ftjobs import events as ev
from ftjobs.history.log import read_history
from tests.clusters.slurm_site import SlurmCluster, SlurmSite

STEP_SECS = 0.1
EVERYONE = range(GROUPS)
_CALM_STEPS = 100
_MTBF_STEPS = 60


def say(label: str, values: Sequence[float]) -> None:
    figures = f"median {statistics.median(values):.3f} s, max {max(values):.3f} s"
    print(f"  {label}: {figures} ({len(values)})", flush=True)


def others(*victims: int) -> list[int]:
    return [group for group in EVERYONE if group not in victims]


class Benchmark:
    def __init__(self, directory: Path, options: argparse.Namespace) -> None:
        self._directory = directory
        self._options = options
        self._rng = random.Random(0)
        self._calibration: api.Run | None = None

    def ftjobs(self) -> None:
        with fleets.under_ftjobs(STEP_SECS) as (trainers, run):
            self._kills(trainers, self._options.kills)
        self._calibration = run

    def stock(self) -> None:
        with fleets.under_torchrun(self._directory / "stock", []) as trainers:
            self._kills(trainers, self._options.baseline_kills)

    def stock_1s_heartbeat(self) -> None:
        flags = ["--heartbeat_timeout_ms=1000"]
        with fleets.under_torchrun(self._directory / "tuned", flags) as trainers:
            self._kills(trainers, self._options.baseline_kills)

    def ray(self) -> None:
        environment = fleets.ROOT / ".venv-ray"
        if not environment.exists():
            subprocess.run([sys.executable, "-m", "venv", environment], check=True)
            install = ["install", "--quiet", "--constraint", fleets.ROOT / "constraints.txt"]
            packages = ["torch", "torchft-nightly", "opentelemetry-sdk", "ray[train]==2.61.0"]
            subprocess.run([environment / "bin/pip", *map(str, install), *packages], check=True)
        with fleets.under_ray(self._directory / "ray", environment / "bin/python") as trainers:
            self._kills(trainers, self._options.baseline_kills)

    def no_faults(self) -> None:
        """In turns, because runs differ from each other by as much as the launchers do."""
        ours, theirs = [], []
        for turn in range(3):
            with fleets.under_ftjobs(STEP_SECS) as (trainers, _):
                ours.append(_calm_step_secs(trainers))
            with fleets.under_torchrun(self._directory / f"calm-{turn}", []) as trainers:
                theirs.append(_calm_step_secs(trainers))
        for label, medians in (("ftjobs", ours), ("torchrun", theirs)):
            print(f"  {label}, median step: {', '.join(f'{secs:.4f}' for secs in medians)} s")

    def overlaps(self) -> None:
        with fleets.under_ftjobs(STEP_SECS) as (trainers, run):
            trainers.settle(0)
            say("two kills 0.5 s apart, gap", [self._two_kills(trainers) for _ in range(10)])
            say("joiner killed, gap", [self._kill_joiner(trainers) for _ in range(10)])
            gaps = []
            for _ in range(10):
                since = self._at_random_phase()
                run.punish("lighthouse")
                trainers.settle(time.time())
                gaps.append(trainers.longest_gap(EVERYONE, since))
        events = list(read_history(run.directory / "history.jsonl")[1])
        killed = [e.at for e in events if isinstance(e, ev.FaultInjected)]
        back = [e.at for e in events if isinstance(e, ev.ServiceReady) and e.group < 0][1:]
        say("lighthouse killed, gap", gaps)
        say("lighthouse killed, its restart", [b - a for a, b in zip(killed, back, strict=True)])

    def node_loss(self) -> None:
        gaps = []
        directory = self._directory / "slurm"
        directory.mkdir()
        with (
            SlurmCluster(nodes=11) as cluster,
            contextlib.closing(SlurmSite(directory, cluster)) as site,
        ):
            placement = ["--set=resources.gpu=8", "--set=slurm.control_sbatch.nodelist=sln11"]
            run = site.train(f"--replica-count={GROUPS}", *placement, "--", "--step-secs=0.1")
            trainers = Trainers(fleets.FtjobsFleet(run.dir.path))
            trainers.settle(0)
            for victim in EVERYONE:
                since = self._at_random_phase()
                cluster.power_off(run.status().groups[victim].hosts[0])
                trainers.settle(time.time())
                gaps.append(trainers.longest_gap(others(victim), since))
        say("node power loss, survivors' gap", gaps)

    def goodput(self) -> None:
        """Exactly the MTBF on average, so that a short run's luck does not decide the figure."""
        for step_secs, kills in ((0.1, 20), (1.0, self._options.slow_kills)):
            mtbf_secs = _MTBF_STEPS * step_secs
            with fleets.under_ftjobs(step_secs) as (trainers, run):
                trainers.settle(0, steps=1)
                started = time.time()
                for at in sorted(self._rng.uniform(0.1, 0.95) for _ in range(kills)):
                    time.sleep(max(0, started + at * kills * mtbf_secs - time.time()))
                    run.punish("sigkill", seed=self._rng.getrandbits(32))
                time.sleep(max(0, started + kills * mtbf_secs - time.time()))
            measured, report = _goodput(trainers), run.report()
            line = f"goodput {measured:.3f}, by the report {report.goodput:.3f}"
            if self._calibration:
                predicted = _predict(self._calibration, mtbf_secs, report.step_secs)
                line += f", simulated from the kills above {predicted:.3f}"
            print(f"  {step_secs:g} s steps, {kills} kills: {line}", flush=True)

    def verify_cost(self) -> None:
        """Of the bundled example. Means, because only every 50th step pays."""
        for verify in (False, True, False, True):
            with api.start(scheduler="local", verify=verify, args=["--steps=110"]) as run:
                run.wait()
            events = read_history(run.directory / "history.jsonl")[1]
            times = [event.at for event in events if isinstance(event, ev.StepCommitted)][9:]
            print(f"  verify {verify}: mean step {(times[-1] - times[0]) / (len(times) - 1):.4f} s")

    def _kills(self, trainers: Trainers, kills: int) -> None:
        trainers.settle(0, steps=20)
        gaps, returns = [], []
        for _ in range(kills):
            victim = self._rng.randrange(GROUPS)
            self._at_random_phase()
            killed_at = trainers.kill(victim)
            time.sleep(0.5)
            trainers.settle(killed_at + 0.05)
            gaps.append(trainers.longest_gap(others(victim), killed_at))
            returns.append(
                min(t for t in trainers.commits(victim) if t > killed_at + 0.05) - killed_at
            )
        say("SIGKILL, survivors' gap", gaps)
        say("SIGKILL to that group's next commit", returns)

    def _two_kills(self, trainers: Trainers) -> float:
        victims = self._rng.sample(EVERYONE, 2)
        since = self._at_random_phase()
        trainers.kill(victims[0])
        time.sleep(0.5)
        trainers.settle(trainers.kill(victims[1]) + 0.05)
        return trainers.longest_gap(others(*victims), since)

    def _kill_joiner(self, trainers: Trainers) -> float:
        """Between making its Manager and its first commit: in the quorum, reconfigure or heal."""
        victim = self._rng.randrange(GROUPS)
        since, lives = self._at_random_phase(), len(trainers.lives(victim))
        trainers.kill(victim)
        while "joining" not in "".join(trainers.lives(victim)[lives:]):
            time.sleep(0.005)
        time.sleep(self._rng.uniform(0, 0.05))
        trainers.settle(trainers.kill(victim) + 0.05)
        return trainers.longest_gap(others(victim), since)

    def _at_random_phase(self) -> float:
        time.sleep(self._rng.uniform(0, 2 * STEP_SECS))
        return time.time()


def _calm_step_secs(trainers: Trainers) -> float:
    trainers.settle(0)
    since = time.time()
    time.sleep(_CALM_STEPS * STEP_SECS)  # with no polling, which would compete for the cores
    calm = [at for at in trainers.commits(0) if at > since]
    return statistics.median(b - a for a, b in itertools.pairwise(calm))


def _goodput(trainers: Trainers) -> float:
    """The report's definition, from the trainers' logs. A life's first commit is its heal."""
    lives = [fleets.commit_times(life) for group in EVERYONE for life in trainers.lives(group)]
    gaps = [b - a for life in lives for a, b in itertools.pairwise(life)]
    times = [at for life in lives for at in life]
    return statistics.median(gaps) * len(gaps) / (GROUPS * (max(times) - min(times)))


def _predict(run: api.Run, mtbf_secs: float, step_secs: float | None) -> Any:
    flags = [f"--mtbf-secs={mtbf_secs}", f"--step-secs={step_secs}", "--json"]
    return json.loads(subprocess.check_output([fleets.BIN / "ftjobs", "simulate", run.id, *flags]))[
        "goodput"
    ]


def main() -> None:
    cases = [
        "ftjobs",
        "stock",
        "stock_1s_heartbeat",
        "ray",
        "overlaps",
        "no_faults",
        "node_loss",
        "goodput",
        "verify_cost",
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(cases)}")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--baseline-kills", type=int, default=3)
    parser.add_argument("--slow-kills", type=int, default=3, help="with 1 s steps; a minute each")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(cases):
        parser.error(f"no such case: {unknown.pop()}")
    directory = Path(tempfile.mkdtemp(prefix="ftjobs-benchmark-"))
    os.environ["FTJOBS_HOME"] = str(directory / "home")
    print(f"{os.cpu_count()} cores; logs in {directory}")
    benchmark = Benchmark(directory, options)
    for name in options.cases or cases:
        print(name, flush=True)
        case: Callable[[], None] = getattr(benchmark, name)
        try:
            case()
        except TimeoutError as error:
            print(f"  did not finish: {error}")


if __name__ == "__main__":
    main()
