"""The TorchX Scheduler: an Indexed Job for each launch, and a ReplicaSet for the runner."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Collection
from typing import Any

from torchx import specs

from ftjobs.history.records import encode, header_for
from ftjobs.history.run_dir import RunDir
from ftjobs.jobs import apps
from ftjobs.model.causes import Cause
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UsageError
from ftjobs.platforms.backend import JobInfo, NamedJobsBackend
from ftjobs.platforms.kubernetes import layout, manifests, states
from ftjobs.platforms.kubernetes.cluster import Cluster, Object, RefusedError, tolerating
from ftjobs.platforms.kubernetes.teardown import Undertaker

_LEFT_OUT = "(left out)"
_ALREADY_EXISTS = 409


class KubernetesBackend(NamedJobsBackend):
    """A job's id is its name, which no other launch ever has."""

    busy_poll_secs = 1
    # Within the time for which the API server can replay changes.
    quiet_poll_secs = 30
    submit_gap_secs = 0.02

    def __init__(self, run: RunDir, config: RunConfig) -> None:
        super().__init__(run, config)
        for key in ("image", "pvc"):
            if not getattr(config.kubernetes, key):
                raise UsageError(f"kubernetes.{key}: a run on Kubernetes needs it")
        self._owner_uid = os.environ.get(layout.OWNER_VARIABLE, "")
        self.cluster = Cluster(config.kubernetes, as_pod=bool(self._owner_uid))
        self._selector = layout.selector(run.run_id, apps.GROUP_ROLE, apps.LIGHTHOUSE_ROLE)
        self._has_policy = config.kubernetes.network_policy
        self._undertaker = Undertaker(self.cluster)
        # For each Job made or seen and not yet reported ended, its pods' last states by uid.
        self._seen: dict[str, dict[str, Object]] = {}
        self._listed_uids: set[str] = set()
        self._listed_version = ""

    def _submit_dryrun(self, app: specs.AppDef, cfg: Any) -> specs.AppDryRunInfo[specs.AppDef, Any]:
        return specs.AppDryRunInfo(app, self._as_yaml)

    def schedule(self, dryrun_info: specs.AppDryRunInfo[specs.AppDef, Any]) -> str:
        app = dryrun_info.request
        if _is_runner(app):
            self._owner_uid = self._prepare_for_runner()
        else:
            self._seen.setdefault(app.name, {})
        try:
            self._create_owned(self._workload(app))
        except Exception:
            self._seen.pop(app.name, None)  # or its absence would read as a deletion
            raise
        return str(app.name)

    def check(self, app: specs.AppDef) -> None:
        try:
            self.cluster.create(self._workload(app), dry_run=True)
        except RefusedError as error:
            if "exceeded quota" not in str(error):  # the run can wait for that
                raise

    def find(self, names: Collection[str]) -> list[JobInfo]:
        """Reports an end once, and deletes that Job, which would go on counting against quotas."""
        jobs = [job for job in self.run_jobs() if job.name in names]
        ended = [job.name for job in jobs if job.ended]
        self.cancel_all(ended)
        for name in ended:
            del self._seen[name]
        return jobs

    def run_jobs(self) -> list[JobInfo]:
        listed = self.cluster.items("Job", labelSelector=self._selector)
        jobs = {job["metadata"]["name"]: job for job in listed}
        for name in jobs:
            self._seen.setdefault(name, {})
        self._list_pods()
        warn = self.warnings()
        found = []
        for name, pods in list(self._seen.items()):
            present = [pod for uid, pod in pods.items() if uid in self._listed_uids]
            past = [pod for uid, pod in pods.items() if uid not in self._listed_uids]
            found.append(states.job_state(name, jobs.get(name), present, past, warn))
        return found

    def cancel_all(self, job_ids: Collection[str]) -> None:
        for name in job_ids:
            self.cluster.delete("Job", name)

    def dead_node(self, job: JobInfo) -> tuple[str, Cause] | None:
        failure = self._failure_in(job.name)
        return failure[:2] if failure else None

    def last_words(self, name: str, job_id: str | None = None) -> str:
        failure = self._failure_in(name)
        return failure[2] if failure else super().last_words(name, job_id)

    def _failure_in(self, name: str) -> tuple[str, Cause, str] | None:
        """With spares, a Job outlives a pod that has failed. Without, its end tells of that."""
        pods = self._seen.get(name, {}) if self.config.spare_nodes else {}
        return states.first_failure(pods.values())

    def warnings(self) -> states.Warnings:
        """Lists events once, and only if asked for one."""

        @functools.cache
        def by_uid() -> dict[str, str]:
            return states.latest_warnings(self.cluster.items("Event", fieldSelector="type=Warning"))

        return lambda uid: by_uid().get(uid, "")

    def _list_pods(self) -> None:
        listing = self.cluster.listing("Pod", labelSelector=self._selector)
        uids = {pod["metadata"]["uid"] for pod in listing["items"]}
        self._recall(self._listed_uids - uids)
        for pod in listing["items"]:
            self._note(pod)
        self._listed_uids, self._listed_version = uids, listing["metadata"]["resourceVersion"]
        self._undertaker.remove_overdue(listing["items"])

    def _recall(self, vanished: set[str]) -> None:
        """Asks for the last state of pods that vanished between two polls. Their Job lacks it."""
        if not vanished:
            return
        with tolerating(410):  # too long ago
            for change in self.cluster.changes_since("Pod", self._listed_version, self._selector):
                pod = change["object"]
                if pod["metadata"]["uid"] in vanished and _job_of(pod) in self._seen:
                    self._note(pod)
                if change["type"] == "DELETED":
                    vanished.discard(pod["metadata"]["uid"])
                if not vanished:
                    return

    def _note(self, pod: Object) -> None:
        name, metadata = _job_of(pod), pod["metadata"]
        if name in self._seen or not states.is_finished(pod):
            pods = self._seen.setdefault(name, {})
            # Keep the first deletion's grace period. The kubelet's final deletion sets it to 0,
            # which would hide that the pod was interrupted.
            earlier = pods.get(metadata["uid"], {}).get("metadata", {})
            if grace_secs := earlier.get("deletionGracePeriodSeconds"):
                metadata = metadata | {"deletionGracePeriodSeconds": grace_secs}
            spec = {"nodeName": pod["spec"].get("nodeName")}
            pods[metadata["uid"]] = {"metadata": metadata, "spec": spec, "status": pod["status"]}

    def _workload(self, app: specs.AppDef) -> Object:
        if _is_runner(app):
            return manifests.runner(self.run.run_id, self.config, app, self._owner_uid)
        return manifests.job(self.run.run_id, self.config, app)

    def _prepare_for_runner(self) -> str:
        """Returns the owner's uid. Only the machine that started the run can make its Secret."""
        run_id = self.run.run_id
        if owner := self.cluster.get("ConfigMap", run_id):
            return str(owner["metadata"]["uid"])
        header = encode(self.run.header()).decode()
        files = {
            "token": self.run.token(),
            "config.json": self.run.config().model_dump_json(),
            layout.HEADER_FILE: header,
        }
        owner = self.cluster.create(manifests.owner(run_id, self.config, header))
        self._owner_uid = owner["metadata"]["uid"]
        try:
            for each in manifests.supporting_objects(run_id, files, self._has_policy):
                self._create_owned(each)
        except BaseException:
            with contextlib.suppress(RefusedError):
                self.cluster.delete("ConfigMap", run_id)
            raise
        return str(self._owner_uid)

    def _create_owned(self, manifest: Object) -> None:
        with tolerating(_ALREADY_EXISTS):
            self.cluster.create(manifests.owned(manifest, self.run.run_id, self._owner_uid))

    def _as_yaml(self, app: specs.AppDef) -> str:
        run_id, objects = self.run.run_id, []
        if _is_runner(app):
            header = encode(header_for(run_id, self.config)).decode()
            files = dict.fromkeys(layout.PRIVATE_FILES, _LEFT_OUT) | {layout.HEADER_FILE: header}
            objects.append(manifests.owner(run_id, self.config, header))
            objects += manifests.supporting_objects(run_id, files, self._has_policy)
        return manifests.as_yaml([*objects, self._workload(app)], self.cluster.namespace)


def _is_runner(app: specs.AppDef) -> bool:
    return bool(app.roles[0].name == apps.RUNNER_ROLE)


def _job_of(pod: Object) -> str:
    return str(pod["metadata"]["labels"].get("job-name", ""))


BACKEND = KubernetesBackend
