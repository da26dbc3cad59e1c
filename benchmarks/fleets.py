"""Groups of the test trainer, under each launcher that is compared.

Every figure comes from the `commit STEP DIGEST TIME` lines that the trainers print themselves.
"""

from __future__ import annotations

import abc
import compileall
import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from ftjobs import api

GROUPS = 5
PATIENCE_SECS = 200
ROOT = Path(__file__).parent.parent
TRAINER = ROOT / "tests" / "scripts" / "trainer.py"
BIN = Path(sys.executable).parent


def precompile() -> None:
    """As pip does for a wheel. A checkout may be kept from caching its bytecode."""
    compileall.compile_dir(ROOT / "ftjobs", quiet=1)


class Fleet(abc.ABC):
    @abc.abstractmethod
    def logs(self, group: int) -> Sequence[Path]:
        """One for each of the group's lives, in order."""

    @abc.abstractmethod
    def relaunch(self, group: int) -> None:
        """Called right after its worker was killed."""

    def casualties(self) -> list[int]:
        """Groups that died by themselves, and that nothing else will relaunch."""
        return []


class Trainers:
    def __init__(self, fleet: Fleet, groups: int = GROUPS) -> None:
        self._fleet = fleet
        self.groups = range(groups)

    def lives(self, group: int) -> list[str]:
        return [log.read_text(errors="replace") for log in self._fleet.logs(group)]

    def commits(self, group: int) -> list[float]:
        return [t for life in self.lives(group) for t in commit_times(life)]

    def heal_rates(self) -> list[float]:
        logs = "\n".join(life for group in self.groups for life in self.lives(group))
        return [float(rate) for rate in re.findall(r"^heal (\d+) bytes/s$", logs, re.MULTILINE)]

    def pid(self, group: int) -> int:
        return int(re.findall(r"^pid (\d+)$", "\n".join(self.lives(group)), re.MULTILINE)[-1])

    def kill(self, group: int) -> float:
        pid = self.pid(group)
        killed_at = time.time()
        os.kill(pid, signal.SIGKILL)
        self._fleet.relaunch(group)
        return killed_at

    def settle(self, since: float, steps: int = 5, groups: Sequence[int] = ()) -> None:
        """Until every group, or each of those, has committed `steps` times after `since`."""
        deadline = time.time() + PATIENCE_SECS
        for group in groups or self.groups:
            while sum(at > since for at in self.commits(group)) < steps:
                if time.time() > deadline:
                    raise TimeoutError(f"group {group} did not train again in {PATIENCE_SECS} s")
                for casualty in self._fleet.casualties():
                    print(f"    group {casualty}, a survivor, died too", flush=True)
                    self._fleet.relaunch(casualty)
                time.sleep(0.2)

    def longest_gap(self, groups: Sequence[int], since: float) -> float:
        gaps = []
        for group in groups:
            times = self.commits(group)
            gaps += [b - a for a, b in itertools.pairwise(times) if b > since]
        return max(gaps)


def commit_times(log: str) -> list[float]:
    return [float(at) for at in re.findall(r"^commit \d+ \w+ (\d+\.\d{4})$", log, re.MULTILINE)]


class FtjobsFleet(Fleet):
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def logs(self, group: int) -> list[Path]:
        logs = self._directory.glob(f"logs/group-{group}/attempt-*/rank-0.log")
        return sorted(logs, key=lambda log: int(log.parent.name.removeprefix("attempt-")))

    def relaunch(self, group: int) -> None:
        """The runner does."""


@contextlib.contextmanager
def under_ftjobs(
    args: Sequence[str],
    groups: int = GROUPS,
    script: Path = TRAINER,
    recovery: Mapping[str, object] = {},
) -> Iterator[tuple[Trainers, api.Run]]:
    with api.start(
        script=script, args=args, replica_count=groups, scheduler="local", recovery=recovery
    ) as run:
        yield Trainers(FtjobsFleet(run.directory), groups), run


class StockFleet(Fleet):
    """The stock lighthouse and one torchrun for each group, relaunched at once."""

    def __init__(self, directory: Path, groups: int, program: Sequence[str | Path]) -> None:
        self._directory = directory
        self._program = program
        self._processes: list[subprocess.Popen[bytes]] = []
        self._latest: dict[int, subprocess.Popen[bytes]] = {}
        self._lives = [0] * groups
        self._url = ""

    def start(self, lighthouse_flags: Sequence[str]) -> None:
        log = self._directory / "lighthouse.log"
        flags = ["--min_replicas=1", "--bind=127.0.0.1:0", *lighthouse_flags]
        self._spawn([BIN / "torchft_lighthouse", *flags], log, {})
        while not (port := re.search(r"listening on: \S+:(\d+)", log.read_text())):
            time.sleep(0.2)
        self._url = f"http://127.0.0.1:{port[1]}"
        for group in range(len(self._lives)):
            self.relaunch(group)

    def logs(self, group: int) -> list[Path]:
        return [self._directory / f"{group}-{life}.log" for life in range(self._lives[group])]

    def relaunch(self, group: int) -> None:
        self._lives[group] += 1
        rendezvous = [
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
        ]
        env = {"TORCHFT_LIGHTHOUSE": self._url, "REPLICA_GROUP_ID": str(group), "RUST_LOG": "warn"}
        env["NUM_REPLICA_GROUPS"] = str(len(self._lives))
        # In the baseline's favour: at the default, waiting survivors die, and then others do.
        env["TORCHFT_QUORUM_TIMEOUT_SEC"] = "600"
        command: list[str | Path] = [BIN / "torchrun", *rendezvous, *self._program]
        self._spawn(command, self.logs(group)[-1], env)
        self._latest[group] = self._processes[-1]

    def casualties(self) -> list[int]:
        return [group for group, process in self._latest.items() if process.poll() is not None]

    def close(self) -> None:
        for process in self._processes:
            kill_tree(process)

    def _spawn(self, command: Sequence[str | Path], log: Path, env: dict[str, str]) -> None:
        with log.open("wb") as output:
            env = {**os.environ, "OMP_NUM_THREADS": "1", **env}
            self._processes.append(subprocess.Popen(command, env=env, stdout=output, stderr=output))


@contextlib.contextmanager
def under_torchrun(
    directory: Path,
    args: Sequence[str],
    lighthouse_flags: Sequence[str] = (),
    groups: int = GROUPS,
    script: Path = TRAINER,
) -> Iterator[Trainers]:
    with contextlib.closing(StockFleet(directory, groups, [script, *args])) as fleet:
        fleet.start(lighthouse_flags)
        yield Trainers(fleet, groups)


class RayFleet(Fleet):
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def logs(self, group: int) -> list[Path]:
        return list(self._directory.glob(f"{group}.log"))

    def relaunch(self, group: int) -> None:
        """Ray Train does."""


@contextlib.contextmanager
def under_ray(directory: Path, python: Path) -> Iterator[Trainers]:
    """In a network namespace with only loopback, because Ray listens on every interface."""
    driver = [python, Path(__file__).with_name("ray_driver.py"), TRAINER, directory, str(GROUPS)]
    isolate = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"']
    with (directory / "driver.log").open("wb") as output:
        process = subprocess.Popen(
            [*isolate, "sh", *map(str, driver)], stdout=output, stderr=output
        )
    try:
        yield Trainers(RayFleet(directory))
    finally:
        kill_tree(process)


def kill_tree(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        root = psutil.Process(process.pid)
        for each in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()
