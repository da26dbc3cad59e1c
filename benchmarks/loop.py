"""What `ftjobs.loop` costs, and that it keeps its word: `python -m benchmarks.loop [CASE...]`.

It exits with 1 if `same_bits` ends with other weights than one process does.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import math
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import fleets
from benchmarks.command_line import parse_with_cases
from benchmarks.real_model import download_the_model, open_site
from benchmarks.recovery import say
from ftjobs.model import events as ev
from ftjobs.model.faults import FAULTS

_TIMED = Path(__file__).with_name("timed_loop.py")
_WARM_UP_STEPS = 3
_KILLS, _STEP_SECS, _STEPS_BETWEEN_KILLS, _MICRO_BATCHES = 15, 2, 6, 100
_MIX = ("sigkill", "nan", "exception", "collective-error", "cancel", "spike", "lighthouse")
_MIX_OF_THE_REST = ("preempt", "pause", "segfault", "abort-comms", "oom", "partition", "sigterm")
_FAULTS_BEFORE, _FAULTS_IN_ALL, _SAME_BITS_STEPS = 10, 20, 75

Commits = Callable[[], list[float]]


def one_micro_batch(directory: Path) -> None:
    _compare_with_ddp(directory, micro_batches=1, steps=40)


def eight_micro_batches(directory: Path) -> None:
    _compare_with_ddp(directory, micro_batches=8, steps=12)


def _compare_with_ddp(directory: Path, micro_batches: int, steps: int) -> None:
    """All three are up and take a step in turn, because a machine's speed drifts."""
    secs: dict[str, list[float]] = {"ddp": [], "loop": [], "exact": []}
    with contextlib.ExitStack() as stack:
        commits = {
            how: stack.enter_context(_two_ranks(how, directory / how, 2 * micro_batches))
            for how in secs
        }
        for step, how in itertools.product(range(1, _WARM_UP_STEPS + steps + 1), secs):
            (go := directory / how / f"step-{step}").touch()
            while len(times := commits[how]()) < step:
                time.sleep(0.25)
            secs[how] += [times[step - 1] - go.stat().st_mtime] * (step > _WARM_UP_STEPS)
    say("a step under DDP", secs["ddp"])
    for how in ("loop", "exact"):
        logs = [math.log(a / b) for a, b in zip(secs[how], secs["ddp"], strict=True)]
        ratio, doubt = math.exp(statistics.mean(logs)), 2 * statistics.stdev(logs) / steps**0.5
        print(f"  {how}: {ratio:.3f} times that, give or take {doubt:.3f}", flush=True)


@contextlib.contextmanager
def _two_ranks(how: str, turns: Path, micro_batches: int) -> Iterator[Commits]:
    """Yields what gives the time at which both had ended each step."""
    turns.mkdir()
    args = [how, f"--turns={turns}", f"--micro-batches={micro_batches}"]
    if how != "ddp":
        with fleets.under_ftjobs(args, 2, _TIMED) as (trainers, _):
            yield lambda: list(map(max, trainers.commits(0), trainers.commits(1)))
            (
                turns / f"step-{len(trainers.commits(0)) + 1}"
            ).touch()  # a stop saves as a step begins
        return
    command = [fleets.BIN / "torchrun", "--standalone", "--nproc-per-node=2", _TIMED, *args]
    with (log := turns / "log").open("wb") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
    try:
        yield lambda: fleets.commit_times(log.read_text())[1::2]
    finally:
        fleets.kill_tree(process)


def kills(directory: Path) -> None:
    """One in every six steps, at a random moment of the first."""
    micro_secs = _STEP_SECS * fleets.GROUPS / _MICRO_BATCHES
    args = ["loop", f"--micro-batches={_MICRO_BATCHES}", f"--micro-secs={micro_secs}"]
    chance = random.Random(0)
    with fleets.under_ftjobs(args, script=_TIMED) as (trainers, run):
        trainers.settle(0, steps=12)
        calm = statistics.median(b - a for a, b in itertools.pairwise(trainers.commits(0)))
        first, began = run.status().step, trainers.commits(0)[-1]
        for number in range(1, _KILLS + 1):
            time.sleep(chance.uniform(0, calm))
            trainers.kill(chance.randrange(fleets.GROUPS))
            last = first + number * _STEPS_BETWEEN_KILLS
            run.wait(lambda status, step=last: status.step >= step)  # type: ignore[misc]
        lines = "".join(life for group in trainers.groups for life in trainers.lives(group))
    found = re.findall(r"^commit (\d+) none (\S+)$", lines, re.MULTILINE)
    times = {int(step): float(at) for step, at in found}
    share = calm * (last - first) / (times[last] - times.get(first, began))
    print(f"  steps of {calm:.2f} s; with {_KILLS} kills, {share:.3f} of the samples per second")
    print(f"  the report's goodput, with the calm start: {run.report().goodput:.3f}")


def same_bits(directory: Path) -> None:
    """distilgpt2 on the Slurm test cluster."""
    script = fleets.ROOT / "examples" / "train_hf.py"
    args = ["--exact", "--batch-size=6", "--context=32", f"--steps={_SAME_BITS_STEPS}"]
    preload = "--set=recovery.preload=[transformers.models.gpt2.modeling_gpt2]"
    with open_site("slurm") as site:
        run = site.start(script, "--replica-count=3", preload, "--", *args)
        mix = itertools.islice(itertools.cycle(_MIX + _MIX_OF_THE_REST), _FAULTS_IN_ALL)
        for number, fault in enumerate(mix):
            if number == _FAULTS_BEFORE:
                site.cli("scale", run.id, "--replica-count=2")
                run.wait_steps(3)
                run.punish("kill_all", "--fault=sigkill")
                run.wait(lambda: run.events(ev.RollbackEnded), "the rollback", 600)
            run.wait_training(steps=1)
            restarts = sum(run.restarts())
            if FAULTS[fault].hits == "control":  # type: ignore[index]
                run.punish("kill_one", f"--fault={fault}")
            else:
                run.punish("kill_one", f"--fault={fault}", f"--group={number % 2}")
            if FAULTS[fault].fatal:  # type: ignore[index]
                run.wait(lambda n=restarts: sum(run.restarts()) > n, f"the restart for {fault}")
            print(f"  step {run.status().step}: {fault}", flush=True)
        run.wait(lambda: run.status().ended, "the end", 1800)
        code, report = run.exit_code(), run.report(code=None)
        ours = [line for line in run.lines() if line.startswith("done step")]
        (alone,) = site.execute(sys.executable, script, *args, timeout=1800).stdout.splitlines()[
            -1:
        ]
    delivered = sum(each["delivered"] for each in report["faults"].values())
    print(f"  {delivered} faults with the total loss's, {report['steps_lost']} steps rolled back")
    print(f"  exit code {code}; the groups: {ours}; one process: {alone}")
    if code or ours != [alone] * 2:
        sys.exit(1)


def main() -> None:
    cases = {
        each.__name__: each for each in (one_micro_batch, eight_micro_batches, kills, same_bits)
    }
    chosen = parse_with_cases(argparse.ArgumentParser(description=__doc__), cases).cases
    download_the_model()
    fleets.precompile()
    for name in chosen:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as directory:
            os.environ["FTJOBS_HOME"] = f"{directory}/home"
            cases[name](Path(directory))


if __name__ == "__main__":
    main()
