"""Reaching a run from a machine that has only a kubeconfig. Its run directory is a mirror."""

import contextlib
import fcntl
import math
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ftjobs.control import fold
from ftjobs.control.journal import closing_records
from ftjobs.history.files import warn_of_damage, write_atomically
from ftjobs.history.rank_logs import ALL_LOGS
from ftjobs.history.records import encode, read_history
from ftjobs.history.run_dir import RunDir, has_ended, home
from ftjobs.jobs import apps
from ftjobs.model import events as ev
from ftjobs.model.client_messages import Reply, Request
from ftjobs.model.config import Kubernetes, RunConfig
from ftjobs.model.errors import FtjobsError, UnreachableError, UsageError
from ftjobs.model.job_names import runner_job_name
from ftjobs.platforms.access import Access, timeout_for
from ftjobs.platforms.backend import Backend
from ftjobs.platforms.kubernetes import layout, manifests, mirroring, states, teardown
from ftjobs.platforms.kubernetes.backend import KubernetesBackend
from ftjobs.platforms.kubernetes.bridge import Answer, Question
from ftjobs.platforms.kubernetes.channel import BrokenChannelError, Channel
from ftjobs.platforms.kubernetes.cluster import Cluster, Object, pinned, tolerating
from ftjobs.platforms.kubernetes.reader import reader_channel

# Markers in the mirror. With them, an ended run needs the cluster no more.
_HAS_ALL_LOGS = ".has-all-logs"
_CLEANED_UP = ".cleaned-up"
_NO_CHECKPOINTS = ".no-checkpoints"
# With no runner little can change, so a command that polls does not start a reader every time.
_REREAD_SECS = 30


