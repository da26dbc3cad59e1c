import json
import re
import subprocess
import sys

import pytest
import yaml

from ftjobs import api
from ftjobs.jobs import apps
from ftjobs.model.config_loading import load_config
from ftjobs.model.errors import UnreachableError, UsageError
from ftjobs.model.events import LIGHTHOUSE
from ftjobs.model.job_names import job_name
from ftjobs.platforms.kubernetes.checks import client_rules
from ftjobs.platforms.kubernetes.cluster import Cluster
from ftjobs.platforms.kubernetes.pods import merged
from ftjobs.runner.plan import PlannedRun
from tests.harness import ROOT

REQUIRED = ["scheduler=kubernetes", "kubernetes.image=image", "kubernetes.pvc=runs"]


@pytest.fixture(autouse=True)
def kubeconfig(tmp_path, monkeypatch):
    """Its server is a loopback port on which nothing can listen."""
    path = tmp_path / "kubeconfig"
    contexts = [
        {"name": name, "context": {"cluster": "c", "namespace": f"{name}-space"}}
        for name in ("first", "second")
    ]
    clusters = [{"name": "c", "cluster": {"server": "https://127.0.0.1:0"}}]
    path.write_text(
        json.dumps({"current-context": "first", "contexts": contexts, "clusters": clusters})
    )
    monkeypatch.setenv("KUBECONFIG", str(path))
    return path


def plan(*settings):
    return PlannedRun(load_config(settings=[*REQUIRED, *settings])).backend


def objects(*settings):
    planned = api.Plan(load_config(settings=[*REQUIRED, *settings]))
    return list(yaml.safe_load_all(planned.preview(detach=False)))


def templates(*settings):
    """The runner's, the lighthouse's and group 0's."""
    workloads = [each for each in objects(*settings) if each["kind"] in ("ReplicaSet", "Job")]
    return [each["spec"]["template"] for each in workloads[:3]]


def test_plain_keys_reach_the_pods_that_they_are_for():
    runner, lighthouse, group = (
        each["spec"]
        for each in templates(
            "resources={gpu: 8, cpu: 4, memory_mb: 512}",
            "kubernetes.node_selector={version: 1.10}",
            "kubernetes.priority_class=high",
            "kubernetes.image_pull_secrets=[registry]",
            "kubernetes.tolerations=[{key: node.kubernetes.io/unreachable, tolerationSeconds: 7}]",
            "kubernetes.volumes=[{mountPath: /data, readOnly: true, nfs: {server: s, path: /}}]",
        )
    )
    wanted = {"cpu": "4000m", "memory": "512M", "nvidia.com/gpu": "8"}
    assert group["containers"][0]["resources"] == {"limits": wanted, "requests": wanted}
    assert group["nodeSelector"] == {"version": "1.10"}
    for spec in (runner, lighthouse):
        assert not spec["nodeSelector"] and not spec["containers"][0]["resources"]["limits"]
    for spec in (runner, lighthouse, group):
        assert spec["priorityClassName"] == "high"
        assert spec["imagePullSecrets"] == [{"name": "registry"}]
        waits = [t["tolerationSeconds"] for t in spec["tolerations"] if "unreachable" in t["key"]]
        assert waits == [7]
        assert {"name": "volume-0", "nfs": {"server": "s", "path": "/"}} in spec["volumes"]
        mount = {"name": "volume-0", "mountPath": "/data", "readOnly": True}
        assert mount in spec["containers"][0]["volumeMounts"]


def test_karpenter_leaves_the_pods_alone_unless_a_patch_says_otherwise():
    key = "karpenter.sh/do-not-disrupt"
    patch = f"kubernetes.group_pod_patch={{metadata: {{annotations: {{{key}: null}}}}}}"
    found = [each["metadata"]["annotations"].get(key) for each in templates(patch)]
    assert found == ["true", "true", None]


@pytest.mark.parametrize(
    ("level", "container", "added"),
    [
        ("privileged", "resources: {limits: {rdma/hca: 1}}", ["IPC_LOCK"]),
        ("privileged", "resources: {limits: {vpc.amazonaws.com/efa: 4}}", ["IPC_LOCK"]),
        ("privileged", "resources: {limits: {example.com/fpga: 1}}", None),
        ("baseline", "resources: {limits: {rdma/hca: 1}}", None),
        ("privileged", "resources: {limits: {rdma/a: 1}}, securityContext: {capabilities: }", None),
    ],
)
def test_a_group_with_rdma_may_lock_memory_where_that_is_allowed(
    monkeypatch, level, container, added
):
    monkeypatch.setattr(Cluster, "security_level", lambda _: level)
    patch = f"kubernetes.group_pod_patch={{spec: {{containers: [{{name: ftjobs, {container}}}]}}}}"
    contexts = [e["spec"]["containers"][0].get("securityContext", {}) for e in templates(patch)]
    assert [each.get("capabilities", {}).get("add") for each in contexts] == [None, None, added]


def test_only_the_groups_wait_in_a_queue():
    label = "kueue.x-k8s.io/queue-name"
    found = objects(f"kubernetes.labels={{{label}: team}}")
    queued = [
        each["metadata"]["name"][-4:] for each in found if label in each["metadata"]["labels"]
    ]
    assert queued == ["g0-0", "g1-0"]


def test_a_patch_cannot_take_the_runners_account_or_the_runs_labels():
    patch = "{metadata: {labels: null}, spec: {serviceAccountName: cloud}}"
    runner, _, group = templates(f"kubernetes.pod_patch={patch}")
    assert runner["spec"]["serviceAccountName"].endswith("-runner")
    assert group["spec"]["serviceAccountName"] == "cloud"
    assert group["spec"]["automountServiceAccountToken"] is False
    assert group["metadata"]["labels"]["ftjobs/role"] == "group"


