"""distilgpt2 through ten faults: `python -m benchmarks.real_model [local] [slurm]`.

It exits with 1 unless the loss falls, the verdict passes and heals are fast enough.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers
from torchft.checkpointing import HTTPTransport

from benchmarks.fleets import ROOT
from benchmarks.timed_hf import size_bytes
from tests.clusters.slurm_site import SlurmCluster, SlurmSite
from tests.harness import Site

MODEL = "distilbert/distilgpt2"
FAULTS = 10
LEAST_SHARE_OF_STOCK = 0.8
_TIMEOUT = timedelta(seconds=60)
_STEPS_AVERAGED = 20
_RESTART_SECS = 15


def _serve_state(parent: Connection) -> None:
    transformers.AutoTokenizer.from_pretrained(MODEL)  # into the cache, for the offline runs
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    adamw = torch.optim.AdamW(model.parameters())
    model(torch.zeros(1, 2, dtype=torch.long)).logits.sum().backward()
    adamw.step()
    transport: HTTPTransport[Any] = HTTPTransport(_TIMEOUT, num_chunks=0)
    transport.send_checkpoint([1], 1, [model.state_dict(), adamw.state_dict()], _TIMEOUT)
    parent.send(transport.metadata())
    parent.recv()


def _fetch_state(address: str) -> list[float]:
    """The rates of a new process's first fetch, and of its third."""
    time.sleep(_RESTART_SECS)
    transport: HTTPTransport[Any] = HTTPTransport(_TIMEOUT, num_chunks=0)
    rates = []
    for _ in range(3):
        started = time.monotonic()
        size = size_bytes(transport.recv_checkpoint(0, address, 1, _TIMEOUT))
        rates.append(size / (time.monotonic() - started))
    return rates[::2]


def stock_rate() -> float:
    """Of torchft's transport alone, on an idle machine, in bytes a second.

    The first touch of each page costs more than the transfer, above all in a virtual machine whose
    host takes idle memory back. So this fetches as a healer does: in a new process, and a
    restart's time after the last one freed its memory.
    """
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    source = spawn.Process(target=_serve_state, args=[theirs])
    source.start()
    theirs.close()
    with spawn.Pool(1, maxtasksperchild=1) as pool:
        first, third = zip(*pool.map(_fetch_state, [ours.recv()] * 5, chunksize=1), strict=True)
    ours.send(None)
    source.join()
    print(f"torchft's transport alone, into a new process: {_spread(first)}")
    print(f"  and into memory that it has just used: {_spread(third)}", flush=True)
    return float(statistics.median(first))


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


def train_through_faults(site: Any, mtbf_secs: float, stock_rate: float) -> bool:
    runner = [sys.executable, ROOT / "runner.py", "--replica-count=2", "--verify"]
    script = [ROOT / "examples" / "train_hf.py", "--", "--log-every=1"]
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
    share = statistics.median(rates) / stock_rate
    print(f"  {report['steps']} steps, {recovered} of {FAULTS} faults recovered")
    print(f"  loss {first:.2f} to {last:.2f}; verdict {report['verdict']['result']}")
    print(f"  heals of {report['heals'][0]['bytes'] / 1e9:.2f} GB: {_spread(rates)}, {share:.0%}")
    sound = report["verdict"]["result"] == "pass" and recovered == FAULTS and last < first
    return bool(sound and share >= LEAST_SHARE_OF_STOCK)


def _spread(rates: Sequence[float]) -> str:
    low, middle, high = (pick(rates) / 1e9 for pick in (min, statistics.median, max))
    return f"min {low:.2f}, median {middle:.2f}, max {high:.2f} GB/s ({len(rates)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sites", nargs="*", default=["local", "slurm"])
    parser.add_argument("--mtbf-secs", type=float, default=15)
    options = parser.parse_args()
    if unknown := set(options.sites) - {"local", "slurm"}:
        parser.error(f"no such site: {unknown.pop()}")
    stock = stock_rate()
    passed = True
    for name in options.sites:
        print(name, flush=True)
        with open_site(name) as site:
            passed &= train_through_faults(site, options.mtbf_secs, stock)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
