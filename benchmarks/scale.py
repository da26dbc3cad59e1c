"""What size costs: `python -m benchmarks.scale [CASE...]`."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import multiprocessing
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import psutil
from torchx import specs

from benchmarks.command_line import parse_with_cases
from benchmarks.fleets import BIN, kill_tree, precompile
from ftjobs import api
from ftjobs.history.records import encode
from ftjobs.history.run_dir import RunDir, home
from ftjobs.model import events as ev
from ftjobs.model.config import RunConfig
from ftjobs.platforms.backend import JobInfo, NamedJobsBackend
from ftjobs.report.incidents import percentiles
from ftjobs.runner.in_process import collect_garbage_rarely, host, run_runner
from tests.clusters.slurm_site import SlurmCluster, SlurmSite

# In a process of their own, so that the other agents' backlog is not counted as the runner's.
_VICTIMS = 5
_STAND_IN_STORE = (
    "class TCPStore:\n    def __init__(self, *args, **options):\n        self.port = 1\n"
)


class SimulatedScheduler(NamedJobsBackend):
    """Every job runs at once and for ever."""

    busy_poll_secs, quiet_poll_secs, submit_gap_secs = 2, 60, 0

    def __init__(self, run: RunDir) -> None:
        super().__init__(run, run.config())
        self._jobs: dict[str, JobInfo] = {}

    def _submit_dryrun(self, app: specs.AppDef, cfg: Any) -> specs.AppDryRunInfo[str, Any]:
        return specs.AppDryRunInfo(app.name, str)

    def schedule(self, dryrun_info: specs.AppDryRunInfo[str, Any]) -> str:
        name = dryrun_info.request
        self._jobs[name] = JobInfo(name, name, specs.AppState.RUNNING)
        return name

    def run_jobs(self) -> list[JobInfo]:
        return list(self._jobs.values())

    def find(self, names: Collection[str]) -> list[JobInfo]:
        return [self._jobs[name] for name in names if name in self._jobs]

    def cancel_all(self, job_ids: Collection[str]) -> None:
        for job_id in job_ids:
            self._jobs.pop(job_id, None)


def new_run(name: str, groups: int) -> RunDir:
    run = RunDir(home() / name)
    keys = {"scheduler": "local", "replica_count": groups, "lighthouse": {"address": "unused:1"}}
    run.create(RunConfig.model_validate(keys))
    return run


def serve(run: RunDir) -> None:
    collect_garbage_rarely()
    host(run_runner(SimulatedScheduler(run), lambda runner: None))


def start_runner(stack: contextlib.ExitStack, run: RunDir) -> psutil.Process:
    runner = multiprocessing.get_context("spawn").Process(target=serve, args=(run,))
    runner.start()
    stack.callback(runner.join)
    stack.callback(runner.kill)
    return psutil.Process(runner.pid)


def timed(*command: str | Path) -> float:
    started = time.monotonic()
    subprocess.run([BIN / "ftjobs", *command], check=True, capture_output=True)
    return time.monotonic() - started


def groups(options: argparse.Namespace) -> None:
    for count in options.groups:
        secs = options.longest_secs if count == max(options.groups) else options.secs
        run = new_run(f"groups-{count}", count)
        with contextlib.ExitStack() as stack:
            runner = start_runner(stack, run)
            agents = []
            for first, end, role in (
                (0, count - _VICTIMS, "steady"),
                (count - _VICTIMS, count, "victims"),
            ):
                command = [
                    "-m",
                    "benchmarks.simulated_agents",
                    str(run.path),
                    str(first),
                    str(end),
                    role,
                ]
                agents.append(subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE))
                stack.callback(kill_tree, agents[-1])
            api.Run(run).wait(lambda s: all(group.holds_state for group in s.groups), 120)
            time.sleep(5)
            since, cpu_before = time.time(), sum(runner.cpu_times()[:2])
            memory_before, bytes_before = runner.memory_info().rss, run.history.stat().st_size
            time.sleep(secs)
            cores = (sum(runner.cpu_times()[:2]) - cpu_before) / secs
            memory, grown = runner.memory_info().rss, run.history.stat().st_size - bytes_before
            status_secs = [timed("status", run.run_id) for _ in range(10)]
        assert agents[1].stdout is not None
        samples = [map(float, line.split()) for line in agents[1].stdout]
        latencies = [took * 1000 for at, took in samples if since < at < since + secs]
        tail = percentiles(latencies)
        assert tail is not None
        print(
            f"  {count} groups: {cores:.3f} cores; {memory_before >> 20} then {memory >> 20} MB; "
            f"failure to restart order median {statistics.median(latencies):.0f} ms, "
            f"p99 {tail.p99:.0f} ms, max {tail.max:.0f} ms ({len(latencies)}); status median "
            f"{statistics.median(status_secs):.2f} s, max {max(status_secs):.2f} s; "
            f"history {grown / secs:.0f} bytes/s",
            flush=True,
        )


def history(options: argparse.Namespace) -> None:
    run = new_run("million", 2)
    with run.history.open("ab") as file:
        file.write(
            encode(ev.StepCommitted(at=1, step=1, quorum_id=1, contributors=2, members=[(0, 1)]))
        )
        for step in range(2, 1_000_001):
            file.write(encode(ev.StepCommitted(at=step, step=step, quorum_id=1, contributors=2)))
    report_secs = timed("report", run.run_id)
    size, started = run.history.stat().st_size, time.monotonic()
    with contextlib.ExitStack() as stack:
        runner = start_runner(stack, run)
        while run.history.stat().st_size == size:
            time.sleep(0.02)
        print(
            f"  a million steps, {size >> 20} MB: report {report_secs:.1f} s; "
            f"resume {time.monotonic() - started:.1f} s, in {runner.memory_info().rss >> 20} MB"
        )


def slurm(options: argparse.Namespace) -> None:
    """Real jobs and agents. Workers sleep, and the store is a stand-in: 200 torches do not fit."""
    directory = home().parent / "slurm"
    (directory / "torch").mkdir(parents=True)
    (directory / "torch" / "__init__.py").write_text("class cuda:\n    is_initialized = bool\n")
    (directory / "torch" / "distributed.py").write_text(_STAND_IN_STORE)
    calls = directory / "calls"
    for tool in ("sbatch", "squeue", "scancel"):
        (directory / tool).write_text(
            f'#!/bin/sh\necho {tool} $(date +%s.%N) >>{calls}\nexec {shutil.which(tool)} "$@"\n'
        )
        (directory / tool).chmod(0o755)
    count = options.jobs
    with (
        SlurmCluster(nodes=8, cpus=32) as cluster,
        contextlib.closing(SlurmSite(directory, cluster)) as site,
    ):
        site.env["PATH"] = f"{directory}:{site.env['PATH']}"
        flags = [
            f"--env=PYTHONPATH={directory}",
            "--set=resources.gpu=0",
            "--set=recovery.node_timeout_secs=120",
        ]
        started = time.monotonic()
        run = site.start(f"--replica-count={count}", *flags, "--no-python", "sleep", "--", "10000")
        run.wait(lambda: len(run.events(ev.ServiceReady)) > count, "every job", 900)
        up = time.monotonic()
        targets = [f"--group={group}" for group in range(0, count, 10)]
        run.punish("kill_all", *targets)
        run.wait(
            lambda: len(run.events(ev.ServiceReady)) > count + len(targets), "the relaunches", 900
        )
        punished = time.monotonic()
        run.stop()
        stopped, left = time.monotonic(), len(cluster.queue())
    times: dict[str, list[float]] = {}
    for tool, at in map(str.split, calls.read_text().splitlines()):
        times.setdefault(tool, []).append(float(at))
    busiest = max(len(list(same)) for _, same in itertools.groupby(times["sbatch"], key=int))
    print(
        f"  {count} jobs: up in {up - started:.0f} s; {len(targets)} cancelled and replaced in "
        f"{punished - up:.0f} s; stopped in {stopped - punished:.0f} s, {left} left; "
        f"{len(times['squeue'])} squeue, {len(times['scancel'])} scancel, "
        f"at most {busiest} sbatch a second"
    )


def main() -> None:
    cases = {"groups": groups, "history": history, "slurm": slurm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--secs", type=float, default=60, help="to measure each size for")
    parser.add_argument("--longest-secs", type=float, default=520, help="for the largest: a p99")
    parser.add_argument("--jobs", type=int, default=200)
    options = parse_with_cases(parser, cases)
    precompile()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory(prefix="ftjobs-benchmark-") as directory:
        os.environ["FTJOBS_HOME"] = f"{directory}/home"
        for name in options.cases:
            print(name, flush=True)
            cases[name](options)


if __name__ == "__main__":
    main()
