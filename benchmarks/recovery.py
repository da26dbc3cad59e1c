"""What a failure costs: `python -m benchmarks.recovery [CASE...]`."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import math
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from benchmarks import fleets, full_clusters
from benchmarks.command_line import parse_with_cases
from benchmarks.fleets import GROUPS, Trainers
from ftjobs import api
from ftjobs.history.records import read_history
from ftjobs.model import events as ev
from tests.clusters.slurm_site import SlurmCluster, SlurmSite

STEP_SECS = 0.1
EVERYONE = range(GROUPS)
_OUR_HEARTBEAT = "--heartbeat_timeout_ms=1000"
# Groups, step, turns, steps a turn.
_CALM_RUNS = ((GROUPS, STEP_SECS, 3, 120), (2, STEP_SECS, 3, 80), (GROUPS, 1.0, 1, 25))
_MTBF_STEPS = 60
_TIMED_HF = Path(__file__).with_name("timed_hf.py")
# For a new spare to import torch.
_WARMING_SECS = 15
_WARM_UP_STEPS, _PAIRS = 3, 100


def say(label: str, values: Sequence[float], unit: str = "s") -> None:
    figures = (
        f"min {min(values):.3f}, median {statistics.median(values):.3f}, max {max(values):.3f}"
    )
    print(f"  {label}: {figures} {unit} ({len(values)})", flush=True)


def others(*victims: int) -> list[int]:
    return [group for group in EVERYONE if group not in victims]


class Benchmark:
    def __init__(self, directory: Path, options: argparse.Namespace) -> None:
        self._directory = directory
        self._options = options
        self._rng = random.Random(0)
        self._calibration: api.Run | None = None

    def ftjobs(self) -> None:
        @contextlib.contextmanager
        def fleet() -> Iterator[Trainers]:
            with fleets.under_ftjobs(_padded(STEP_SECS)) as (trainers, self._calibration):
                yield trainers

        self._kills(fleet, self._options.kills)

    def stock(self) -> None:
        self._kills_under_torchrun([], [])

    def stock_1s_heartbeat(self) -> None:
        self._kills_under_torchrun([], [_OUR_HEARTBEAT])

    def stock_aborting(self) -> None:
        """Stock's good case: the script itself closes its connections after a failed commit."""
        self._kills_under_torchrun(["--abort"], [])

    def stock_aborting_1s_heartbeat(self) -> None:
        self._kills_under_torchrun(["--abort"], [_OUR_HEARTBEAT])

    def ray(self) -> None:
        environment = fleets.ROOT / ".venv-ray"
        if not environment.exists():
            subprocess.run([sys.executable, "-m", "venv", environment], check=True)
            install = ["install", "--quiet", "--constraint", fleets.ROOT / "constraints.txt"]
            packages = ["torch", "torchft-nightly", "opentelemetry-sdk", "ray[train]==2.61.0"]
            subprocess.run([environment / "bin/pip", *map(str, install), *packages], check=True)
        python = environment / "bin/python"
        self._kills(lambda: fleets.under_ray(self._scratch(), python), self._options.baseline_kills)

    def no_faults(self) -> None:
        """In turns, because runs differ from each other by as much as the launchers do."""
        for groups, step_secs, turns, steps in _CALM_RUNS:
            ours, theirs = [], []
            for _ in range(turns):
                with fleets.under_ftjobs(_padded(step_secs), groups) as (trainers, _run):
                    ours.append(_calm_step_secs(trainers, steps * step_secs))
                args = _padded(step_secs)
                with fleets.under_torchrun(self._scratch(), args, groups=groups) as trainers:
                    theirs.append(_calm_step_secs(trainers, steps * step_secs))
            over = statistics.median(ours) / statistics.median(theirs) - 1
            print(f"  {groups} groups, {step_secs:g} s steps: {over:+.1%}")
            for label, medians in (("ftjobs", ours), ("torchrun", theirs)):
                print(f"    {label}: {', '.join(f'{secs:.4f}' for secs in medians)} s", flush=True)

    def overlaps(self) -> None:
        with fleets.under_ftjobs(_padded(STEP_SECS)) as (trainers, run):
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
        with (
            SlurmCluster(nodes=11) as cluster,
            contextlib.closing(SlurmSite(self._scratch(), cluster)) as site,
        ):
            placement = ["--set=resources.gpu=8", "--set=slurm.control_sbatch.nodelist=sln11"]
            run = site.train(
                f"--replica-count={GROUPS}", *placement, "--", *_padded(STEP_SECS), lean=False
            )
            trainers = Trainers(fleets.FtjobsFleet(run.dir.path))
            trainers.settle(0)
            for victim in EVERYONE:
                since = self._at_random_phase()
                cluster.power_off(run.status().groups[victim].hosts[0])
                trainers.settle(time.time())
                gaps.append(trainers.longest_gap(others(victim), since))
        say("node power loss, survivors' gap", gaps)

    def spare_on_slurm(self) -> None:
        with full_clusters.slurm(self._scratch()) as cluster:
            self._node_losses_with_a_spare(cluster)

    def spare_on_kubernetes(self) -> None:
        with full_clusters.kubernetes(self._scratch()) as cluster:
            self._node_losses_with_a_spare(cluster)

    def goodput(self) -> None:
        """Exactly the MTBF on average, so that a short run's luck does not decide the figure."""
        for step_secs, kills in ((0.1, 20), (1.0, self._options.slow_kills)):
            mtbf_secs = _MTBF_STEPS * step_secs
            with fleets.under_ftjobs(_padded(step_secs)) as (trainers, run):
                trainers.settle(0, steps=1)
                started = time.time()
                for at in sorted(self._rng.uniform(0.1, 0.95) for _ in range(kills)):
                    time.sleep(max(0, started + at * kills * mtbf_secs - time.time()))
                    run.punish("sigkill", seed=self._rng.getrandbits(32))
                time.sleep(max(0, started + kills * mtbf_secs - time.time()))
            measured, report = goodput(trainers), run.report()
            line = f"goodput {measured:.3f}, by the report {report.goodput:.3f}"
            if self._calibration:
                predicted = predict(self._calibration, mtbf_secs, report.step_secs)
                line += f", simulated from the kills above {predicted:.3f}"
            print(f"  {step_secs:g} s steps, {kills} kills: {line}", flush=True)

    def real_model_no_faults(self) -> None:
        """Both launchers are up and take a step in turn, because a machine's speed drifts."""
        ours, theirs = self._scratch(), self._scratch()
        our_args, their_args = ([f"--turns={each}"] for each in (ours, theirs))
        with (
            fleets.under_ftjobs(our_args, 2, _TIMED_HF) as (trainers, _run),
            fleets.under_torchrun(theirs, their_args, [], 2, _TIMED_HF) as stock,
        ):
            pairs = [
                (_take_a_turn(trainers, ours, step), _take_a_turn(stock, theirs, step))
                for step in range(1, _WARM_UP_STEPS + _PAIRS + 1)
            ][_WARM_UP_STEPS:]
        say("step under ftjobs", [secs for secs, _ in pairs])
        say("step under torchrun", [secs for _, secs in pairs])
        logs = [math.log(our_secs / their_secs) for our_secs, their_secs in pairs]
        over, doubt = math.expm1(statistics.mean(logs)), 2 * statistics.stdev(logs) / _PAIRS**0.5
        print(f"  over torchrun: {over:+.1%}, give or take {doubt:.1%}")
        for part in ("checks", "copies"):
            found = re.findall(rf"^{part} (\S+) s$", trainers.lives(0)[0], re.MULTILINE)
            say(f"{part}, in each step", [1000 * float(secs) for secs in found], "ms")

    def real_model(self) -> None:
        with fleets.under_ftjobs([], 3, _TIMED_HF) as (trainers, _run):
            self._real_model_costs(trainers)

    def real_model_stock(self) -> None:
        with fleets.under_torchrun(self._scratch(), [], [], 3, _TIMED_HF) as trainers:
            self._real_model_costs(trainers)

    def _node_losses_with_a_spare(self, cluster: full_clusters.FullCluster) -> None:
        """Between losses one stranger's job ends, and the pool is refilled on its node."""

        def has_a_spare() -> bool:
            return any(spare.state == "ready" for spare in run.status().spares)

        flags = [*cluster.flags, "--nodes=2", "--set=spare_nodes=1"]
        run = cluster.site.train(*flags, "--", *_padded(STEP_SECS), lean=False)
        run.wait_training()
        run.wait(has_a_spare, "a spare")
        strangers = [cluster.take_a_node() for _ in range(full_clusters.NODES - 5)]
        back: list[float] = []
        while True:
            time.sleep(_WARMING_SECS)
            victim = run.status().groups[len(back) % 2]
            hosts = [host for host in victim.hosts if host != cluster.control_host]
            lost_at = self._at_random_phase()
            cluster.site.cluster.power_off(hosts[0] if len(back) % 2 else hosts[-1])
            run.wait_rejoined(victim.group, victim.restarts + 1)
            assert not has_a_spare(), "the cluster was not full"
            back.append(run.commits(victim.group, victim.restarts + 1)[0].at - lost_at)
            if not strangers:
                break
            strangers.pop()()
            run.wait(has_a_spare, "the next spare")
        say("node power loss to that group's next commit", back)

    def _real_model_costs(self, trainers: Trainers) -> None:
        step_secs = _calm_step_secs(trainers, 45)
        print(f"  step with no faults: median {step_secs:.2f} s", flush=True)
        costs = [self._kill(trainers, step_secs) for _ in range(self._options.baseline_kills)]
        say("SIGKILL, survivors' gap", [gap for gap, _ in costs])
        say("SIGKILL to that group's next commit", [back for _, back in costs])
        say("heals", [rate / 1e9 for rate in trainers.heal_rates()], "GB/s")

    def _scratch(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._directory))

    def _kills_under_torchrun(self, args: list[str], lighthouse_flags: list[str]) -> None:
        args = [*_padded(STEP_SECS), *args]
        self._kills(
            lambda: fleets.under_torchrun(self._scratch(), args, lighthouse_flags),
            self._options.baseline_kills,
        )

    def _kills(self, fleet: Callable[[], AbstractContextManager[Trainers]], kills: int) -> None:
        """A kill that is not recovered from counts as infinite, and the next gets a new fleet."""
        costs: list[tuple[float, float]] = []
        while len(costs) < kills:
            with fleet() as trainers:
                trainers.settle(0, steps=20)
                try:
                    while len(costs) < kills:
                        costs.append(self._kill(trainers))
                        print("    gap {:.2f} s, back in {:.2f} s".format(*costs[-1]), flush=True)
                except TimeoutError as error:
                    print(f"    {error}", flush=True)
                    costs.append((math.inf, math.inf))
        say("SIGKILL, survivors' gap", [gap for gap, _ in costs])
        say("SIGKILL to that group's next commit", [back for _, back in costs])

    def _kill(self, trainers: Trainers, step_secs: float = STEP_SECS) -> tuple[float, float]:
        victim = self._rng.choice(trainers.groups)
        self._at_random_phase(step_secs)
        killed_at = trainers.kill(victim)
        time.sleep(0.5)
        dead_by = killed_at + 0.05
        trainers.settle(dead_by)
        back_at = min(at for at in trainers.commits(victim) if at > dead_by)
        survivors = [group for group in trainers.groups if group != victim]
        return trainers.longest_gap(survivors, killed_at), back_at - killed_at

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

    def _at_random_phase(self, step_secs: float = STEP_SECS) -> float:
        time.sleep(self._rng.uniform(0, 2 * step_secs))
        return time.time()


