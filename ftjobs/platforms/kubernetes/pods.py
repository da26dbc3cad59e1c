"""From a TorchX role to a pod template, with the user's settings and patches."""

import copy
import json
import math
import re
from pathlib import Path
from typing import Any

from torchx import specs

from ftjobs.jobs import apps
from ftjobs.model.config import Kubernetes, RunConfig
from ftjobs.model.errors import UsageError
from ftjobs.platforms.kubernetes import layout
from ftjobs.platforms.kubernetes.cluster import Object, as_json

_NODE_INDEX = "\0"  # no argument can hold it
_MOUNT_KEYS = ("mountPath", "subPath", "readOnly")
# Beyond the workers' own grace, for the agent to report their exit.
_AGENT_EXIT_SECS = 5
_RUNNER_EXIT_SECS = 10
# Kubernetes leaves pods on a dead node for 300 s. A group that trains is replaced long before
# either, but one that was placed there as it died is not, and nobody else replaces the runner.
_DEAD_NODE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_DEAD_NODE_SECS = 60
_RUNNER_DEAD_NODE_SECS = 5
_DEFAULT_SECCOMP = {"type": "RuntimeDefault"}
# A resource's name as a key in JSON, such as rdma/hca or nvidia.com/rdma_sriov.
_RDMA_DEVICE = re.compile(r'"(rdma/[\w.-]+|[\w.-]+/(rdma|hostdev|mlnx|roce|efa)[\w.-]*)":')


def labels(run_id: str, role: str | None = None) -> dict[str, str]:
    own = {"app.kubernetes.io/managed-by": "ftjobs", layout.RUN_LABEL: run_id}
    return own | {layout.ROLE_LABEL: role} if role else own


def for_security_level(settings: Kubernetes, level: str) -> Kubernetes:
    """Adds what this level of Pod Security demands or allows to the user's patches, which win."""
    if level == "restricted":
        context = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        pod = {"securityContext": {"runAsNonRoot": True, "seccompProfile": _DEFAULT_SECCOMP}}
        patch = _beneath(settings.pod_patch, context, pod)
        return settings.model_copy(update={"pod_patch": patch})
    patches = json.dumps([settings.pod_patch, settings.group_pod_patch], default=str)
    if level == "privileged" and _RDMA_DEVICE.search(patches) and '"capabilities"' not in patches:
        # RDMA locks the memory that it sends from, beyond a container's usual limit.
        patch = _beneath(settings.group_pod_patch, {"capabilities": {"add": ["IPC_LOCK"]}}, {})
        return settings.model_copy(update={"group_pod_patch": patch})
    return settings


def _beneath(patch: Object, security_context: Object, pod: Object) -> Object:
    container = {"name": layout.CONTAINER, "securityContext": security_context}
    return dict(merged({"spec": pod | {"containers": [container]}}, patch, keep_nulls=True))


def pod_template(run_id: str, config: RunConfig, role: specs.Role, secret: bool = True) -> Object:
    template = _from_torchx(run_id, config, role)
    if secret:
        source = {"secret": {"secretName": run_id}}
        _mount(template, "ftjobs-secret", {"mountPath": str(layout.SECRET_MOUNT), **source})
    _apply_settings(template, config, role.name)
    patches = {"pod_patch": config.kubernetes.pod_patch}
    if role.name == apps.GROUP_ROLE:
        patches["group_pod_patch"] = config.kubernetes.group_pod_patch
    try:
        for patch in patches.values():
            template = merged(template, patch)
        _insist(template, run_id, role)
    except (KeyError, TypeError, AttributeError):
        keys = " or ".join(f"kubernetes.{key}" for key, patch in patches.items() if patch)
        raise UsageError(f"{keys}: the result is not shaped like a pod") from None
    return template


def merged(base: Any, patch: Any, keep_nulls: bool = False) -> Any:
    """Like kubectl's strategic merge: null removes a key, and named items merge by name."""
    if isinstance(patch, dict):
        result = dict(base) if isinstance(base, dict) else {}
        for key, value in patch.items():
            if value is None and not keep_nulls:
                result.pop(key, None)
            else:
                result[key] = merged(result.get(key), value, keep_nulls)
        return result
    if isinstance(patch, list) and isinstance(base, list):
        for key in ("mountPath", "name"):
            if all(isinstance(item, dict) and key in item for item in base + patch):
                items = {item[key]: item for item in base}
                for item in patch:
                    items[item[key]] = merged(items.get(item[key]), item, keep_nulls)
                return list(items.values())
    return copy.deepcopy(patch)


