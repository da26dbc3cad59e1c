"""`ftjobs.api`, imported when a command first uses it, so that `--help` is quick."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ftjobs.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        return getattr(importlib.import_module("ftjobs.api"), name)
