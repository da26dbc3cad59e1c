"""A configuration carried in one variable, for jobs that start before a run directory exists.

Base64, because TorchX's schedulers split values at commas and expand `$`.
"""

import base64
import os

from ftjobs.model.config import RunConfig

VARIABLE = "FTJOBS_CONFIG"


def pack(config: RunConfig) -> dict[str, str]:
    return {VARIABLE: base64.urlsafe_b64encode(config.model_dump_json().encode()).decode()}


def unpack() -> RunConfig | None:
    """Takes the variable out of the environment, so that no child inherits it."""
    packed = os.environ.pop(VARIABLE, None)
    return RunConfig.model_validate_json(base64.urlsafe_b64decode(packed)) if packed else None
