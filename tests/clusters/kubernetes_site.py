"""The Kubernetes test cluster, or your own.

For your own, set FTJOBS_TEST_KUBERNETES to a job file with `kubernetes.image`, `kubernetes.pvc` and
whatever else your pods need. The tests use your kubeconfig, and need kubectl.
"""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import yaml

from ftjobs.model.config_loading import merge
from ftjobs.platforms.kubernetes.checks import client_rules
from tests.harness import ROOT, TRAINER, Site, wait_for

SCRIPT = Path(__file__).with_name("kubernetes.sh")
MIRROR = Path(__file__).with_name("kubernetes_mirror.py")
OWN_JOB_FILE = os.environ.get("FTJOBS_TEST_KUBERNETES")
KINDS = "configmaps,secrets,services,serviceaccounts,roles,rolebindings,replicasets,jobs,pods"
# One condition looks at the history several times.
_ONE_LOOK_SECS = 0.05
_SCRIPTS_IN_PODS = Path("/mnt/test-scripts")


def why_unavailable():
    if OWN_JOB_FILE:
        return not shutil.which("kubectl") and "tests on your own cluster need kubectl"
    if os.geteuid() != 0:
        return "the Kubernetes test cluster needs root"
    if not Path("/sys/fs/cgroup/memory").is_dir():
        return "the Kubernetes test cluster needs cgroup v1"
    tools = os.environ.get("K8S_TOOLS") or f"{tempfile.gettempdir()}/ftjobs-kubernetes-tools"
    path = f"{tools}/bin:{os.environ['PATH']}:/usr/sbin:/sbin"
    needed = ("kubelet", "etcd", "coredns", "containerd", "runc", "busybox", "iptables")
    missing = [tool for tool in needed if not shutil.which(tool, path=path)]
    return missing and f"the Kubernetes test cluster needs {missing[0]}; see {SCRIPT.name}"


@contextlib.contextmanager
def open_cluster():
    with contextlib.closing(OwnCluster() if OWN_JOB_FILE else ThrowAwayCluster()) as cluster:
        cluster.start()
        yield cluster


class OwnCluster:
    prefix = ()

    def __init__(self):
        self.env = {key: value for key, value in os.environ.items() if key != "FTJOBS_HOME"}
        self.client_env = {}
        self.job = self._job()
        self._scripts = f"ftjobs-test-scripts-{secrets.token_hex(3)}"
        scripts = {"mountPath": str(_SCRIPTS_IN_PODS), "configMap": {"name": self._scripts}}
        self.job["kubernetes"].setdefault("volumes", []).append(scripts)

    def start(self):
        names = (TRAINER.name, "sitecustomize.py", "no_checkpoints.py", "planted.py")
        files = [f"--from-file={TRAINER.with_name(name)}" for name in names]
        self.kubectl("create", "configmap", self._scripts, *files)

    def close(self):
        self.kubectl("delete", "configmap", self._scripts, "--ignore-not-found")

    def kubectl(self, *args, stdin=None):
        settings = self.job["kubernetes"]
        flags = [f"--{key}={settings[key]}" for key in ("context", "namespace") if key in settings]
        return self._run(*self.prefix, "kubectl", *flags, *args, stdin=stdin)

    def apply(self, *objects):
        self.kubectl("apply", "-f-", stdin=yaml.safe_dump_all(objects))

    def get(self, kinds, selector):
        return json.loads(self.kubectl("get", kinds, "-l", selector, "-ojson"))["items"]

    def require_throw_away(self):
        pytest.skip("it would disturb the other users of your cluster")

    def reset(self):
        """Between tests."""

    def _job(self):
        return yaml.safe_load(Path(OWN_JOB_FILE).read_text())

    def _run(self, *command, stdin=None):
        result = subprocess.run(
            list(map(str, command)), env=self.env, input=stdin, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout


class ThrowAwayCluster(OwnCluster):
    """ftjobs runs as a user who has exactly the rights that the doctor asks for."""

    prefix = (SCRIPT, "exec")

    def __init__(self):
        super().__init__()
        self._directory = Path(tempfile.mkdtemp(prefix="k8s-"))
        state = self._directory / "c"
        self.env["K8S_DIR"] = str(state)
        self.client_env = {"K8S_DIR": str(state), "K8S_KUBECONFIG": str(state / "developer.conf")}
        self._has_dead_node = False

    def start(self):
        self._run(SCRIPT, "up")
        rules = [{"apiGroups": [g], "resources": [r], "verbs": v} for g, r, v in client_rules()]
        rbac = "rbac.authorization.k8s.io/v1"
        shared = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        storage = {"storage": "1Gi"}
        host_path = {"path": str(self._directory / "claim"), "type": "DirectoryOrCreate"}
        volume = {**shared, "capacity": storage, "hostPath": host_path}
        claim = {**shared, "resources": {"requests": storage}, "volumeName": "runs"}
        self.apply(
            _object("v1", "Namespace", "ml"),
            _object("v1", "PersistentVolume", "runs", spec=volume),
            _object(rbac, "Role", "developer", rules=rules),
        )
        self.kubectl("create", "rolebinding", "developer", "--role=developer", "--user=developer")
        # A claim that comes too early is looked at again only after 15 s.
        self.kubectl("wait", "--for=jsonpath={.status.phase}=Available", "pv/runs")
        self.apply(_object("v1", "PersistentVolumeClaim", "runs", spec=claim))
        super().start()
        self.kubectl("wait", "--for=jsonpath={.status.phase}=Bound", "pvc/runs")

    def close(self):
        self._run(SCRIPT, "down")
        shutil.rmtree(self._directory)

    @property
    def claim(self):
        return self._directory / "claim"

    def require_throw_away(self):
        pass

    def power_off(self, node):
        self._has_dead_node = True
        self._run(SCRIPT, "kill-node", node.removeprefix("node"))

    def reset(self):
        if self._has_dead_node:
            self._has_dead_node = False
            self._run(SCRIPT, "down")
            self.start()

    def _job(self):
        """The image is a bare busybox, so pods borrow this machine's Python."""
        paths = {"/usr", sys.base_prefix, sys.prefix, str(ROOT.resolve())}
        volumes = [
            {"mountPath": p, "readOnly": True, "hostPath": {"path": p}} for p in sorted(paths)
        ]
        settings = {"namespace": "ml", "image": "ftjobs.invalid/base:1", "pvc": "runs"}
        return {"python": sys.executable, "kubernetes": settings | {"volumes": volumes}}


def _object(version, kind, name, **body):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **body}


