"""A short-lived pod through which a client reads the claim when there is no runner's pod."""

import contextlib
import secrets
import time
from collections.abc import Iterator

from ftjobs.model.errors import FtjobsError, UnreachableError
from ftjobs.platforms.kubernetes import layout, manifests, states, teardown
from ftjobs.platforms.kubernetes.backend import KubernetesBackend
from ftjobs.platforms.kubernetes.channel import Channel

_POLL_SECS = 0.25
# A large image takes minutes to pull. A pod that says what is wrong gets less patience.
_START_SECS = 300
_TROUBLE_SECS = 5


@contextlib.contextmanager
def reader_channel(backend: KubernetesBackend) -> Iterator[Channel]:
    run_id, cluster = backend.run.run_id, backend.cluster
    name = f"{run_id}-reader-{secrets.token_hex(3)}"
    selector = f"{layout.selector(run_id)},job-name={name}"
    job = manifests.reader(run_id, backend.config, name)
    job["metadata"]["labels"]["job-name"] = name
    cluster.create(job)
    try:
        started = untroubled_at = time.monotonic()
        while not any(map(states.is_running, pods := cluster.items("Pod", labelSelector=selector))):
            state = states.job_state(name, cluster.get("Job", name), pods, [], backend.warnings())
            now = time.monotonic()
            untroubled_at = untroubled_at if state.reason else now
            if state.ended or now - untroubled_at > _TROUBLE_SECS or now - started > _START_SECS:
                why = state.reason or f"it did not start in {_START_SECS} s"
                raise UnreachableError(f"no pod can read the files of {run_id}: {why}")
            time.sleep(_POLL_SECS)
        pod = pods[0]["metadata"]["name"]
        with contextlib.closing(Channel(cluster, backend.config, run_id, pod)) as channel:
            yield channel
    finally:
        with contextlib.suppress(FtjobsError):  # in time it deletes itself
            teardown.delete_jobs(cluster, selector)
