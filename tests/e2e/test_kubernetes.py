"""What only Kubernetes does. The scenarios for every back end are in test_lifecycle.py."""

import json
import signal

import pytest
import yaml

from ftjobs.history.records import read_history
from ftjobs.model import events as ev
from tests.harness import ROOT, wait_for

pytestmark = pytest.mark.kubernetes

HOST = "kubernetes.io/hostname"
ENFORCE = "pod-security.kubernetes.io/enforce"
SECRET = "hunter2-$(HOME)-$$"
# With cgroup v2 an OOM kill takes the whole container. With v1 it takes one process, so this
# volunteers the agent before it fills the memory.
FILL_MEMORY = """
import psutil
for process in psutil.process_iter():
    if process.cmdline()[1:3] == ["-m", "ftjobs.agent"]:
        open(f"/proc/{process.pid}/oom_score_adj", "w").write("1000")
hoard = []
while True:
    hoard.append(b"x" * (1 << 24))
"""


def test_pods_come_and_go_and_another_machine_takes_over(kubernetes):
    site, cluster = kubernetes, kubernetes.cluster
    name = "9 Lives: $(HOME) ünïcode " + "long " * 30
    run = site.train("--detach", "--verify", "--nodes=2", f"--name={name}", f"--env=KEY={SECRET}")
    run.wait_training(steps=12)
    survivors = _uids(site.group_pods(run, 0))
    assert len(survivors) == 2

    victim = site.group_pods(run, 1)[1]["metadata"]["name"]
    looks = "import os; print(os.path.exists('/var/run/secrets/kubernetes.io'), end=' ');"
    looks += "print(os.path.islink(f'/mnt/ftjobs/{os.sys.argv[1]}/config.json'), end=' ');"
    looks += "shm = os.statvfs('/dev/shm'); print(shm.f_blocks * shm.f_frsize > 1 << 28)"
    assert _python_in(site, victim, looks, run.id) == "False True True\n"
    public = cluster.kubectl("get", "configmaps,replicasets,jobs,pods", "-oyaml")
    assert "hunter2" not in public and run.dir.token() not in public

    before = _uids(site.group_pods(run, 1))
    cluster.kubectl("delete", "pod", victim, "--wait=false")
    ended = run.wait_event(ev.JobEnded, group=1, launch=0)
    assert ended.cause == "cancelled"
    assert ended.detail in (f"pod {victim} was deleted", "one of its pods was deleted")
    run.wait_rejoined(group=1, attempt=1)
    assert not before & _uids(site.group_pods(run, 1))

    site.kill_runner(run)
    run.wait_event(ev.RunnerStarted, generation=2)
    run.wait_training()
    assert run.restarts() == [0, 1]
    assert _uids(site.group_pods(run, 0)) == survivors
    run.assert_equal_weights()

    elsewhere = {"env": site.env | {"FTJOBS_HOME": str(site.directory / "elsewhere")}}
    namespace = site.group_pods(run, 0)[0]["metadata"]["namespace"]
    assert run.id in site.cli("list", "--kubernetes", namespace, **elsewhere).stdout
    logs = site.cli("logs", run.id, "--group=1", "--attempt=1", **elsewhere).stdout
    assert "[group 1 attempt 1 rank 1] commit " in logs

    cluster.kubectl("delete", "configmap", run.id)
    wait_for(lambda: not site.jobs_of(run), lambda: f"left behind: {site.jobs_of(run)}")
    assert "stopped" in site.cli("stop", run.id, **elsewhere).stdout
    report = run.report()  # from the claim, where the other machine has ended the history
    assert report["verdict"]["result"] == "pass", report["verdict"]
    assert run.status().state == "stopped"
    assert not site.jobs_of(run)


def test_what_keeps_a_group_waiting_is_explained_and_costs_nothing(kubernetes):
    site, cluster = kubernetes, kubernetes.cluster
    cluster.require_throw_away()
    missing_image = {"spec": {"containers": [{"name": "ftjobs", "image": "ftjobs.invalid/no:1"}]}}
    site.configure(
        resources={"gpu": 2},
        recovery={"max_restarts": 0, "max_restarts_without_progress": 0},
        kubernetes={"node_selector": {"pool": "1.10"}, "group_pod_patch": missing_image},
    )
    cluster.kubectl("create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=1")
    try:
        cluster.kubectl("wait", "--for=jsonpath={.status.hard}", "quota/gpus")
        run = site.train("--detach", "--replica-count=1")
        _wait_explained(run, 0, "exceeded quota: gpus, requested: requests.nvidia.com/gpu=2")
    finally:
        cluster.kubectl("delete", "quota", "gpus")
    _wait_explained(run, 0, "didn't match Pod's node affinity/selector")
    cluster.kubectl("label", "node", "node1", "pool=1.10")
    _wait_explained(run, 0, "ftjobs.invalid/no:1")

    def set_job_verbs(*verbs):
        change = [{"op": "replace", "path": "/rules/0/verbs", "value": verbs}]
        cluster.kubectl("patch", f"role/{run.id}-runner", "--type=json", f"-p{json.dumps(change)}")

    set_job_verbs("list", "delete")
    site.cli("scale", run.id, "--replica-count=2")
    _wait_explained(run, 1, 'cannot create resource "jobs"')
    assert 'cannot create resource "jobs"' in site.cli("status").stdout
    set_job_verbs("create", "list", "delete")
    run.wait_event(ev.LaunchSubmitted, group=1)
    assert not run.events(ev.GroupAbandoned)
    assert len(run.events(ev.LaunchRequested, group=0)) == 1
    run.stop()
    assert not site.jobs_of(run)


