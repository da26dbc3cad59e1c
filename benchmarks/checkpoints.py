"""distilgpt2, whose script has no checkpoints: `python -m benchmarks.checkpoints [cost] [losses]`.

It exits with 1 if a save costs more than its goal, or if the model is not the script's own.
"""

from __future__ import annotations

import argparse
import hashlib
import itertools
import multiprocessing
import re
import statistics
import sys
import time
from typing import Any

import torch
import transformers

from benchmarks.command_line import parse_with_cases
from benchmarks.fleets import ROOT
from benchmarks.real_model import MODEL, download_the_model, open_site
from benchmarks.recovery import say
from ftjobs.history.saved_states import SavedStates
from ftjobs.model import events as ev

SCRIPT = ROOT / "benchmarks" / "plain_hf.py"
MOST_COPIES = 1.5
MOST_SHARE = 0.01
_SAVES = 8
_GAP_SECS = 20


def _time_copies() -> list[float]:
    """As far apart as the saves, because a virtual machine's host takes idle memory back."""
    weights = list(transformers.AutoModelForCausalLM.from_pretrained(MODEL).parameters())
    state = [weight.detach().clone() for weight in weights * 3]  # with Adam's two moments
    times = []
    for _ in range(_SAVES):
        time.sleep(_GAP_SECS)
        began = time.monotonic()
        copy = [tensor.clone() for tensor in state]
        times.append(time.monotonic() - began)
        del copy
    return times


def cost() -> bool:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        say("one copy in memory", copies := pool.apply(_time_copies))
    with open_site("local") as site:
        often = f"--set=recovery.checkpoint_secs={_GAP_SECS}"
        run = site.start(SCRIPT, "--replica-count=1", often, "--", "--step-secs=0")
        run.wait(lambda: len(run.events(ev.StateSaved)) > _SAVES, "saves", _SAVES * 60)
        run.wait_steps(3)
        saves, commits = run.events(ev.StateSaved)[1:], run.events(ev.StepCommitted)
        interval_secs = SavedStates(run.dir.state).usable()[0].interval_secs
        run.stop()
    stalls = [each.stall_secs for each in saves]
    say(f"the stall for a save of {saves[0].size_bytes / 1e9:.2f} GB", stalls)
    say("until it is on disk", [each.secs for each in saves])
    ratio = statistics.median(stalls) / statistics.median(copies)

    def overlaps(save: Any, begin: float, end: float) -> bool:
        return bool(begin < save.at and save.at - save.secs < end)

    steps = list(itertools.pairwise(each.at for each in commits if each.step > 3))
    usual = statistics.mean(b - a for a, b in steps if not any(overlaps(s, a, b) for s in saves))
    lost = [sum(b - a - usual for a, b in steps if overlaps(save, a, b)) for save in saves]
    say("training lost to a save, with the writing", lost)
    share = statistics.mean(lost) / interval_secs
    print(f"  the stall is {ratio:.2f} copies; every {interval_secs:.0f} s, saves cost {share:.2%}")
    return bool(ratio <= MOST_COPIES and share <= MOST_SHARE)


def losses() -> bool:
    """On the Slurm test cluster."""

    def steps_lost_to(what: str, number: int) -> int:
        run.wait(lambda: len(run.events(ev.RollbackEnded)) > number, what, 600)
        had, has = (
            run.events(kind)[number].step for kind in (ev.RollbackStarted, ev.RollbackEnded)
        )
        print(f"  {what} at step {had}: it goes on from step {has}", flush=True)
        run.wait_training(3)
        return int(had - has)

    with open_site("slurm") as site:
        run = site.start(SCRIPT, "--detach", "--verify", "--", "--log-every=1")
        run.wait(lambda: len(run.events(ev.StateSaved)) >= 2, "a regular save", 1200)
        run.wait_steps(3)
        run.punish("kill_all", "--fault=sigkill")
        steps_lost_to("a total loss", 0)
        for group in run.status().groups:
            site.execute("scontrol", "update", f"JobId={group.job_id}", "EndTime=now+1")
        lost = steps_lost_to("a time limit", 1)
        run.stop()
        last = max(map(int, re.findall(r"^step (\d+) ", "\n".join(run.lines()), re.MULTILINE)))

        arguments = ["--", "--log-every=1", f"--steps={last + 5}"]
        second = site.watch(site.spawn("ftjobs", "continue", run.id, *arguments))
        code, lines = second.exit_code(), second.lines()
        resumed = [int(line.split()[2]) for line in lines if line.startswith("resumed step ")]
        print(f"  a stop at step {last}: the groups go on from {resumed}, and exit with {code}")
        site.cli("export", second.id, "--to", file := site.directory / "state.pt")
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        model.load_state_dict(torch.load(file)["model"])
    weights = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
    exported = hashlib.sha256(weights).hexdigest()[:16]
    own = [line.split()[-1] for line in lines if line.startswith(f"done step {last + 5} ")]
    print(f"  the groups end with the weights {own}, and the export has {exported}")
    return (lost, code, resumed, own) == (0, 0, [last] * 2, [exported] * 2)


def main() -> None:
    cases = {"cost": cost, "losses": losses}
    chosen = parse_with_cases(argparse.ArgumentParser(description=__doc__), cases).cases
    download_the_model()
    passed = True
    for name in chosen:
        print(name, flush=True)
        passed &= cases[name]()
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
