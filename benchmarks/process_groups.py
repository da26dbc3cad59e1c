"""What each fault costs on NCCL: `python -m benchmarks.process_groups [PROCESS_GROUP...]`."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile

from ftjobs import api
from ftjobs.jobs.gpus import visible_gpus
from ftjobs.model.config import RunConfig


def wait_calm(run: api.Run, steps: int = 20) -> None:
    target = run.status().step + steps
    run.wait(lambda s: s.step >= target and all(g.state == "training" for g in s.groups), 600)


def measure(process_group: str, repeats: int) -> bool:
    comms = "kill-comms-process" if process_group.startswith("baby") else "abort-comms"
    keys = {"scheduler": "local", "replica_count": 3, "verify": True, "verify_every": 10}
    with api.start(process_group=process_group, **keys) as run:
        wait_calm(run)
        for fault in ["sigkill", "collective-error", comms] * repeats:
            run.punish(fault, protect=[0])
            wait_calm(run)
    report = run.report()
    print(f"{process_group}: verdict {report.verdict.result}; {report.versions}")
    for kind, figures in report.faults.items():
        if figures.stall_secs and figures.total_secs:
            print(
                f"  {kind}: {figures.recovered} of {figures.injected} recovered; stall median "
                f"{figures.stall_secs.p50:.2f} s, max {figures.stall_secs.max:.2f} s; "
                f"recovery median {figures.total_secs.p50:.2f} s"
            )
    recovered = all(figures.recovered == figures.injected for figures in report.faults.values())
    return recovered and report.verdict.result == "pass"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("process_groups", nargs="*", default=["nccl", "baby-nccl"])
    parser.add_argument("--repeats", type=int, default=10)
    options = parser.parse_args()
    os.environ["FTJOBS_HOME"] = tempfile.mkdtemp(prefix="ftjobs-benchmark-")
    if any("nccl" in name for name in options.process_groups) and not visible_gpus(RunConfig()):
        sys.exit("NCCL needs a GPU, and none is visible")
    passed = [measure(name, options.repeats) for name in options.process_groups]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