@pytest.mark.parametrize(
    ("base", "patch", "result"),
    [
        ({"a": 1, "b": {"c": 2}}, {"a": None, "b": {"d": 3}}, {"b": {"c": 2, "d": 3}}),
        ([1, 2], [3], [3]),
        (
            [{"name": "a", "x": 1}],
            [{"name": "b"}, {"name": "a", "y": 2}],
            [{"name": "a", "x": 1, "y": 2}, {"name": "b"}],
        ),
        (
            [{"name": "a", "mountPath": "/1"}],
            [{"name": "a", "mountPath": "/2"}],
            [{"name": "a", "mountPath": "/1"}, {"name": "a", "mountPath": "/2"}],
        ),
    ],
)
def test_merging(base, patch, result):
    assert merged(base, patch) == result


def test_avoided_nodes_narrow_every_term_of_the_users_affinity():
    key = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = [{"matchExpressions": [{"key": zone, "operator": "Exists"}]} for zone in "ab"]
    patch = {"spec": {"affinity": {"nodeAffinity": {key: {"nodeSelectorTerms": terms}}}}}
    backend = plan(f"kubernetes.group_pod_patch={json.dumps(patch)}")

    def terms_avoiding(*nodes):
        app = apps.launch_app(backend.run, backend.config, 0, 1, nodes)
        spec = yaml.safe_load(backend.preview(app))["spec"]["template"]["spec"]
        return spec["affinity"]["nodeAffinity"][key]["nodeSelectorTerms"]

    avoid = {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["bad"]}]}
    assert terms_avoiding("bad") == [term | avoid for term in terms]
    assert terms_avoiding() == terms


def test_kubernetes_expands_nothing_in_a_command_but_the_node_index():
    command = templates("python=/$(HOME)/$$/python")[2]["spec"]["containers"][0]["command"]
    assert command[0] == "/$$(HOME)/$$$$/python"
    assert command[-1] == "--node=$(JOB_COMPLETION_INDEX)"


@pytest.mark.parametrize("name", ["x" * 200, "9", "---", "模型", "A.b_c/d " * 9])
def test_any_name_gives_valid_host_names(name):
    run_id = plan(f"name={name}").run.run_id
    for group in (LIGHTHOUSE, 4095):
        host = f"{job_name(run_id, group, 10**9)}-4095"
        assert re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", host)


def test_the_context_and_its_namespace_are_pinned():
    def pinned(*settings):
        settled = plan(*settings).config.kubernetes
        return settled.context, settled.namespace

    assert pinned() == ("first", "first-space")
    assert pinned("kubernetes.context=second") == ("second", "second-space")
    assert pinned("kubernetes.namespace=ml") == ("first", "ml")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("kubernetes.image=null", "kubernetes.image: a run on Kubernetes needs it"),
        ("kubernetes.context=third", "it has first, second"),
        ("kubernetes.namespace=a/b", "must be a namespace's name"),
        ("kubernetes.pod_patch={spec: 3}", "kubernetes.pod_patch: the result is not shaped"),
    ],
)
def test_bad_settings_are_named(setting, words):
    with pytest.raises(UsageError, match=words):
        objects(setting)


def test_a_damaged_kubeconfig_is_not_quoted(kubeconfig):
    kubeconfig.write_text("token: *hunter2")  # PyYAML's error would name the alias
    with pytest.raises(UsageError, match="cannot be read as a kubeconfig") as caught:
        plan()
    assert "hunter2" not in str(caught.value)


def test_nothing_is_made_when_the_api_server_is_down():
    backend = plan()
    with pytest.raises(UnreachableError, match="no API server answers at"):
        api.start(backend.config)
    assert not backend.run.path.exists()


def test_only_kubernetes_needs_its_client():
    def without_client(*args):
        code = "import sys; sys.modules['kubernetes'] = None; from ftjobs.cli import main; main()"
        return subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True)

    assert without_client("run", "--scheduler=local", "--dry-run").returncode == 0
    assert without_client("list").returncode == 0
    refused = without_client("run", "--scheduler=kubernetes")
    assert refused.returncode == 2 and "pip install kubernetes" in refused.stderr


def test_the_guide_lists_the_rights_that_the_doctor_asks_for():
    guide = (ROOT / "docs" / "kubernetes.md").read_text()
    for _, resource, verbs in client_rules():
        assert f"| `{resource}` | {', '.join(verbs)} |" in guide


def test_an_image_with_an_older_ftjobs_is_refused_in_one_sentence(tmp_path):
    (tmp_path / "ftjobs.py").write_text("__version__ = '0.2.0'")
    _python, *arguments = templates()[0]["spec"]["containers"][0]["command"]
    ran = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 1
    assert re.fullmatch(
        r"the image has .* another protocol; install ftjobs \S+ there\n", ran.stderr
    )


def test_a_policy_closes_the_groups_to_all_but_the_runs_own_pods():
    found = objects()
    (policy,) = (each["spec"] for each in found if each["kind"] == "NetworkPolicy")
    pods = [each["spec"]["template"]["metadata"]["labels"] for each in found[-4:]]
    ((allowed,),) = (rule["from"] for rule in policy["ingress"])

    def matched(selector):
        return [selector["podSelector"]["matchLabels"].items() <= pod.items() for pod in pods]

    assert matched(policy) == [False, False, True, True] and all(matched(allowed))
    assert "ftjobs/run" in allowed["podSelector"]["matchLabels"]
    assert "NetworkPolicy" not in str(objects("kubernetes.network_policy=false"))