class KubernetesAccess(Access):
    can_host_runner = False

    def __init__(self, run: RunDir) -> None:
        try:
            config = RunConfig.model_validate_json((run.path / layout.SETTINGS_FILE).read_bytes())
        except ValueError:
            warn_of_damage(run.path / layout.SETTINGS_FILE, "config.json stands in for it")
            config = run.config()
        self._backend = KubernetesBackend(run, config)
        super().__init__(run, lambda: self._backend)
        self._cluster = self._backend.cluster
        self._runner_name = runner_job_name(run.run_id)
        self._channel: Channel | None = None
        self._talking = threading.RLock()
        self._last_break = ""
        self._read_at: dict[str | None, float] = {}

    def refresh(self, logs: str | None = None) -> None:
        """While the runner's pod is on its way, the mirror stays as it is."""
        patterns = [mirroring.HISTORY, logs] if logs else [mirroring.HISTORY]
        with self._exclusively():
            ended = has_ended(self.run)
            if ended and (not logs or (self.run.path / _HAS_ALL_LOGS).exists()):
                return
            try:
                self._fetch(self._runner_channel(), patterns)
            except BrokenChannelError as error:
                self._last_break = str(error)
                if not ended and self._cluster.get("ReplicaSet", self._runner_name):
                    return
                if time.monotonic() - self._read_at.get(logs, -math.inf) > _REREAD_SECS:
                    with reader_channel(self._backend) as channel:
                        self._fetch(channel, patterns)
                    self._read_at[logs] = time.monotonic()

    def call(self, request: Request) -> Reply:
        if has_ended(self.run):
            raise UnreachableError(f"{self.run.run_id} is over")
        with self._talking:
            question = Question(request=request, timeout_secs=timeout_for(request))
            answer = self._runner_channel().ask(question)
        if answer.reply is None:
            raise UnreachableError(answer.unreachable)
        if answer.reply.error:
            raise UsageError(answer.reply.error)
        return answer.reply

    def why_no_runner(self) -> str:
        replica_set = self._cluster.get("ReplicaSet", self._runner_name)
        if replica_set is None:
            return ""
        if refusal := states.condition(replica_set, "ReplicaFailure"):
            return f"the runner's pod cannot be made: {refusal.get('message')}"
        pods = [pod for pod in self._runner_pods() if not states.is_deleted(pod)]
        warn = self._backend.warnings()
        if reason := next(filter(None, (states.why_pod_waits(pod, warn) for pod in pods)), ""):
            return f"the runner's pod waits: {reason}"
        if any(map(states.is_running, pods)) and self._last_break:
            return self._last_break
        return "the runner's pod is starting"

    def may_have_checkpoints(self) -> bool:
        """As of the run's end, so that asking needs no pod."""
        return self._has_had_runner() and not (self.run.path / _NO_CHECKPOINTS).exists()

    def install_snapshot(self, number: int) -> None:
        with self._talking:
            archive = self.run.snapshot_archive(number).read_bytes()
            self._runner_channel().send_snapshot(number, archive)

    @contextlib.contextmanager
    def saved_states(self, scratch: Path) -> Iterator[list[str]]:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            try:
                with self._talking:
                    self._runner_channel().fetch_saves(Path(folder))
            except BrokenChannelError:
                with reader_channel(self._backend) as channel:
                    channel.fetch_saves(Path(folder))
            yield [os.path.abspath(folder)]

    def remove(self, checkpoints: bool) -> list[Path]:
        self.clean_up()
        answer = Answer()
        if self._has_had_runner() or self.run.snapshot_archive(0).exists():
            with reader_channel(self._backend) as channel:
                chore = Question(remove="all" if checkpoints else "all but checkpoints")
                answer = channel.order(chore)
        self.run.remove(checkpoints=True)
        # The image of a release up to 0.2 names no folder, and has only this one.
        own = [layout.directory_in_pods(self.run.run_id).checkpoints] * bool(answer.has_checkpoints)
        return list(map(Path, answer.paths or own))

    def stop_without_runner(self, run_runner_here: Callable[[Backend], None]) -> None:
        """No runner can run on this machine, so this deletes the objects and ends the history."""
        teardown.delete_run(self._cluster, self.run.run_id)
        ending = ev.RunEnding(outcome="stopped", message="stopped by request")
        with self._exclusively():
            try:
                with reader_channel(self._backend) as channel:
                    self._fetch(channel, [mirroring.HISTORY])
                    size, records = self.run.history.stat().st_size, self._last_records(ending)
                    channel.ask(Question(last_records=(size, records.decode())))
                    self._fetch(channel, [mirroring.HISTORY])
            except UnreachableError as error:
                # What kept the runner from starting, such as a missing claim, stops a reader too.
                if self._has_had_runner():
                    message = f"its jobs are deleted, but its history is still open: {error}"
                    raise UnreachableError(message) from None
            self._end_mirror(ending)

    def clean_up(self) -> None:
        """The mirror has the whole history by now. Logs stay on the claim until asked for."""
        if not (self.run.path / _CLEANED_UP).exists():
            self.refresh()
            teardown.delete_run(self._cluster, self.run.run_id)
            (self.run.path / _CLEANED_UP).touch()

    def _has_had_runner(self) -> bool:
        return next(read_history(self.run.history)[1], None) is not None

    def _runner_pods(self) -> list[Object]:
        selector = layout.selector(self.run.run_id, apps.RUNNER_ROLE)
        return self._cluster.items("Pod", labelSelector=selector)

    def _runner_channel(self) -> Channel:
        if self._channel and self._channel.fell_silent():
            raise BrokenChannelError("the runner's pod does not answer; its node may be down")
        if self._channel is None or not self._channel.is_open():
            self._channel, self._last_break = None, ""
            # A pod on a node that is known to be dead still reads as running, but not as ready.
            pods = [p for p in self._runner_pods() if not states.condition(p, "Ready", "False")]
            if not (pod := next(filter(states.is_running, pods), None)):
                raise BrokenChannelError(f"{self.run.run_id} has no runner's pod at the moment")
            name = pod["metadata"]["name"]
            self._channel = Channel(self._cluster, self._backend.config, self.run.run_id, name)
        return self._channel

    def _fetch(self, channel: Channel, patterns: list[str]) -> None:
        ended, more = has_ended(self.run), True
        # The run may have been ended in this mirror alone, so its history must not be replaced.
        if ended:
            patterns = [pattern for pattern in patterns if pattern != mirroring.HISTORY]
        while more:
            have = mirroring.marks(self.run.path, patterns)
            answer = channel.ask(Question(patterns=patterns, have=have))
            for change in answer.changes:
                mirroring.apply(self.run.path, change)
            more = answer.more
            if answer.has_checkpoints is False:
                (self.run.path / _NO_CHECKPOINTS).touch()
        # The history is read first, so logs that came after its end are whole.
        if ALL_LOGS in patterns and has_ended(self.run):
            (self.run.path / _HAS_ALL_LOGS).touch()

    def _last_records(self, ending: ev.RunEnding) -> bytes:
        state = fold.replay(*read_history(self.run.history))
        return b"".join(map(encode, closing_records(state, ending, time.time())))

    def _end_mirror(self, ending: ev.RunEnding) -> None:
        records = self._last_records(ending)
        with self.run.history.open("ab") as file:
            file.write(records)

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        """Several commands can share one mirror."""
        with self._talking, (self.run.path / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def start_in_cluster(run: RunDir) -> None:
    """Starts a new run's runner. If that fails, nothing is left of the run, here or there."""
    backend = KubernetesBackend(run, run.config())
    _mark_as_mirror(run, backend.config)
    try:
        if backend.config.snapshot:
            with reader_channel(backend) as channel:
                channel.send_snapshot(0, run.snapshot_archive(0).read_bytes())
        backend.launch_runner()
    except (FtjobsError, KeyboardInterrupt):
        # If even this fails, the mirror stays, and `stop` can try again.
        with contextlib.suppress(FtjobsError):
            with tolerating(403):  # then it could not be made either
                backend.cluster.delete("ConfigMap", run.run_id)
            shutil.rmtree(run.path)
        raise


def _mark_as_mirror(run: RunDir, config: RunConfig) -> None:
    write_atomically(run.path / layout.SETTINGS_FILE, manifests.client_settings(config).encode())


def adopt_runs(namespace: str) -> None:
    """Starts a mirror of each run in the namespace that this machine does not know yet."""
    if not re.fullmatch(r"[a-z0-9-]{0,63}", namespace):
        raise UsageError(f"--kubernetes: {namespace!r} is not a namespace's name")
    here = pinned(Kubernetes(namespace=namespace or None))
    for owner in Cluster(here).items("ConfigMap", labelSelector=layout.RUN_LABEL):
        run, files = RunDir(home() / owner["metadata"]["name"]), owner.get("data", {})
        is_run = re.fullmatch(r"[a-z0-9-]+", run.run_id) and layout.SETTINGS_FILE in files
        if is_run and not run.history.exists():
            try:
                config = RunConfig.model_validate_json(files[layout.SETTINGS_FILE])
            except ValueError:
                raise UsageError(f"{run.run_id} was started by a newer ftjobs") from None
            settings = config.kubernetes.model_copy(update={"context": here.context})
            run.logs.mkdir(parents=True, exist_ok=True)
            _mark_as_mirror(run, config.model_copy(update={"kubernetes": settings}))
            write_atomically(run.history, files[layout.HEADER_FILE].encode(), mode=0o644)
