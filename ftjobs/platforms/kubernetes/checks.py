"""What `ftjobs doctor` checks before a first run on a cluster."""

import json
import math
import time
from collections.abc import Callable, Iterator

from torchx import specs

from ftjobs.history.run_dir import RunDir, home, new_run_id
from ftjobs.jobs import apps
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import FtjobsError
from ftjobs.model.findings import Finding
from ftjobs.model.tested_versions import untested
from ftjobs.platforms.kubernetes import layout, manifests, probe_pod, states, teardown
from ftjobs.platforms.kubernetes.backend import KubernetesBackend
from ftjobs.platforms.kubernetes.bridge import Question
from ftjobs.platforms.kubernetes.cluster import Cluster, Object, api_group, plural
from ftjobs.platforms.kubernetes.reader import reader_channel

# A user can grant the runner only the rights that they have, so these include the runner's.
CLIENT_VERBS = {
    "ConfigMap": ["create", "get", "list", "delete"],
    "Secret": ["create", "delete"],
    "Service": ["create", "delete"],
    "NetworkPolicy": ["create", "delete"],
    "ServiceAccount": ["create", "delete"],
    "Role": ["create", "get", "delete"],
    "RoleBinding": ["create", "delete"],
    "ReplicaSet": ["create", "get", "delete"],
    "Job": ["create", "get", "list", "delete"],
    "Pod": ["list", "watch", "delete"],
    "Event": ["list"],
    "PersistentVolumeClaim": ["get"],
}
POD_SUBRESOURCE_VERBS = {"exec": ["get", "create"], "log": ["get"]}

# Longer than a reader's, since an autoscaler may be bringing up a node.
_TROUBLE_SECS = 30
_POLL_SECS = 0.5
_PROBES = {
    "imports": "the image imports ftjobs and torchft",
    "claim": "pods share the claim",
    "network": "pods resolve and reach each other",
    "gpus": "pods see their GPUs",
}


def check_cluster(settle: Callable[[], RunConfig], wait_secs: float) -> Iterator[Finding]:
    """Stops at a failure that later checks would only repeat."""
    subject = "the API server answers"
    try:
        config = settle()
        cluster = Cluster(config.kubernetes)
        yield Finding(f"{subject} ({cluster.request('GET', '/version')['gitVersion']})")

        subject = f"you have the needed rights in namespace {cluster.namespace}"
        _require_rights(cluster)
        yield Finding(subject)

        subject = "the claim exists and can be shared"
        backend = KubernetesBackend(RunDir(home() / new_run_id("doctor")), config)
        _require_shared_claim(cluster, config.kubernetes.pvc or "")
        yield Finding(subject)

        subject = "two probe pods run"
        reports = _run_probe(backend, wait_secs)
        yield Finding(subject)
    except FtjobsError as error:
        yield Finding(subject, str(error))
        return
    for key, subject in _PROBES.items():
        if problems := [report[key] for report in reports if key in report]:
            yield Finding(subject, next(filter(None, problems), None))
    yield from untested(reports[0].get("releases", "").split())
    if config.notify.has_receivers:
        yield Finding("a pod can send a test notification", _send_test(backend))


def client_rules() -> list[tuple[str, str, list[str]]]:
    """The API group, the resource, and the verbs."""
    rules = [(api_group(kind), plural(kind), verbs) for kind, verbs in CLIENT_VERBS.items()]
    return rules + [("", f"pods/{part}", verbs) for part, verbs in POD_SUBRESOURCE_VERBS.items()]


def _send_test(backend: KubernetesBackend) -> str | None:
    try:
        with reader_channel(backend) as channel:
            channel.order(Question(test=backend.config.notify))
    except FtjobsError as error:
        return f"{error}\nthe image needs Apprise for URLs, and pods need a way out"
    return None


def _require_rights(cluster: Cluster) -> None:
    missing = [
        f"{verb} {resource}"
        for group, resource, verbs in client_rules()
        for verb in verbs
        if not _is_allowed(cluster, group, resource, verb)
    ]
    if missing:
        raise FtjobsError(f"ask the cluster's administrator for: {', '.join(missing)}")


def _is_allowed(cluster: Cluster, group: str, resource: str, verb: str) -> bool:
    resource, _, part = resource.partition("/")
    action = {"group": group, "resource": resource, "subresource": part, "verb": verb}
    review = {"spec": {"resourceAttributes": action | {"namespace": cluster.namespace}}}
    path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
    return bool(cluster.request("POST", path, review)["status"]["allowed"])


def _require_shared_claim(cluster: Cluster, name: str) -> None:
    claim = cluster.get("PersistentVolumeClaim", name)
    if claim is None:
        raise FtjobsError(f"create a ReadWriteMany claim named {name}, or change kubernetes.pvc")
    modes = claim["spec"]["accessModes"]
    if "ReadWriteMany" not in modes:
        raise FtjobsError(
            f"{name} is {', '.join(modes)}; use a ReadWriteMany claim, such as one on NFS"
        )


def _run_probe(backend: KubernetesBackend, wait_secs: float) -> list[Object]:
    cluster, run_id = backend.cluster, backend.run.run_id
    selector = layout.selector(run_id)
    job = cluster.create(_probe_job(run_id, backend.config, wait_secs))
    try:
        # The Job owns the Service, so both go by themselves if this process is killed.
        service = manifests.service(run_id)
        owner = {key: job[key] for key in ("apiVersion", "kind")}
        owner |= {key: job["metadata"][key] for key in ("name", "uid")}
        service["metadata"]["ownerReferences"] = [owner]
        cluster.create(service)
        untroubled_at = time.monotonic()
        while not states.condition(job := cluster.get("Job", run_id) or {}, "Complete"):
            pods = cluster.items("Pod", labelSelector=selector)
            state = states.job_state(run_id, job or None, pods, [], backend.warnings())
            untroubled_at = untroubled_at if state.reason else time.monotonic()
            if state.ended or time.monotonic() - untroubled_at > _TROUBLE_SECS:
                raise FtjobsError(state.reason)
            time.sleep(_POLL_SECS)
        pods = cluster.items("Pod", labelSelector=selector)
        return [_report_in(cluster.pod_log(pod["metadata"]["name"])) for pod in pods]
    finally:
        teardown.delete_jobs(cluster, selector)
        cluster.delete("Service", run_id)


def _probe_job(run_id: str, config: RunConfig, wait_secs: float) -> Object:
    """Placed like a group's pods, with one GPU each at most."""
    gpus = min(1, config.resources.gpu or 0)
    arguments = [probe_pod.__name__, run_id, specs.macros.replica_id, str(gpus)]
    if config.snapshot:  # `setup` may need the code, which only a run ships
        config = config.model_copy(update={"setup": []})
    app = apps.python_app(run_id, config, apps.GROUP_ROLE, arguments)
    app.roles[0].num_replicas = 2
    app.roles[0].resource.gpu = gpus
    job = manifests.job(run_id, config, app, secret=False)
    return manifests.self_deleting(job, math.ceil(wait_secs), kept_secs=60)


def _report_in(log: str) -> Object:
    for line in log.splitlines():
        if line.startswith(probe_pod.PREFIX):
            return dict(json.loads(line.removeprefix(probe_pod.PREFIX)))
    raise FtjobsError(f"a probe pod reported nothing; its log ends with: {log[-300:]}")
