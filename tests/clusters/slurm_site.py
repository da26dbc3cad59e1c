"""The Slurm test cluster, which boots in a second or two."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.harness import Site

SCRIPT = Path(__file__).with_name("slurm.sh")
NODES = 8
# Jobs in `urgent` preempt those in `main`.
_EXTRA = """
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=10 MaxTime=INFINITE State=UP
"""


def why_unavailable():
    if os.geteuid() != 0:
        return "the Slurm test cluster needs root"
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    missing = [t for t in ("slurmctld", "slurmd", "munged", "ip") if not shutil.which(t, path=path)]
    return missing and f"the Slurm test cluster needs {missing[0]}; see tests/clusters/slurm.sh"


def skip_or_fail(reason):
    """CI must not pass by skipping."""
    (pytest.fail if os.environ.get("FTJOBS_TEST_CLUSTERS") == "required" else pytest.skip)(reason)


class SlurmCluster:
    def __init__(self, nodes=NODES, cpus=16, settings=""):
        self.directory = Path(tempfile.mkdtemp(prefix="sl-"))
        self.directory.chmod(0o755)
        self.nodes = nodes
        self.env = {
            **os.environ,
            "SL_DIR": str(self.directory / "c"),
            "SL_GPUS": "8",
            "SL_CPUS": str(cpus),
            "SL_MEM": "64000",
            "SL_EXTRA": _EXTRA + settings,
        }
        self.env.pop("FTJOBS_HOME", None)  # it marks a test's own processes

    def __enter__(self):
        try:
            self.control("up", self.nodes)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.control("down")
        shutil.rmtree(self.directory)

    def control(self, *args):
        result = subprocess.run(
            [SCRIPT, *map(str, args)], env=self.env, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def power_off(self, node):
        self.control("kill-node", node)

    @contextlib.contextmanager
    def controller_down(self):
        self.control("stop-controller")
        try:
            yield
        finally:
            self.control("start-controller")

    def make_reachable(self, *paths):
        """On the cluster's machines only, lets other users reach paths under a private home."""
        machines = ["slhead", *(f"sln{number + 1}" for number in range(self.nodes))]
        for top in {up for path in paths for up in path.parents if not up.stat().st_mode & 1}:
            view = Path(tempfile.mkdtemp(dir=self.directory))
            view.chmod(0o755)
            inside = {p: view / p.relative_to(top) for p in paths if top in p.parents}
            for machine in machines:
                for path, copy in inside.items():
                    self.on(machine, "mount", "--mkdir", "--bind", path, copy)
                self.on(machine, "mount", "--rbind", view, top)

    def on(self, machine, *command):
        return self.control("exec", "-n", machine, *command)

    def queue(self, fields="%j"):
        return self.control("exec", "squeue", "-h", "-o", fields).splitlines()


class SlurmSite(Site):
    """Commands run on the head node, as on a login node."""

    scheduler = "slurm"
    prefix = (SCRIPT, "exec")

    def __init__(self, directory, cluster):
        super().__init__(directory)
        self.cluster = cluster
        self.env["SL_DIR"] = cluster.env["SL_DIR"]

    def jobs_of(self, run):
        return [name for name in self.cluster.queue() if name.startswith(run.id)]

    def kill_runner(self, run):
        """Its record has its pid on its node, which is not its pid here."""
        record = run.dir.runner_record()
        for process in self.own_processes():
            pids = Path(f"/proc/{process.pid}/status").read_text().partition("NSpid:")[2]
            namespace = os.readlink(f"/proc/{process.pid}/ns/pid")
            if record.machine.endswith(namespace) and pids.split("\n")[0].split()[-1] == str(
                record.pid
            ):
                return psutil.Process(process.pid).kill()
        raise AssertionError("the runner is not running")
