"""Configure, start, punish and report on a run from Python. docs/python-api.md is the guide."""

from ftjobs.api._run import Run, start
from ftjobs.errors import FtjobsError

__all__ = ["FtjobsError", "Run", "start"]
