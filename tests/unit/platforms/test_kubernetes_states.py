"""States that the test cluster cannot produce, or only by a race."""

import pytest
from torchx.specs import AppState

from ftjobs.control.launches import Job, Launch
from ftjobs.platforms.kubernetes.states import first_failure, job_state
from ftjobs.runner.job_news import failed_start


def job(*conditions, parallelism=1, **spec):
    status = {"conditions": [{"type": c, "status": "True", "reason": "Why"} for c in conditions]}
    return {
        "metadata": {"uid": "j"},
        "spec": {"parallelism": parallelism, **spec},
        "status": status,
    }


def pod(phase, state=None, deleted_with_grace=None, disrupted_by=None, **status):
    metadata = {"name": "p", "uid": "p"}
    if deleted_with_grace is not None:
        metadata |= {"deletionTimestamp": "now", "deletionGracePeriodSeconds": deleted_with_grace}
    if state:
        status["containerStatuses"] = [{"name": "ftjobs", "state": state}]
    if disrupted_by:
        status["conditions"] = [
            {"type": "DisruptionTarget", "status": "True", "reason": disrupted_by}
        ]
    return {"metadata": metadata, "status": {"phase": phase, **status}}


def exited(code, reason="Error", **more):
    return {"terminated": {"exitCode": code, "reason": reason, **more}}


RUNNING = pod("Running", {"running": {}})


@pytest.mark.parametrize(
    ("pods", "cause", "words"),
    [
        ([pod("Failed", exited(1, message="a\nNo module"))], "job-failed", "code 1; a; No module"),
        ([pod("Failed", exited(1), deleted_with_grace=0)], "job-failed", "exit code 1"),
        ([pod("Failed", exited(137), deleted_with_grace=35)], "cancelled", "was deleted"),
        ([pod("Succeeded", exited(0, "OOMKilled"), 35)], "cancelled", "was deleted"),
        ([pod("Failed", reason="Evicted", message="low on disk")], "preempted", "low on disk"),
        ([pod("Failed", disrupted_by="PreemptionByScheduler")], "preempted", "ByScheduler"),
        ([pod("Running", disrupted_by="DeletionByTaintManager")], "node-lost", "TaintManager"),
        (
            [pod("Succeeded", exited(0), 35), pod("Failed", exited(137, "OOMKilled"))],
            "out-of-memory",
            "OOMKilled",
        ),
        ([pod("Succeeded", exited(0), 35)] * 2, "cancelled", "one of its pods"),
        ([], "job-failed", "Why"),
    ],
)
def test_why_a_job_ended(pods, cause, words):
    state = job_state("name", job("Failed"), [], pods, warn=str)
    assert state.ended and state.cause == cause and words in state.reason


@pytest.mark.parametrize("remains", [None, job("Failed")])
def test_a_job_has_not_ended_while_a_pod_holds_resources(remains):
    assert not job_state("name", remains, [RUNNING], [], warn=str).ended


def test_a_group_waits_until_all_of_its_pods_run():
    creating = pod("Pending", {"waiting": {"reason": "ContainerCreating"}})
    warnings = {"p": "FailedMount: no such Secret"}
    state = job_state("name", job(parallelism=2), [RUNNING, creating], [], warnings.get)
    assert (state.state, state.reason) == (AppState.PENDING, warnings["p"])
    assert job_state("name", job(parallelism=2), [RUNNING] * 2, [], str).state == AppState.RUNNING


def test_a_job_that_a_queue_holds_is_pending():
    state = job_state("name", job(suspend=True), [], [], warn=str)
    assert state.state == AppState.PENDING and "queue" in state.reason


def test_a_pod_that_its_node_will_not_admit_blames_that_node():
    refused = pod("Failed", reason="UnexpectedAdmissionError", message="Allocate failed")
    pods = [pod("Succeeded", exited(0), 35), refused | {"spec": {"nodeName": "broken"}}]
    state = job_state("name", job("Failed"), [], pods, warn=str)
    assert (state.cause, state.host) == ("job-failed", "broken") and "Allocate" in state.reason


def test_a_job_that_outlives_a_failed_pod_is_alive_and_the_pod_is_named():
    failed = pod("Failed", exited(1, message="No module")) | {"spec": {"nodeName": "broken"}}
    assert not job_state("name", job(parallelism=2), [RUNNING, failed], [], warn=str).ended
    assert first_failure([RUNNING]) is None
    words = "pod p: Error, exit code 1; No module"
    assert first_failure([RUNNING, failed]) == ("broken", "job-failed", words)


@pytest.mark.parametrize(
    ("ended", "cause", "avoided"),
    [
        (pod("Failed", exited(1)), "false-start", "host"),
        (pod("Failed", disrupted_by="EvictionByEvictionAPI"), "preempted", None),
        (pod("Pending", deleted_with_grace=30), "cancelled", None),
        (pod("Failed", disrupted_by="DeletionByTaintManager"), "node-lost", "host"),
    ],
)
def test_a_pod_that_ends_before_its_agent_starts_blames_only_a_node_at_fault(ended, cause, avoided):
    failure = first_failure([RUNNING, ended | {"spec": {"nodeName": "host"}}])
    retired = failed_start(
        Launch.in_job(Job(0, 0, 0, []), nodes=2), *failure, training_goes_on=True
    )
    assert (retired.cause, retired.avoid_host) == (cause, avoided)
