"""A step on a 1 Gbit/s link, under ftjobs and under torchrun: `python -m benchmarks.overlap`."""

import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import fleets
from benchmarks.links import in_a_namespace, move_to_a_new_link

_SCRIPT = Path(__file__).with_name("deep_backward.py")
_TURNS = 3


def _step_secs(launcher: str, trainers: fleets.Trainers) -> float:
    while not (weights := re.search(r"weights (\w+)", "".join(trainers.lives(0)))):
        time.sleep(1)
    secs = statistics.median(b - a for a, b in itertools.pairwise(trainers.commits(0)))
    print(f"  {launcher}: {secs:.3f} s, and weights {weights[1]}", flush=True)
    return secs


def compare() -> None:
    move_to_a_new_link()
    os.environ["FTJOBS_HOME"], os.environ["GLOO_SOCKET_IFNAME"] = tempfile.mkdtemp(), "lo"
    ratios = []
    for _ in range(_TURNS):
        with fleets.under_ftjobs([], 2, _SCRIPT) as (trainers, _run):
            ours = _step_secs("ftjobs", trainers)
        with fleets.under_torchrun(Path(tempfile.mkdtemp()), [], [], 2, _SCRIPT) as trainers:
            ratios.append(ours / _step_secs("torchrun", trainers))
    print(f"over torchrun: {statistics.median(ratios):.3f}")


if __name__ == "__main__":
    inside = [sys.executable, "-c", "from benchmarks.overlap import compare; compare()"]
    sys.exit(subprocess.call(in_a_namespace(inside)))