def _from_torchx(run_id: str, config: RunConfig, role: specs.Role) -> Object:
    # Here, because it imports Docker's client, which would slow every command down.
    from torchx.schedulers.kubernetes_scheduler import role_to_pod

    values = specs.macros.Values(img_root="", app_id=run_id, replica_id=_NODE_INDEX, rank0_env="")
    role = values.apply(role)
    role.image = config.kubernetes.image or ""
    role.mounts = [specs.VolumeMount(config.kubernetes.pvc or "", str(layout.CLAIM_MOUNT))]
    # With nothing held back, requests equal limits, and such pods are evicted last.
    pod = role_to_pod(layout.CONTAINER, role, None, reserved_millicpu=0, reserved_memmb=0)
    template = as_json(pod)
    container = template["spec"]["containers"][0]
    container["command"] = [_argument(each, run_id) for each in container["command"]]
    node_name = {"fieldRef": {"fieldPath": "spec.nodeName"}}
    container["env"].append({"name": config.platform.node_name_variable, "valueFrom": node_name})
    container["terminationMessagePolicy"] = "FallbackToLogsOnError"
    # Karpenter would evict a pod that trains, only to pack the cluster's nodes more tightly.
    template["metadata"].setdefault("annotations", {})["karpenter.sh/do-not-disrupt"] = "true"
    grace_secs = math.ceil(config.recovery.stop_grace_secs) + _AGENT_EXIT_SECS
    is_runner = role.name == apps.RUNNER_ROLE
    template["spec"] |= {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        # PID 1 could not signal itself, and would have to reap orphans.
        "shareProcessNamespace": True,
        "terminationGracePeriodSeconds": _RUNNER_EXIT_SECS if is_runner else grace_secs,
    }
    if role.name == apps.GROUP_ROLE:
        # torchft advertises the bare host name, which other pods must be able to resolve.
        domain = f"{run_id}.{config.kubernetes.namespace}.svc.{_cluster_domain()}"
        template["spec"] |= {"subdomain": run_id, "dnsConfig": {"searches": [domain]}}
        # Groups that share a node die together.
        others = {"matchLabels": labels(run_id, role.name)}
        term = {"labelSelector": others, "topologyKey": "kubernetes.io/hostname"}
        apart = {"weight": 100, "podAffinityTerm": term}
        preference = {"preferredDuringSchedulingIgnoredDuringExecution": [apart]}
        template["spec"]["affinity"] = {"podAntiAffinity": preference}
    return template


def _argument(text: str, run_id: str) -> str:
    if text.startswith("--run-dir="):  # on the client's machine it names the mirror
        return f"--run-dir={layout.directory_in_pods(run_id).path}"
    # Kubernetes expands $(NAME), and turns $$ into $.
    return text.replace("$", "$$").replace(_NODE_INDEX, "$(JOB_COMPLETION_INDEX)")


def _cluster_domain() -> str:
    """The cluster's DNS domain. The runner is a pod, so its resolv.conf names it."""
    resolver = Path("/etc/resolv.conf")
    words = resolver.read_text().split() if resolver.exists() else []
    return next((w.removeprefix("svc.") for w in words if w.startswith("svc.")), "cluster.local")


def _mount(template: Object, name: str, volume: Object) -> None:
    mount = {key: value for key, value in volume.items() if key in _MOUNT_KEYS}
    source = {key: value for key, value in volume.items() if key not in _MOUNT_KEYS}
    name = source.pop("name", name)
    template["spec"]["volumes"].append({"name": name, **source})
    template["spec"]["containers"][0]["volumeMounts"].append({"name": name, **mount})


def _apply_settings(template: Object, config: RunConfig, role: str) -> None:
    settings, spec = config.kubernetes, template["spec"]
    for number, volume in enumerate(settings.volumes):
        _mount(template, f"volume-{number}", copy.deepcopy(volume))
    spec["tolerations"] = copy.deepcopy(settings.tolerations)
    if settings.image_pull_secrets:
        spec["imagePullSecrets"] = [{"name": name} for name in settings.image_pull_secrets]
    if settings.priority_class:
        spec["priorityClassName"] = settings.priority_class
    if role == apps.GROUP_ROLE:
        spec["nodeSelector"] = dict(settings.node_selector)
        template["metadata"]["labels"] = dict(settings.labels)


def _insist(template: Object, run_id: str, role: specs.Role) -> None:
    """What recovery depends on is added after the patches, so that none can undo it."""
    template["metadata"].setdefault("labels", {}).update(labels(run_id, role.name))
    spec = template["spec"]
    tolerations = spec.setdefault("tolerations", [])
    secs = _RUNNER_DEAD_NODE_SECS if role.name == apps.RUNNER_ROLE else _DEAD_NODE_SECS
    tolerations += [
        {"key": taint, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": secs}
        for taint in _DEAD_NODE_TAINTS
        if all(each.get("key") != taint for each in tolerations)
    ]
    if avoided := role.metadata.get(apps.AVOID_HOSTS):
        affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        required = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
        for term in required.setdefault("nodeSelectorTerms", [{}]):  # any one term admits a node
            term.setdefault("matchFields", []).extend(
                {"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in avoided
            )