class KubernetesSite(Site):
    """Commands run as on a laptop: they have a kubeconfig, and do not use the claim."""

    scheduler = "kubernetes"
    poll_secs = 0.4  # each look goes through the API server, a kubelet and a pod

    def __init__(self, directory, cluster):
        super().__init__(directory)
        cluster.reset()
        self.cluster = cluster
        self.prefix = cluster.prefix
        self.env |= cluster.client_env
        self.job_file = directory / "job.yaml"
        self.configure()
        self._refreshed_at = 0
        self._mirror = subprocess.Popen(
            [*self.prefix, sys.executable, MIRROR],
            env=cluster.env | cluster.client_env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def configure(self, **keys):
        """Job-file keys for the runs that start after this."""
        # Pods may share two cores, so each keeps to one thread.
        # A frozen pod is waited for until its grace period is over.
        quick = {"env": {"OMP_NUM_THREADS": "1"}, "recovery": {"stop_grace_secs": 5}}
        base = merge(self.cluster.job, quick)
        self.job_file.write_text(yaml.safe_dump(merge(base, keys)))

    def run_flags(self):
        return [*super().run_flags(), f"--config={self.job_file}"]

    def trainer(self):
        return _SCRIPTS_IN_PODS / TRAINER.name

    def shared(self, name):
        self.cluster.require_throw_away()
        return Path("/mnt/ftjobs", name), self.cluster.claim / name

    def refresh(self, run, logs=False):
        if not logs and time.monotonic() - self._refreshed_at < _ONE_LOOK_SECS:
            return
        print(json.dumps([str(run.dir.path), logs]), file=self._mirror.stdin, flush=True)
        assert (answer := self._mirror.stdout.readline()) == "\n", answer
        self._refreshed_at = time.monotonic()

    def jobs_of(self, run):
        found = self.cluster.get(KINDS, f"ftjobs/run={run.id}")
        return [f"{each['kind']}/{each['metadata']['name']}" for each in found]

    def pods_of(self, run, selector="ftjobs/role=group"):
        pods = self.cluster.get("pods", f"ftjobs/run={run.id},{selector}")
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def group_pods(self, run, group):
        return self.pods_of(run, f"job-name={run.status().groups[group].job_id}")

    def kill_runner(self, run):
        self.cluster.kubectl("delete", "pod", "-l", f"ftjobs/run={run.id},ftjobs/role=runner")

    def close(self):
        run_ids = [path.parent.name for path in self.home.glob("*/history.jsonl")]
        try:
            self._mirror.communicate()
            super().close()
        finally:
            if run_ids:
                selector = f"ftjobs/run in ({','.join(run_ids)})"
                self.cluster.kubectl("delete", "configmaps", "-l", selector)
                wait_for(lambda: not self.cluster.get("pods", selector), "the runs' pods to go")
