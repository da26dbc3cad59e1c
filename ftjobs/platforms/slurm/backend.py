"""Runs Slurm's commands."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import subprocess
import tempfile
from collections.abc import Collection
from datetime import datetime
from pathlib import Path
from typing import Any

from torchx import specs

from ftjobs.jobs import apps
from ftjobs.model.causes import Cause
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import RejectedError, RejectedForNowError, UnreachableError
from ftjobs.model.job_names import launch_named, runner_job_name
from ftjobs.platforms.backend import Forecast, JobInfo, NamedJobsBackend
from ftjobs.platforms.slurm import environment, sbatch, squeue

_COMMAND_TIMEOUT_SECS = 90
# The controller was not reached or not heard, as opposed to having said no.
_TRANSIENT = re.compile(
    r"unable to contact|timed out|connect failure|connection re|zero bytes|try again"
    r"|temporarily|standby mode|communication",
    re.IGNORECASE,
)
# The job is fine, and the same request can succeed later.
_FOR_NOW = re.compile(
    r"inactive or drain|not available \(down|nodes are busy|MaxSubmit|GrpSubmit"
    r"|rate limit exceeded|submissions disabled",
    re.IGNORECASE,
)
_FORECAST = re.compile(r"to start at (\d{4}-\d\d-\d\dT[\d:]{8}) .*on nodes (\S+)")
_TASK_FAILED = re.compile(r"srun: error: ([\w.-]+): task \d+: ")
# Linux refuses a single argument over 128 KiB.
_MAX_NAME_LIST_BYTES = 100_000


class SlurmBackend(NamedJobsBackend):
    busy_poll_secs = 2
    quiet_poll_secs = 60
    submit_gap_secs = 0.1

    def _submit_dryrun(
        self, app: specs.AppDef, cfg: Any
    ) -> specs.AppDryRunInfo[sbatch.BatchRequest, Any]:
        return specs.AppDryRunInfo(sbatch.batch_request(app, self.run, self.config), str)

    def schedule(self, dryrun_info: specs.AppDryRunInfo[sbatch.BatchRequest, Any]) -> str:
        for pattern in sbatch.output_patterns(dryrun_info.request.options):
            # Slurm makes no directory, and a job that cannot open its output dies without a word.
            if "%" not in (directory := os.path.dirname(pattern)):
                with contextlib.suppress(OSError):
                    os.makedirs(directory, exist_ok=True)
        output = _sbatch(dryrun_info.request, "--parsable")
        if match := re.search(r"^(\d+)(;\S+)?$", output, re.MULTILINE):
            return match[1]
        raise UnreachableError(f"sbatch printed no job id: {output.strip()!r}")

    def check(self, app: specs.AppDef) -> None:
        sbatch.cluster_flags(self.config)  # it raises for several
        _sbatch(sbatch.batch_request(app, self.run, self.config), "--test-only")

    def forecast(self, app: specs.AppDef) -> Forecast | None:
        answer = _sbatch(sbatch.batch_request(app, self.run, self.config), "--test-only")
        if not (match := _FORECAST.search(answer)):
            return None
        return Forecast(datetime.fromisoformat(match[1]).timestamp(), _hosts_in(match[2]))

    def find(self, names: Collection[str]) -> list[JobInfo]:
        # By name, because a query by id fails outright once one job is purged.
        listed = ",".join(names)
        if len(listed) > _MAX_NAME_LIST_BYTES:
            jobs = self.run_jobs()
        else:
            jobs = squeue.parse_squeue(self._squeue(f"--name={listed}"))
        wanted = set(names)
        return [job for job in jobs if job.name in wanted]

    def run_jobs(self) -> list[JobInfo]:
        prefix = f"{self.run.run_id}-"
        ours = [line for line in self._squeue().split("\n") if f"|{prefix}" in line]
        return [job for job in squeue.parse_squeue("\n".join(ours)) if job.name.startswith(prefix)]

    def cancel_all(self, job_ids: Collection[str]) -> None:
        _run(["scancel", "--quiet", *sbatch.cluster_flags(self.config), *job_ids])

    def shrink(self, job_id: str, keep: Collection[str]) -> None:
        """The host of the batch script cannot go. A refusal only means that the job stays whole."""
        cluster = sbatch.cluster_flags(self.config)
        query = ["squeue", "--noheader", f"--jobs={job_id}", "--Format=BatchHost:|,NodeList:"]
        found = re.search(r"(\S+)\|(\S+)", _run([*query, *cluster], check=False).stdout)
        hosts = _hosts_in(found[2]) if found else []
        kept = [host for host in hosts if host in keep or (found and host == found[1])]
        if kept and kept != hosts:
            update = ["update", f"JobId={job_id}", f"NodeList={','.join(kept)}"]
            with tempfile.TemporaryDirectory() as scratch:  # it leaves two scripts where it runs
                _run(["scontrol", *cluster, *update], check=False, cwd=scratch)

    def logs_of(self, name: str, job_id: str | None) -> list[Path]:
        known = {"%": "%", "x": name, "j": job_id, "A": job_id}

        def fill(code: re.Match[str]) -> str:
            return ("*" if code[1] else "") + (known.get(code[2]) or "*")

        found = (glob.glob(re.sub(r"%(\d*)(.)", fill, glob.escape(p))) for p in self._outputs(name))
        return [Path(max(paths, key=os.path.getmtime)) for paths in found if paths]

    def dead_node(self, job: JobInfo) -> tuple[str, Cause] | None:
        """srun says so, but only a log that no other job shares tells which job it means."""
        patterns = self._outputs(job.name)
        if not all(job.name in each or re.search(r"%\d*[jAx]", each) for each in patterns):
            return None
        found = filter(None, map(_TASK_FAILED.match, self.log_tail(job.name, job.job_id)))
        return next(((match[1], "job-failed") for match in found), None)

    def own_job(self) -> tuple[str, str] | None:
        job_id = os.environ.get("SLURM_JOB_ID")
        return (os.environ["SLURM_JOB_NAME"], job_id) if job_id else None

    def _outputs(self, name: str) -> list[str]:
        launch = launch_named(self.run.run_id, name)
        if name == runner_job_name(self.run.run_id):
            app = apps.runner_app(self.run, self.config)
        else:
            app = apps.agent_app(name, self.config, launch[0] if launch else 0, [])
        return sbatch.output_patterns(sbatch.batch_request(app, self.run, self.config).options)

    def _squeue(self, *options: str) -> str:
        everything = ["--me", "--all", "--noheader", "--states=all", f"--Format={squeue.FORMAT}"]
        return _run(["squeue", *everything, *sbatch.cluster_flags(self.config), *options]).stdout


def controller_answers() -> bool:
    try:
        return "is UP" in _run(["scontrol", "ping"], timeout_secs=15, check=False).stdout
    except UnreachableError:
        return False


def wants_gpus(config: RunConfig) -> bool:
    if config.nproc_per_node == "cpu":
        return False
    return config.uses_nccl or sbatch.asks_for_gpus(config) or _has_gpus(config)


def _has_gpus(config: RunConfig) -> bool:
    """Whether the partition, or else the default one, has GPU nodes."""
    chosen = sbatch.user_options(config.slurm.sbatch, "sbatch")
    partition = chosen.get("partition") or os.environ.get("SBATCH_PARTITION")
    wanted = set(partition.split(",")) if partition else None
    sinfo = ["sinfo", "--noheader", "--all", "--format=%P %G", *sbatch.cluster_flags(config)]
    for line in _run(sinfo).stdout.splitlines():
        name, _, resources = line.partition(" ")
        if (name.rstrip("*") in wanted if wanted else name.endswith("*")) and "gpu" in resources:
            return True
    return False


def _hosts_in(node_list: str) -> list[str]:
    return _run(["scontrol", "show", "hostnames", node_list]).stdout.split()


def _sbatch(request: sbatch.BatchRequest, mode: str) -> str:
    try:
        result = _run(["sbatch", mode, *request.options], stdin=request.script)
    except _CommandError as error:
        if _TRANSIENT.search(str(error)):
            raise
        kind = RejectedForNowError if _FOR_NOW.search(str(error)) else RejectedError
        raise kind(str(error)) from None
    return result.stderr if mode == "--test-only" else result.stdout


class _CommandError(UnreachableError):
    """The command ran and failed. The message is Slurm's own."""


def _run(
    command: list[str],
    stdin: str = "",
    timeout_secs: float = _COMMAND_TIMEOUT_SECS,
    check: bool = True,
    cwd: str | None = None,
) -> subprocess.CompletedProcess[str]:
    try:
        result = subprocess.run(
            command,
            input=stdin,
            env=environment.for_commands(),
            cwd=cwd,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_secs,
            start_new_session=True,  # or Ctrl-C would cut a submit short
        )
    except subprocess.TimeoutExpired:
        raise UnreachableError(f"{command[0]} gave no answer in {timeout_secs:g} s") from None
    except OSError as error:
        raise UnreachableError(f"cannot run {command[0]}: {error.strerror}") from None
    if check and result.returncode != 0:
        raise _CommandError(result.stderr.strip() or f"{command[0]} failed")
    return result


BACKEND = SlurmBackend
