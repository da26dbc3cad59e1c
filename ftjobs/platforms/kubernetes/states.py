"""What a Job and its pods say about a launch: why it waits, or why it ended."""

from collections.abc import Callable, Iterable, Sequence

from torchx.specs import AppState

from ftjobs.model.causes import Cause
from ftjobs.platforms.backend import JobInfo
from ftjobs.platforms.kubernetes import layout
from ftjobs.platforms.kubernetes.cluster import Object

# The latest warning about an object, by its uid. Some troubles are told of nowhere else.
Warnings = Callable[[str], str]

_NODE_LOSSES = ("DeletionByTaintManager", "DeletionByPodGC", "NodeLost")
_ROUTINE_WAITS = ("ContainerCreating", "PodInitializing")
_KILLED = 137
_LAST_LINES = 3
# When pods disagree, the others were most likely taken down because of the first of these.
_BY_WEIGHT: tuple[Cause, ...] = (
    "out-of-memory",
    "node-lost",
    "preempted",
    "job-failed",
    "cancelled",
)


def job_state(
    name: str, job: Object | None, pods: Sequence[Object], past: Sequence[Object], warn: Warnings
) -> JobInfo:
    """`job` is None once deleted. `past` has the last state of its pods that are gone."""
    finish = job and (condition(job, "Failed") or condition(job, "Complete"))
    if job and not finish:
        if len(pods) == job["spec"]["parallelism"] and all(map(is_running, pods)):
            return JobInfo(name, name, AppState.RUNNING)
        if past or any(is_finished(pod) or is_deleted(pod) for pod in pods):
            return JobInfo(name, name, AppState.UNKNOWN)
        return JobInfo(name, name, AppState.PENDING, why_job_waits(job, pods, warn))
    if not all(map(is_finished, pods)):
        return JobInfo(name, name, AppState.UNKNOWN)  # its pods still hold their resources
    endings = [ending for pod in (*pods, *past) if (ending := _ending(pod))]
    if finish:
        default: tuple[Cause, str] = ("job-failed", _words(finish))
    else:
        default = ("cancelled", "its Job was deleted")
        endings = [ending for ending in endings if ending[0] != "cancelled"]
    cause, reason = min(endings, key=lambda ending: _BY_WEIGHT.index(ending[0]), default=default)
    if cause == "cancelled" and len(endings) > 1:
        # The Job controller deletes the other pods at once, so it is not known which went first.
        reason = "one of its pods was deleted"
    state = AppState.CANCELLED if cause == "cancelled" else AppState.FAILED
    blamed = (pod for pod in (*pods, *past) if _ending(pod) == (cause, reason))
    host = next((pod.get("spec", {}).get("nodeName") for pod in blamed), None)
    return JobInfo(name, name, state, reason, cause, host=host)


def first_failure(pods: Iterable[Object]) -> tuple[str, Cause, str] | None:
    """The host of a pod that has failed or was taken away, the cause, and the reason."""
    for pod in pods:
        if (host := pod.get("spec", {}).get("nodeName")) and (ending := _ending(pod)):
            return host, *ending
    return None


def why_job_waits(job: Object, pods: Sequence[Object], warn: Warnings) -> str:
    if job["spec"].get("suspend"):
        return "Suspended: the Job waits for its queue to admit it"
    if len(pods) < job["spec"]["parallelism"] and (warning := warn(job["metadata"]["uid"])):
        return warning
    return next(filter(None, (why_pod_waits(pod, warn) for pod in pods)), "")


def why_pod_waits(pod: Object, warn: Warnings) -> str:
    """Why the pod does not run, or nothing if it is just starting."""
    if unplaced := condition(pod, "PodScheduled", "False"):
        return _words(unplaced)
    for container in _containers(pod):
        waiting = container.get("state", {}).get("waiting")
        if waiting and waiting.get("reason") not in _ROUTINE_WAITS:
            crash = container.get("lastState", {}).get("terminated")
            return f"{waiting.get('reason')}: {_exit(crash)}" if crash else _words(waiting)
    return "" if is_running(pod) else warn(pod["metadata"]["uid"])


def is_running(pod: Object) -> bool:
    own = [each for each in _containers(pod) if each["name"] == layout.CONTAINER]
    return any("running" in each["state"] for each in own) and not is_deleted(pod)


def is_finished(pod: Object) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def is_deleted(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def condition(of: Object, kind: str, status: str = "True") -> Object | None:
    conditions = of.get("status", {}).get("conditions") or []
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), None)


def latest_warnings(events: Sequence[Object]) -> dict[str, str]:
    in_order = sorted(events, key=lambda event: event.get("lastTimestamp") or "")
    return {event["involvedObject"].get("uid", ""): _words(event) for event in in_order}


def _ending(pod: Object) -> tuple[Cause, str] | None:
    name, status = pod["metadata"]["name"], pod["status"]
    exits = [end for each in _containers(pod) if (end := each.get("state", {}).get("terminated"))]
    # With cgroup v1 the reason also sticks to a container that outlived an OOM kill inside it.
    if any(end.get("reason") == "OOMKilled" and end["exitCode"] == _KILLED for end in exits):
        return "out-of-memory", f"pod {name}: OOMKilled"
    if status.get("reason") == "UnexpectedAdmissionError":  # usually a broken device plugin
        return "job-failed", f"pod {name}: {_words(status)}"
    if disruption := condition(pod, "DisruptionTarget") or (status.get("reason") and status):
        # The status has a reason when the kubelet evicted the pod or would not admit it.
        lost = disruption.get("reason") in _NODE_LOSSES
        return "node-lost" if lost else "preempted", f"pod {name}: {_words(disruption)}"
    failures = [end for end in exits if end["exitCode"]]
    # A pod that had already finished is deleted with no grace period.
    interrupted = pod["metadata"].get("deletionGracePeriodSeconds") or not failures
    if is_deleted(pod) and interrupted:
        return "cancelled", f"pod {name} was deleted"
    return ("job-failed", f"pod {name}: {_exit(failures[0])}") if failures else None


def _exit(end: Object) -> str:
    last_words = end.get("message", "").strip().splitlines()[-_LAST_LINES:]
    return "; ".join([f"{end.get('reason', 'Error')}, exit code {end['exitCode']}", *last_words])


def _containers(pod: Object) -> list[Object]:
    status = pod["status"]
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]


def _words(source: Object) -> str:
    return ": ".join(filter(None, (source.get("reason"), source.get("message", "").strip())))
