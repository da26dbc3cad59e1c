"""What comparing the groups costs: `python -m benchmarks.verification [CASE]`."""

import argparse
import itertools
import re
import statistics
from pathlib import Path
from typing import Any

from benchmarks.command_line import parse_with_cases
from benchmarks.real_model import open_site
from ftjobs.model import events as ev

_TIMED_HF = Path(__file__).with_name("timed_hf.py")
_STEPS = 105
_MANY_TENSORS = """
import time, torch, torchft
weights = torch.nn.ParameterList(torch.zeros(16) for _ in range(12_500))
adam = torch.optim.Adam(weights.parameters(), foreach=True)
gradients = torch.zeros(len(weights), 16)
for weight, gradient in zip(weights, gradients):
    weight.grad = gradient
manager = torchft.Manager(
    torchft.ProcessGroupGloo(), print, lambda: [weights.state_dict(), adam.state_dict()], 1,
    init_sync=False,
)
while manager.current_step() < 45:
    manager.start_quorum()
    manager.allreduce(gradients.normal_()).wait()
    if manager.should_commit():
        adam.step()
        print(f"commit {manager.current_step()} none {time.time():.4f}")
"""


def real_model(site: Any) -> None:
    """The time inside the worker, since two runs differ by more than that."""
    run = site.start(_TIMED_HF, "--set=recovery.checkpoints=false", "--", f"--steps={_STEPS}")
    run.process.wait()
    log, commits = "\n".join(run.lines(0)), run.commits(0)
    spent = [float(secs) for secs in re.findall(r"^fingerprints (\S+) s$", log, re.MULTILINE)]
    taken, total = [secs for secs in spent if secs > 0.01], commits[-1].at - commits[0].at
    print(f"  {len(taken)} fingerprints, of {statistics.median(taken):.2f} s in the median")
    print(f"  {sum(spent) / total:.2%} of {len(commits)} steps, which took {total:.0f} s")
    print(f"  verdict: {run.report()['verdict']['result']}")


def many_tensors(site: Any) -> None:
    """12,500 weights with Adam's three tensors for each."""
    (script := site.directory / "many.py").write_text(_MANY_TENSORS)
    run = site.start(script, "--set=recovery.checkpoints=false", "--set=verify_every=5")
    run.process.wait()
    gaps = {a.step: b.at - a.at for a, b in itertools.pairwise(run.commits(0))}
    usual = statistics.median(secs for step, secs in gaps.items() if step % 5)
    stalls = [secs - usual for step, secs in gaps.items() if step % 5 == 0]
    print(f"  {run.events(ev.StateCompared)[0].trained:,} entries; a step takes {usual:.2f} s")
    print(f"  {len(stalls)} stalls: median {statistics.median(stalls):.2f}, max {max(stalls):.2f}")


def main() -> None:
    cases = {"real_model": real_model, "many_tensors": many_tensors}
    for name in parse_with_cases(argparse.ArgumentParser(description=__doc__), cases).cases:
        print(name, flush=True)
        with open_site("local") as site:
            cases[name](site)


if __name__ == "__main__":
    main()