def test_pods_are_admitted_to_a_restricted_namespace(kubernetes):
    """Only admitted: this cluster's pods get Python from a hostPath, which that level forbids."""
    site, cluster = kubernetes, kubernetes.cluster
    cluster.require_throw_away()
    site.configure(kubernetes={"volumes": []})

    def create_pods():
        preview = site.cli("run", *site.run_flags(), "--dry-run", env=site.env | admin).stdout
        for each in yaml.safe_load_all(preview):
            if each["kind"] in ("Job", "ReplicaSet"):
                pod = {"apiVersion": "v1", "kind": "Pod", **each["spec"]["template"]}
                pod["metadata"]["name"], pod["spec"]["serviceAccountName"] = "trial", "default"
                yield yaml.safe_dump(pod)

    admin = {"K8S_KUBECONFIG": ""}
    plain = next(create_pods())
    cluster.kubectl("label", "namespace", "ml", f"{ENFORCE}=restricted")
    try:
        for pod in create_pods():
            cluster.kubectl("create", "--dry-run=server", "-f-", stdin=pod)
        with pytest.raises(AssertionError, match="violates PodSecurity"):
            cluster.kubectl("create", "--dry-run=server", "-f-", stdin=plain)
    finally:
        cluster.kubectl("label", "namespace", "ml", f"{ENFORCE}-")


def test_a_missing_claim_is_explained_and_the_run_can_be_interrupted(kubernetes):
    kubernetes.configure(kubernetes={"pvc": "no-such-claim"})
    run = kubernetes.train()
    words = 'persistentvolumeclaim "no-such-claim" not found'
    wait_for(lambda: words in run.output(), run.output)
    assert words in json.loads(kubernetes.cli("status", "--json").stdout)["message"]
    run.process.send_signal(signal.SIGINT)
    assert run.exit_code() == 130
    assert run.status().state == "stopped"
    assert not kubernetes.jobs_of(run)


def test_a_run_that_ends_unwatched_frees_its_pods_and_can_still_be_read(kubernetes):
    site = kubernetes
    site.configure(script="sh", no_python=True, args=["-c", 'printf "%s\\n" "$KEY" "$0"', "$(KEY)"])
    run = site.start("--detach", "--replica-count=1", f"--env=KEY={SECRET}")
    assert run.exit_code() == 0

    def holds_nothing():
        return not site.cluster.get("pods,replicasets", f"ftjobs/run={run.id}")

    wait_for(holds_nothing, lambda: f"still there: {site.jobs_of(run)}")
    assert not list(read_history(run.dir.history)[1])  # nothing has refreshed the mirror
    lines = [line.partition("] ")[2] for line in site.cli("logs").stdout.splitlines()]
    assert lines[-2:] == [SECRET, "$(KEY)"]
    assert "succeeded" in site.cli("stop").stdout
    assert not site.jobs_of(run)


def test_the_api_server_accepts_a_dry_run_and_refuses_a_misspelt_patch(kubernetes):
    site = kubernetes
    example = yaml.safe_load((ROOT / "examples" / "kubernetes.yaml").read_text())
    site.configure(**example)
    printed = site.cli("run", *site.run_flags(), "--dry-run", f"--env=KEY={SECRET}").stdout
    assert "hunter2" not in printed
    flags = ["--dry-run=server", "--validate=strict", "-f-"]
    assert len(site.cluster.kubectl("create", *flags, stdin=printed).splitlines()) == 11

    site.configure(kubernetes={"pod_patch": {"spec": {"nodeSelecter": {"a": "b"}}}})
    assert "nodeSelecter" in site.cli("run", *site.run_flags(), code=2).stderr
    assert not list(site.home.glob("*"))


