"""What: one fault, or a weighted mix such as `sigkill=3,pause=1`."""

import difflib
import math

from ftjobs.model.errors import UsageError
from ftjobs.model.events import FaultKind
from ftjobs.model.faults import FAULTS

Mix = dict[FaultKind, float]

NAMED_MIXES: dict[str, Mix] = {
    # The 419 unexpected interruptions published for Llama 3, by what a job would see of each.
    "llama3": {
        "sigkill": 148,  # faulty GPU
        "segfault": 72,  # GPU HBM3 memory
        "exception": 54,  # software bug
        "collective-error": 35,  # network switch or cable
        "preempt": 32,  # unplanned host maintenance
        "kill-node": 78,  # all other causes
    },
}


def parse_mix(text: str) -> Mix:
    if text.strip() in NAMED_MIXES:
        return NAMED_MIXES[text.strip()]
    mix: Mix = {}
    for part in text.split(","):
        name, equals, weight_text = (piece.strip() for piece in part.partition("="))
        if name not in FAULTS:
            close = difflib.get_close_matches(name, [*FAULTS, *NAMED_MIXES], n=1)
            hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(FAULTS)}"
            raise UsageError(f"--fault: there is no fault {name!r}; {hint}")
        try:
            weight = float(weight_text) if equals else 1.0
        except ValueError:
            weight = math.nan
        if not 0 < weight <= 1e9:
            raise UsageError(f"--fault: the weight of {name} must be a positive number")
        mix[name] = mix.get(name, 0) + weight
    return mix