def _padded(step_secs: float) -> list[str]:
    return [f"--step-secs={step_secs}"]


def _calm_step_secs(trainers: Trainers, secs: float) -> float:
    trainers.settle(0)
    since = time.time()
    time.sleep(secs)  # with no polling, which would compete for the cores
    calm = [at for at in trainers.commits(0) if at > since]
    return statistics.median(b - a for a, b in itertools.pairwise(calm))


def _take_a_turn(trainers: Trainers, turns: Path, step: int) -> float:
    (go := turns / f"step-{step}").touch()
    while len(commits := trainers.commits(0)) < step:
        time.sleep(0.25)
    return commits[step - 1] - go.stat().st_mtime


def goodput(trainers: Trainers, since: float = 0) -> float:
    """Useful steps over the time that they had. A life's first commit is its heal."""
    lives = [fleets.commit_times(life) for group in EVERYONE for life in trainers.lives(group)]
    steps = [step for life in lives for step in itertools.pairwise(life)]
    counted = [(start, end) for start, end in steps if start >= since]
    secs = max(end for _, end in counted) - min(start for start, _ in counted)
    return statistics.median(b - a for a, b in steps) * len(counted) / (GROUPS * secs)


def predict(run: api.Run, mtbf_secs: float, step_secs: float | None, *flags: str) -> Any:
    flags += (f"--mtbf-secs={mtbf_secs}", *[f"--step-secs={step_secs}"] * bool(step_secs))
    answer = subprocess.check_output([fleets.BIN / "ftjobs", "simulate", run.id, "--json", *flags])
    return json.loads(answer)["goodput"]


def main() -> None:
    cases = [
        "ftjobs",
        "stock",
        "stock_1s_heartbeat",
        "stock_aborting",
        "stock_aborting_1s_heartbeat",
        "ray",
        "overlaps",
        "no_faults",
        "node_loss",
        "spare_on_slurm",
        "spare_on_kubernetes",
        "goodput",
        "real_model_no_faults",
        "real_model",
        "real_model_stock",
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--baseline-kills", type=int, default=5)
    parser.add_argument("--slow-kills", type=int, default=5, help="with 1 s steps; a minute each")
    options = parse_with_cases(parser, cases)
    directory = Path(tempfile.mkdtemp(prefix="ftjobs-benchmark-"))
    os.environ["FTJOBS_HOME"] = str(directory / "home")
    print(f"{os.cpu_count()} cores; logs in {directory}")
    fleets.precompile()
    benchmark = Benchmark(directory, options)
    for name in options.cases:
        print(name, flush=True)
        case: Callable[[], None] = getattr(benchmark, name)
        try:
            case()
        except TimeoutError as error:
            print(f"  did not finish: {error}")


if __name__ == "__main__":
    main()