def test_a_start_that_is_refused_half_way_leaves_nothing(kubernetes):
    site, cluster = kubernetes, kubernetes.cluster
    cluster.require_throw_away()
    cluster.kubectl("create", "quota", "services", "--hard=services=0")
    try:
        cluster.kubectl("wait", "--for=jsonpath={.status.hard}", "quota/services")
        assert "exceeded quota: services" in site.cli("run", *site.run_flags(), code=3).stderr
    finally:
        cluster.kubectl("delete", "quota", "services")
    assert not list(site.home.glob("*"))
    wait_for(lambda: not cluster.get("configmaps,secrets", "ftjobs/run"), "its objects to go")


def test_the_doctor_probes_the_cluster(kubernetes):
    site = kubernetes
    site.cluster.require_throw_away()

    def checks():
        return site.cli("doctor", *site.run_flags(), code=1).stdout

    site.configure(resources={"gpu": 1})
    found = checks()
    assert "ok    pods share the claim\nok    pods resolve and reach each other" in found
    # The cluster's GPUs are only numbers in its nodes' status.
    assert found.count("FAIL") == 1 and "FAIL  pods see their GPUs" in found
    assert "doctor" not in site.cluster.kubectl("get", "jobs,pods,services")
    assert not list(site.cluster.claim.glob("doctor*"))

    site.configure(kubernetes={"pvc": "absent"})
    assert "claim named absent" in checks()
    site.configure(kubernetes={"namespace": "default"})
    assert "create pods/exec" in checks()


# Last, because the cluster has to be started again after it.
def test_an_eviction_an_oom_kill_and_a_power_cut_each_replace_one_group(kubernetes):
    site, cluster = kubernetes, kubernetes.cluster
    cluster.require_throw_away()
    apart = {"labelSelector": {"matchLabels": {"ftjobs/role": "group"}}, "topologyKey": HOST}
    terms = [{"weight": 100, "podAffinityTerm": apart}]
    spread = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}
    site.configure(
        resources={"cpu": 1, "memory_mb": 1200, "gpu": 1},
        recovery={"stop_grace_secs": 2},
        kubernetes={
            "pod_patch": {"spec": {"nodeSelector": {HOST: "node1"}}},
            "group_pod_patch": {"spec": {"nodeSelector": None, "affinity": spread}},
        },
    )
    run = site.train("--verify")
    run.wait_training(steps=12)
    hosts = [group.hosts for group in run.status().groups]
    victim, other = hosts.index(["node2"]), hosts.index(["node1"])
    survivor = _uids(site.group_pods(run, other))

    def victim_pod():
        return site.group_pods(run, victim)[0]["metadata"]["name"]

    pod = victim_pod()
    eviction = json.dumps(
        {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    )
    path = f"/api/v1/namespaces/ml/pods/{pod}/eviction"
    cluster.kubectl("create", "--raw", path, "-f-", stdin=eviction)
    ended = run.wait_event(ev.JobEnded, group=victim, launch=0)
    assert ended.cause == "preempted" and "EvictionByEvictionAPI" in ended.detail
    run.wait_rejoined(victim, attempt=1)

    with pytest.raises(AssertionError, match="137"):
        _python_in(site, victim_pod(), FILL_MEMORY)
    assert run.wait_event(ev.JobEnded, group=victim, launch=1).cause == "out-of-memory"
    run.wait_rejoined(victim, attempt=2)

    assert run.status().groups[victim].hosts == ["node2"]
    cluster.power_off("node2")
    assert run.wait_event(ev.LaunchRetired, group=victim, launch=2).cause == "node-lost"
    run.wait_rejoined(victim, attempt=3)
    assert run.status().groups[victim].hosts == ["node1"]
    assert _uids(site.group_pods(run, other)) == survivor
    run.assert_equal_weights()

    run.process.send_signal(signal.SIGINT)
    assert run.exit_code() == 130
    assert "fell silent" in run.output() and "[group 0] commit " in run.output()
    assert not site.jobs_of(run)
    report = run.report()
    assert report["verdict"]["result"] == "pass", report["verdict"]
    causes = [(incident["cause"], incident["recovered"]) for incident in report["incidents"]]
    assert causes == [("preempted", True), ("out-of-memory", True), ("node-lost", True)]


def _uids(pods):
    return {pod["metadata"]["uid"] for pod in pods}


def _python_in(site, pod, code, *args):
    python = site.cluster.job.get("python", "python")
    return site.cluster.kubectl("exec", pod, "-c", "ftjobs", "--", python, "-c", code, *args)


def _wait_explained(run, group, words):
    def explained():
        return any(words in each.detail for each in run.status().groups if each.group == group)

    run.wait(explained, f"status to say {words}", timeout_secs=60)
