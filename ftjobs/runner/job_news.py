"""Turns what a poll says of a launch's job into events."""

from torchx.specs import AppState

from ftjobs.control.policy.failures import retire
from ftjobs.control.state import Launch
from ftjobs.model import events as ev
from ftjobs.model.causes import CAUSES, Cause
from ftjobs.platforms.backend import Job

_EXPIRY_TOLERANCE_SECS = 15


def change_of(launch: Launch, job: Job, now: float) -> ev.JobSeen | None:
    """For a job that has not ended."""
    was_running = launch.running_since is not None
    if job.state == AppState.UNKNOWN:
        running = was_running
    else:
        running = job.state == AppState.RUNNING or bool(launch.connected)
    expires_at = None if job.time_left_secs is None else now + job.time_left_secs
    moved = abs((expires_at or 0) - (launch.expires_at or 0)) > _EXPIRY_TOLERANCE_SECS
    if not moved and (running, job.reason) == (was_running, launch.waiting_reason):
        return None
    return ev.JobSeen(
        group=launch.group,
        launch=launch.number,
        running=running,
        reason=job.reason,
        expires_at=expires_at,
        time_limit_secs=job.time_limit_secs,
    )


def end_of(
    launch: Launch,
    job: Job | None,
    last_words: str,
    *,
    submitted_by_us: bool,
    cancelled_by_us: bool,
    training_goes_on: bool,
) -> ev.JobEnded:
    """`job` is None if the scheduler does not know it."""
    end = ev.JobEnded(group=launch.group, launch=launch.number, cause="job-failed")
    if job is None and launch.job_id is None:
        end.cause, end.detail = "not-submitted", launch.waiting_reason or "its submit was cut short"
        return end
    end.cause, end.detail = (job.cause, job.reason) if job else ("job-failed", "its job is gone")
    if launch.released:
        by_someone_else = end.cause == "cancelled" and not cancelled_by_us
        if not (CAUSES[end.cause].authoritative or by_someone_else):
            end.cause, end.detail = launch.released.cause, ""
        return end
    if end.cause != "job-failed":
        return end
    if job and job.host and job.host not in launch.hosts.values() and not launch.stand_ins:
        # An earlier runner's job may have had an agent of which no record is left.
        end.suspect_host = job.host if submitted_by_us else None
        end.cause = "false-start" if training_goes_on else "job-failed"
    end.detail = "; ".join(filter(None, [end.detail, last_words]))
    return end


def failed_start(
    launch: Launch, host: str, cause: Cause, last_words: str, training_goes_on: bool
) -> ev.LaunchRetired:
    """For a job that has ended on one node, and whose other nodes would wait for it."""
    if cause != "job-failed":
        return retire(launch, cause, last_words, host if cause == "node-lost" else None)
    cause = "false-start" if training_goes_on else "job-failed"
    return retire(launch, cause, f"its job failed on {host}; {last_words}".rstrip("; "), host)
