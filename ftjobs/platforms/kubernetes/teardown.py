"""Deleting a run's objects, those on a dead node included."""

import time
from collections.abc import Iterable

from ftjobs.model.errors import UnreachableError
from ftjobs.model.job_names import runner_job_name
from ftjobs.platforms.kubernetes import layout, manifests, states
from ftjobs.platforms.kubernetes.cluster import Cluster, Object, tolerating

_OVERDUE_SECS = 3
_POLL_SECS = 0.2
_STUCK_SECS = 120


class Undertaker:
    """Deletes overdue pods by force. On a dead node, no kubelet would ever confirm their end."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # By this clock, which need not agree with the API server's.
        self._due_at: dict[str, float] = {}

    def remove_overdue(self, pods: Iterable[Object]) -> None:
        now, known, self._due_at = time.monotonic(), self._due_at, {}
        for metadata in (pod["metadata"] for pod in pods if states.is_deleted(pod)):
            grace_secs = metadata.get("deletionGracePeriodSeconds", 0)
            due_at = known.get(metadata["uid"], now + grace_secs + _OVERDUE_SECS)
            self._due_at[metadata["uid"]] = due_at
            if now > due_at:
                self._cluster.delete("Pod", metadata["name"], force=True)


def delete_run(cluster: Cluster, run_id: str) -> None:
    """Returns once nothing is left but the files on the claim, and other clients' readers."""
    # The runner first, or it would replace the groups. Its rights go once it has left.
    cluster.delete("ReplicaSet", runner_job_name(run_id))
    selector = f"{layout.selector(run_id)},{layout.ROLE_LABEL}!={manifests.READER_ROLE}"
    delete_jobs(cluster, selector)
    for each in manifests.supporting_objects(run_id, {}, has_policy=False):
        cluster.delete(each["kind"], each["metadata"]["name"])
    with tolerating(403):  # a run without one needs no such right
        cluster.delete("NetworkPolicy", run_id)
    cluster.delete("ConfigMap", run_id)


def delete_jobs(cluster: Cluster, selector: str) -> None:
    """Returns once no pod matches."""
    undertaker, started = Undertaker(cluster), time.monotonic()
    while True:
        for job in cluster.items("Job", labelSelector=selector):
            cluster.delete("Job", job["metadata"]["name"])
        if not (pods := cluster.items("Pod", labelSelector=selector)):
            return
        undertaker.remove_overdue(pods)
        grace_secs = max(pod["spec"].get("terminationGracePeriodSeconds", 0) for pod in pods)
        if time.monotonic() - started > grace_secs + _STUCK_SECS:
            stuck = pods[0]["metadata"]
            holders = ", ".join(stuck.get("finalizers", [])) or "none"
            raise UnreachableError(f"pod {stuck['name']} will not go; its finalizers: {holders}")
        time.sleep(_POLL_SECS)
