"""Reading `squeue`. Its `-O` output is stable across Slurm versions; `--json` is not."""

import re
from dataclasses import replace

from torchx.specs import AppState

from ftjobs.model.causes import Cause
from ftjobs.model.errors import UnreachableError
from ftjobs.platforms.backend import JobInfo

# The reason is free text, so it comes last.
FORMAT = "JobID:|,Name:|,State:|,TimeLeft:|,TimeLimit:|,BatchHost:|,Reason:"

_WAITING = {
    "PENDING",
    "CONFIGURING",
    "EXPEDITING",
    "LAUNCH_FAILED",
    "POWER_UP_NODE",
    "RECONFIG_FAIL",
    "REQUEUED",
    "REQUEUE_FED",
    "REQUEUE_HOLD",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
    "SUSPENDED",
}
_RUNNING = {"RUNNING", "COMPLETING", "RESIZING", "SIGNALING", "STAGE_OUT", "STOPPED", "UPDATE_DB"}
_ENDED: dict[str, tuple[AppState, Cause]] = {
    "COMPLETED": (AppState.SUCCEEDED, "job-failed"),  # an agent should not end unasked
    "FAILED": (AppState.FAILED, "job-failed"),
    "CANCELLED": (AppState.CANCELLED, "cancelled"),
    "REVOKED": (AppState.CANCELLED, "cancelled"),
    "PREEMPTED": (AppState.FAILED, "preempted"),
    "TIMEOUT": (AppState.FAILED, "time-limit"),
    "DEADLINE": (AppState.FAILED, "job-failed"),
    "NODE_FAIL": (AppState.FAILED, "node-lost"),
    "BOOT_FAIL": (AppState.FAILED, "node-lost"),
    "OUT_OF_MEMORY": (AppState.FAILED, "out-of-memory"),
}


def parse_squeue(output: str) -> list[JobInfo]:
    """Raises for a line that it cannot read, because skipping it would make a job look gone."""
    lines = [line for line in output.split("\n") if not line.startswith("CLUSTER: ")]
    return [_parse_line(line) for line in lines if line.strip()]


def _parse_line(line: str) -> JobInfo:
    fields = [field.strip() for field in line.split("|", 6)]
    if len(fields) != 7 or not re.fullmatch(r"[0-9]+", fields[0]):
        raise UnreachableError(f"squeue printed a line that cannot be read: {line[:200]!r}")
    job_id, name, state, left, limit, host, reason = fields
    words = state if reason in ("", "None") else f"{state} ({reason})"
    if state in _ENDED:
        outcome, cause = _ENDED[state]
        return JobInfo(name, job_id, outcome, words, cause, host=None if host == "n/a" else host)
    if state not in _RUNNING:
        known = AppState.PENDING if state in _WAITING else AppState.UNKNOWN
        return JobInfo(name, job_id, known, words)
    if state != "RUNNING":
        return JobInfo(name, job_id, AppState.RUNNING, state, cleaning_up=state == "COMPLETING")
    running = JobInfo(name, job_id, AppState.RUNNING)
    return replace(running, time_left_secs=_seconds(left), time_limit_secs=_seconds(limit))


def _seconds(text: str) -> float | None:
    """None for UNLIMITED, NOT_SET and INVALID."""
    match = re.fullmatch(r"(?:([0-9]{1,6})-)?(?:([0-9]{1,6}):)?([0-9]{1,2}):([0-9]{2})", text)
    if not match:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
