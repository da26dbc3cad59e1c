"""The Slurm test cluster, started once for all the tests that need it."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.harness import Site, wait_for

SCRIPT = Path(__file__).with_name("slurm.sh")
NODES = 5
# Jobs in `urgent` preempt those in `main`, which get SIGTERM and then three seconds.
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
    def __init__(self, nodes=NODES, cpus=16):
        self.directory = Path(tempfile.mkdtemp(prefix="sl-"))
        self.directory.chmod(0o755)
        self.nodes = nodes
        self.env = {
            **os.environ,
            "SL_DIR": str(self.directory / "c"),
            "SL_GPUS": "8",
            "SL_CPUS": str(cpus),
            "SL_MEM": "64000",
            "SL_EXTRA": _EXTRA,
        }
        self.env.pop("FTJOBS_HOME", None)  # it marks a test's own processes
        self._off = set()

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
        self._off.add(node)

    def power_on(self, node):
        self.control("start-node", node)
        self._off.discard(node)

    def queue(self, fields="%j"):
        return self.control("exec", "squeue", "-h", "-o", fields).splitlines()

    def reset(self):
        for node in list(self._off):
            self.power_on(node)
        if job_ids := self.queue("%i"):
            self.control("exec", "scancel", *job_ids)
        wait_for(lambda: not self.queue(), "an empty queue")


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

    def close(self):
        try:
            super().close()
        finally:
            self.cluster.reset()
