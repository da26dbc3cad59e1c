"""distilgpt2 through ten faults: `python -m benchmarks.real_model [local] [slurm]`.

It exits with 1 unless the loss falls and the verdict passes.
"""

from __future__ import annotations

import argparse
import contextlib
import re
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import transformers

from benchmarks.command_line import parse_with_cases
from benchmarks.fleets import ROOT
from tests.clusters.slurm_site import SlurmCluster, SlurmSite
from tests.harness import Site

MODEL = "distilbert/distilgpt2"
FAULTS = 10
_STEPS_AVERAGED = 20


def download_the_model() -> None:
    """Into the cache, since the runs are offline."""
    for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM):
        kind.from_pretrained(MODEL)


@contextlib.contextmanager
def open_site(name: str) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = stack.enter_context(SlurmCluster()) if name == "slurm" else None
        site = SlurmSite(directory, cluster) if cluster else Site(directory)
        site.env["HF_HUB_OFFLINE"] = "1"
        if not cluster:
            del site.env["OMP_NUM_THREADS"]  # the tests' limit, which a user would not have
        yield stack.enter_context(contextlib.closing(site))


def train_through_faults(site: Any, mtbf_secs: float) -> bool:
    runner = [sys.executable, ROOT / "runner.py", "--replica-count=2", "--verify"]
    script = [ROOT / "benchmarks" / "plain_hf.py", "--", "--log-every=1"]
    run = site.watch(site.spawn(*runner, *site.run_flags(), *script))
    run.wait_training()
    loop = ["kill_loop", f"--mtbf-secs={mtbf_secs}", f"--num-failures={FAULTS}", "--seed=0"]
    site.spawn(sys.executable, ROOT / "punisher.py", *loop).wait()
    run.wait(lambda: sum(run.restarts()) >= FAULTS, "the last restart")
    run.wait_training()
    run.stop()

    report = run.report(code=None)
    logged = re.findall(r"^step (\d+) loss (\S+)", "\n".join(run.lines()), re.MULTILINE)
    last_step = max(int(step) for step, _ in logged)
    first = statistics.mean(float(x) for step, x in logged if int(step) <= _STEPS_AVERAGED)
    last = statistics.mean(float(x) for s, x in logged if int(s) > last_step - _STEPS_AVERAGED)
    recovered = sum(figures["recovered"] for figures in report["faults"].values())
    rates = [heal["bytes_per_sec"] for heal in report["heals"]]
    print(f"  {report['steps']} steps, {recovered} of {FAULTS} faults recovered")
    print(f"  loss {first:.2f} to {last:.2f}; verdict {report['verdict']['result']}")
    print(f"  heals of {report['heals'][0]['bytes'] / 1e9:.2f} GB: {_spread(rates)}")
    return bool(report["verdict"]["result"] == "pass" and recovered == FAULTS and last < first)


def _spread(rates: Sequence[float]) -> str:
    low, middle, high = (pick(rates) / 1e9 for pick in (min, statistics.median, max))
    return f"min {low:.2f}, median {middle:.2f}, max {high:.2f} GB/s ({len(rates)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mtbf-secs", type=float, default=15)
    options = parse_with_cases(parser, ["local", "slurm"])
    download_the_model()
    passed = True
    for name in options.cases:
        print(name, flush=True)
        with open_site(name) as site:
            passed &= train_through_faults(site, options.mtbf_secs)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
