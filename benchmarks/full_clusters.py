"""The test clusters with every free node taken by someone else's jobs."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.clusters.kubernetes_site import KubernetesSite, ThrowAwayCluster
from tests.clusters.slurm_site import SlurmCluster, SlurmSite

NODES = 7


@dataclass
class FullCluster:
    site: Any
    # Each job asks for a node's 8 GPUs. The runner and the lighthouse stay on `control_host`.
    flags: list[str]
    control_host: str
    # Starts a stranger's job on a whole node, and returns what ends it.
    take_a_node: Callable[[], Callable[[], object]]


@contextlib.contextmanager
def slurm(directory: Path) -> Iterator[FullCluster]:
    def take_a_node() -> Callable[[], object]:
        job = ["sbatch", "--parsable", "--gres=gpu:8", "--output=/dev/null", "--wrap=sleep 9999"]
        job_id = site.execute(*job).stdout.strip()
        return lambda: site.execute("scancel", job_id)

    flags = ["--set=resources.gpu=8", "--set=slurm.control_sbatch.nodelist=sln1"]
    with SlurmCluster(NODES) as cluster, contextlib.closing(SlurmSite(directory, cluster)) as site:
        yield FullCluster(site, flags, "sln1", take_a_node)


@contextlib.contextmanager
def kubernetes(directory: Path) -> Iterator[FullCluster]:
    def take_a_node() -> Callable[[], object]:
        container = {"name": "other", "image": cluster.job["kubernetes"]["image"]}
        container |= {"command": ["sleep", "9999"], "resources": {"limits": {"nvidia.com/gpu": 8}}}
        spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "other-"}}
        name = cluster.kubectl("create", "-oname", "-f-", stdin=json.dumps(pod | {"spec": spec}))
        return lambda: cluster.kubectl("delete", name.strip())

    with contextlib.closing(ThrowAwayCluster()) as cluster:
        cluster.env["K8S_NODES"] = str(NODES)
        cluster.start()
        with contextlib.closing(KubernetesSite(directory, cluster)) as site:
            patches = {
                "pod_patch": {"spec": {"nodeSelector": {"kubernetes.io/hostname": "node1"}}},
                "group_pod_patch": {"spec": {"nodeSelector": None}},
            }
            site.configure(resources={"gpu": 8}, kubernetes=patches)
            yield FullCluster(site, [], "node1", take_a_node)
