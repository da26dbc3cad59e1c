"""The objects of a run. A ConfigMap with the run's id owns all the others."""

import dataclasses
from collections.abc import Mapping

import yaml
from torchx import specs

from ftjobs import PROTOCOL
from ftjobs.jobs import apps
from ftjobs.model import protocol
from ftjobs.model.config import RunConfig
from ftjobs.model.job_names import runner_job_name
from ftjobs.platforms.kubernetes import layout, pods
from ftjobs.platforms.kubernetes.cluster import Object, api_group, api_version, plural

READER_ROLE = "reader"
RUNNER_VERBS = {
    "Job": ["create", "list", "delete"],
    "Pod": ["list", "watch", "delete"],
    "Event": ["list"],
}
# A client deletes its reader. If the client is killed, the reader ends after this long.
_READER_SECS = 600
# The check comes with the command, because the image's ftjobs may be too old to make it.
_START_RUNNER = f"""
import ftjobs
if getattr(ftjobs, "PROTOCOL", 0) != {PROTOCOL}:
    raise SystemExit({protocol.refusal("the image")!r})
from ftjobs.platforms.kubernetes.runner_pod import main
main()
""".strip()


def manifest(kind: str, name: str, run_id: str, role: str | None = None, **body: object) -> Object:
    metadata = {"name": name, "labels": pods.labels(run_id, role)}
    return {"apiVersion": api_version(kind), "kind": kind, "metadata": metadata, **body}


def owned(child: Object, run_id: str, owner_uid: str) -> Object:
    owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": run_id, "uid": owner_uid}
    return child | {"metadata": child["metadata"] | {"ownerReferences": [owner]}}


def client_settings(config: RunConfig) -> str:
    """The settings needed to start a runner's or a reader's pod. They hold no secret."""
    return config.model_dump_json(include={"scheduler", "python", "kubernetes"})


def owner(run_id: str, config: RunConfig, header: str) -> Object:
    data = {layout.HEADER_FILE: header, layout.SETTINGS_FILE: client_settings(config)}
    return manifest("ConfigMap", run_id, run_id, data=data)


def service(run_id: str) -> Object:
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {layout.RUN_LABEL: run_id},
    }
    return manifest("Service", run_id, run_id, spec=spec)


def network_policy(run_id: str) -> Object:
    """For the groups' pods alone. The others check their callers themselves, or serve metrics."""
    run = {"podSelector": {"matchLabels": {layout.RUN_LABEL: run_id}}}
    spec = {
        "podSelector": {"matchLabels": pods.labels(run_id, apps.GROUP_ROLE)},
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [run]}],
    }
    return manifest("NetworkPolicy", run_id, run_id, spec=spec)


def supporting_objects(
    run_id: str, secret_files: Mapping[str, str], has_policy: bool
) -> list[Object]:
    name = runner_job_name(run_id)
    rules = [_rule(kind, verbs) for kind, verbs in RUNNER_VERBS.items()]
    rules.append(_rule("ReplicaSet", ["delete"]) | {"resourceNames": [name]})
    role = {"apiGroup": api_group("Role"), "kind": "Role", "name": name}
    account = {"kind": "ServiceAccount", "name": name}
    return [
        manifest("Secret", run_id, run_id, immutable=True, stringData=dict(secret_files)),
        service(run_id),
        *[network_policy(run_id)] * has_policy,
        manifest("ServiceAccount", name, run_id),
        manifest("Role", name, run_id, rules=rules),
        manifest("RoleBinding", name, run_id, roleRef=role, subjects=[account]),
    ]


def runner(run_id: str, config: RunConfig, app: specs.AppDef, owner_uid: str) -> Object:
    """A ReplicaSet, because a Job would wait longer before each replacement of its pod."""
    args, env = ["-c", _START_RUNNER, run_id], {layout.OWNER_VARIABLE: owner_uid}
    role = dataclasses.replace(app.roles[0], args=args, env=env)
    template = pods.pod_template(run_id, config, role)
    template["spec"] |= {
        "restartPolicy": "Always",
        "serviceAccountName": app.name,
        "automountServiceAccountToken": True,
    }
    selector = {"matchLabels": pods.labels(run_id, role.name)}
    spec = {"replicas": 1, "selector": selector, "template": template}
    return manifest("ReplicaSet", app.name, run_id, role.name, spec=spec)


def job(run_id: str, config: RunConfig, app: specs.AppDef, secret: bool = True) -> Object:
    role = app.roles[0]
    # One failed pod ends the Job, and the runner makes a new one. The Job controller would replace
    # the pod alone, after a delay that doubles each time. With spares, one takes the pod's place.
    keeps_other_pods = config.spare_nodes and role.num_replicas > 1
    spec = {
        "completionMode": "Indexed",
        "completions": role.num_replicas,
        "parallelism": role.num_replicas,
        "backoffLimitPerIndex" if keeps_other_pods else "backoffLimit": 0,
        "template": pods.pod_template(run_id, config, role, secret),
    }
    result = manifest("Job", app.name, run_id, role.name, spec=spec)
    if role.name == apps.GROUP_ROLE:  # queues look at the Job's labels
        result["metadata"]["labels"] = config.kubernetes.labels | result["metadata"]["labels"]
    return result


def reader(run_id: str, config: RunConfig, name: str) -> Object:
    """An idle pod with the claim mounted. It needs no other object of the run."""
    app = apps.python_app(name, config, READER_ROLE, [])
    app.roles[0].args = ["-c", f"import time; time.sleep({_READER_SECS})"]
    return self_deleting(job(run_id, config, app, secret=False), _READER_SECS, kept_secs=0)


def self_deleting(job: Object, deadline_secs: int, kept_secs: int) -> Object:
    job["spec"] |= {"activeDeadlineSeconds": deadline_secs, "ttlSecondsAfterFinished": kept_secs}
    job["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 1
    return job


def as_yaml(objects: list[Object], namespace: str | None) -> str:
    placed = [each | {"metadata": each["metadata"] | {"namespace": namespace}} for each in objects]
    return yaml.safe_dump_all(placed, explicit_start=True, sort_keys=False).rstrip()


def _rule(kind: str, verbs: list[str]) -> Object:
    return {"apiGroups": [api_group(kind)], "resources": [plural(kind)], "verbs": verbs}
