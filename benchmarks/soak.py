"""Faults, cable pulls and drains on the Slurm test cluster: `python -m benchmarks.soak`.

It exits with 1 unless the weights stay equal, no step is undone, no healthy group is restarted
and nothing is left behind.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ftjobs.model import events as ev
from ftjobs.model.faults import FAULTS
from tests.clusters.slurm_site import SlurmCluster, SlurmSite
from tests.harness import wait_for

GROUPS = 3
RANKS = 2
# Slurm's SlurmdTimeout is longer than a short cut, and shorter than a long one.
_SLURM_TIMEOUT_SECS = 20
_SHORT_CUT_SECS = 5
_DRAIN_SECS = 20
_FLAGS = [
    *("--detach", "--verify", f"--replica-count={GROUPS}", f"--nproc-per-node={RANKS}"),
    # The runner and the lighthouse then share a node that no group is on.
    *("--set=slurm.sbatch.exclude=sln1,sln2", "--set=slurm.control_sbatch.exclude=sln[3-8]"),
    *("--set=recovery.hang_timeout_secs=30", "--", "--timeout-secs=15", "--step-secs=0.3"),
]


class Soak:
    def __init__(self, site: Any, seed: int) -> None:
        self._site, self._random = site, random.Random(seed)
        self.run = site.train(*_FLAGS)
        # Each returns the groups that it may cost a restart.
        self.troubles: dict[str, Callable[[], set[int]]] = {
            "short cut, runner": self._cut_the_runner,
            "long cut, runner": self._lose_the_runners_node,
            "long cut, group": self._lose_a_groups_node,
            "drain, group": lambda: self._drain(self._victim()),
            "drain, lighthouse": lambda: self._drain(ev.LIGHTHOUSE),
        }
        # Gloo has no process of its own to kill. And this trainer's ranks do not average with each
        # other, so the gradients of a corrupt one would rightly fail the run.
        for kind in FAULTS.keys() - {"kill-comms-process", "corrupt"}:
            self.troubles[kind] = lambda kind=kind: self._punish(kind)  # type: ignore[misc]

    def rounds(self) -> Iterator[str]:
        while True:
            yield from self._random.sample(sorted(self.troubles), len(self.troubles))

    def strike(self, name: str) -> list[str]:
        """Returns once every group trains again, with the restarts that it does not explain."""
        before = len(self.run.events(ev.AttemptStopping))
        victims = self.troubles[name]()
        self.run.wait_training(steps=10)
        stops = self.run.events(ev.AttemptStopping)[before:]
        return [f"after {name}: {stop!r}" for stop in stops if stop.group not in victims]

    def _victim(self) -> int:
        return self._random.randrange(GROUPS)

    def _with_its_guest(self, group: int) -> set[int]:
        status = self.run.status()
        hosts_it = status.lighthouse.hosts == status.groups[group].hosts
        return {group, ev.LIGHTHOUSE} if hosts_it else {group}

    def _punish(self, kind: ev.FaultKind) -> set[int]:
        traits, group, number = FAULTS[kind], self._victim(), len(self.run.events(ev.FaultInjected))
        attempt, stops = self.run.restarts()[group], len(self.run.events(ev.AttemptStopping))
        victims = self._with_its_guest(group) if traits.fatal else set()
        aim = [] if traits.hits == "control" else [f"--group={group}"]
        runners = len(self.run.events(ev.RunnerStarted))
        self.run.punish("kill_one", f"--fault={kind}", *aim)
        if kind == "runner":
            self._wait(lambda: len(self.run.events(ev.RunnerStarted)) > runners)
        elif kind == "lighthouse":
            self._wait(lambda: len(self.run.events(ev.AttemptStopping)) > stops)
            return {ev.LIGHTHOUSE}
        else:
            self._wait(
                lambda: (
                    self.run.restarts()[group] > attempt
                    or self.run.events(ev.FaultSurvived, fault=number)
                )
            )
        return victims

    @contextlib.contextmanager
    def _cut(self, host: str) -> Iterator[None]:
        self._site.cluster.control("cut-node", host)
        yield
        self._site.cluster.control("heal-node", host)

    def _cut_the_runner(self) -> set[int]:
        with self._cut(self.run.dir.runner_record().host):
            time.sleep(_SHORT_CUT_SECS)
        return set()

    def _lose_the_runners_node(self) -> set[int]:
        runner, runners = self.run.dir.runner_record(), len(self.run.events(ev.RunnerStarted))
        shares = runner.host in self.run.status().lighthouse.hosts
        with self._cut(runner.host):
            self._wait(lambda: len(self.run.events(ev.RunnerStarted)) > runners)
        return {ev.LIGHTHOUSE} if shares else set()

    def _lose_a_groups_node(self) -> set[int]:
        group, status = self._victim(), self.run.status()
        (host,) = status.groups[group].hosts
        victims = {each.group for each in (*status.groups, status.lighthouse) if host in each.hosts}
        with self._cut(host):
            self._wait(lambda: self.run.restarts()[group] > status.groups[group].restarts)
        return victims

    def _drain(self, group: int) -> set[int]:
        status = self.run.status()
        if group == ev.LIGHTHOUSE and status.lighthouse.job_id is None:
            # It is a guest by now, so it goes with the job that it is in.
            group = next(g.group for g in status.groups if g.hosts == status.lighthouse.hosts)
        target = status.lighthouse if group == ev.LIGHTHOUSE else status.groups[group]
        victims = {group} if group == ev.LIGHTHOUSE else self._with_its_guest(group)
        self._site.execute("scontrol", "update", "PartitionName=main", "State=DRAIN")
        self._site.execute("scancel", target.job_id)
        time.sleep(_DRAIN_SECS)
        self._site.execute("scontrol", "update", "PartitionName=main", "State=UP")
        return victims

    def _wait(self, condition: Callable[[], object]) -> None:
        self.run.wait(condition, "the trouble to show")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        SlurmCluster(settings=f"SlurmdTimeout={_SLURM_TIMEOUT_SECS}") as cluster,
        contextlib.closing(SlurmSite(Path(directory), cluster)) as site,
    ):
        soak = Soak(site, options.seed)
        run, counts, unexplained = soak.run, collections.Counter[str](), []
        run.wait_training(steps=12)
        end = time.monotonic() + 60 * options.minutes
        for name in itertools.takewhile(lambda _: time.monotonic() < end, soak.rounds()):
            started = time.monotonic()
            unexplained += (news := soak.strike(name))
            counts[name] += 1
            print(
                f"{name}: all train again after {time.monotonic() - started:.0f} s",
                *news,
                flush=True,
            )
        for rank in range(RANKS):
            run.assert_equal_weights(rank)
        run.stop()
        steps = [event.step for event in run.events(ev.StepCommitted)]
        undone = sum(later <= earlier for earlier, later in itertools.pairwise(steps))
        verdict = run.report(code=None)["verdict"]["result"]
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not (cluster.queue() or site.own_processes()), "an empty cluster")
        left = len(cluster.queue()) + len(site.own_processes())
    print(f"{counts.total()} troubles of {len(counts)} kinds, {min(counts.values())}+ of each")
    print(f"{steps[-1]} steps, {undone} undone; weights equal; verdict {verdict}")
    print(f"{len(unexplained)} healthy restarted; {left} jobs or processes left behind")
    return int(bool(undone or unexplained or left or verdict != "pass"))


if __name__ == "__main__":
    sys.exit(main())
