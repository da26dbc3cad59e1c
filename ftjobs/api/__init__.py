"""Everything that a client can do. The CLI is built on it. docs/python-api.md is the guide."""

from ftjobs.api._attending import Ending
from ftjobs.api._checking import check
from ftjobs.api._planning import Plan, doctor, start
from ftjobs.api._run import Run, queued, remove, runs, simulate
from ftjobs.model.checks import Check, Checks
from ftjobs.model.client_messages import RunStatus
from ftjobs.model.errors import FtjobsError

__all__ = ["Check", "Checks", "Ending", "FtjobsError", "Plan", "Run", "RunStatus"]
__all__ += ["check", "doctor", "queued", "remove", "runs", "simulate", "start"]
