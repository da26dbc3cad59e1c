"""Errors that reach the user as a message and an exit code, never as a traceback."""

EXIT_FAILED = 1
EXIT_DIVERGED = 4
EXIT_INTERRUPTED = 130


class FtjobsError(Exception):
    """The request was valid but could not be carried out."""

    exit_code = EXIT_FAILED


class UsageError(FtjobsError):
    """A flag, a job file or a run name is wrong."""

    exit_code = 2


class AmbiguousRunError(UsageError):
    """Several runs fit the name, or the lack of one."""

    latest: str


class NoSuchRunError(UsageError):
    """No run fits the name, or there is none at all."""


class RunnerAliveError(UsageError):
    """The run already has a live runner."""


class DamagedFileError(UsageError):
    """One of a run's files is not as it was written, as after a power cut."""


class UnreachableError(FtjobsError):
    """A scheduler, runner or lighthouse did not answer, so the outcome is unknown."""

    exit_code = 3


class DiskError(FtjobsError):
    """The run's directory cannot be written."""


class RejectedError(UsageError):
    """The scheduler refused a job."""


class RejectedForNowError(RejectedError):
    """The job itself is fine. A partition is drained, say, or the user has too many jobs."""


def require_group(number: int, replica_count: int) -> None:
    if not 0 <= number < replica_count:
        raise UsageError(f"there is no group {number}; the run has groups 0 to {replica_count - 1}")
