"""Tells a model's weights from the rest of a script's state, which only their names show."""

import re

_WEIGHT = re.compile(r"(^|\.)(model|original_parameters)\.|\.(weight|bias)$")
_OPTIMIZER = re.compile(r"optim|(^|\.)(state|param_groups)\.")


def is_weight(entry: str) -> bool:
    return bool(_WEIGHT.search(entry)) and not _OPTIMIZER.search(entry)
