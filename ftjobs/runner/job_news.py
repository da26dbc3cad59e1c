"""Turns what a poll says of a launch's job into events."""

from torchx.specs import AppState

from ftjobs.control.launches import Launch
from ftjobs.control.policy.failures import retire
from ftjobs.model import events as ev
from ftjobs.model.causes import CAUSES, Cause
from ftjobs.platforms.backend import JobInfo

_EXPIRY_TOLERANCE_SECS = 15


def change_of(launch: Launch, job: JobInfo, now: float) -> ev.JobSeen | None:
    """For a job that has not ended."""
    was_running = launch.job.running_since is not None
    if job.state == AppState.UNKNOWN:
        running = was_running
    else:
        running = job.state == AppState.RUNNING or any(slot.connected for slot in launch.slots)
    expires_at = None if job.time_left_secs is None else now + job.time_left_secs
    moved = abs((expires_at or 0) - (launch.job.expires_at or 0)) > _EXPIRY_TOLERANCE_SECS
    if not moved and (running, job.reason) == (was_running, launch.job.waiting_reason):
        return None
    return ev.JobSeen(
        **launch.whose,
        running=running,
        reason=job.reason,
        expires_at=expires_at,
        time_limit_secs=job.time_limit_secs,
    )


def end_of(
    launch: Launch,
    job: JobInfo | None,
    last_words: str,
    *,
    submitted_by_us: bool,
    cancelled_by_us: bool,
    training_goes_on: bool,
) -> ev.JobEnded:
    """`job` is None if the scheduler does not know it."""
    if job is None and launch.job.id is None:
        detail = launch.job.waiting_reason or "its submit was cut short"
        return ev.JobEnded(**launch.whose, cause="not-submitted", detail=detail)
    end = ev.JobEnded(**launch.whose, cause="job-failed", detail="its job is gone")
    if job:
        end.cause, end.detail = job.cause, job.reason
    if launch.job.released:
        by_someone_else = end.cause == "cancelled" and not cancelled_by_us
        if not (CAUSES[end.cause].authoritative or by_someone_else):
            end.cause, end.detail = launch.job.released.cause, ""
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
