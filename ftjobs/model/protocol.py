"""All processes of a run speak the protocol of the ftjobs that started it, or are refused.

Two things work across protocols: reading a run's files, and the request to stop it.
"""

from ftjobs import PROTOCOL, __version__
from ftjobs.model.errors import UsageError
from ftjobs.model.events import RunCreated


def obstacle(run: RunCreated) -> str | None:
    """Why this ftjobs can have no part in the run."""
    if run.protocol == PROTOCOL:
        return None
    return (
        f"{run.run_id} was started by ftjobs {run.release}, which ftjobs {__version__} cannot work "
        f"with; use that release, or `ftjobs stop` the run and `ftjobs continue` it"
    )


def require(run: RunCreated) -> None:
    if problem := obstacle(run):
        raise UsageError(problem)


def refusal(stranger: str) -> str:
    """For a process of another protocol that has come to a run of ours."""
    return f"{stranger} has an ftjobs of another protocol; install ftjobs {__version__} there"
