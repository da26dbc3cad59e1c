"""Hides secrets in text that goes into the history, and leaves its paths readable."""

import os
import re
from collections.abc import Mapping

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|KEY|PASSWORD|PASSWD|PASS|CREDENTIALS?|AUTH|WEBHOOK)(_|$)", re.IGNORECASE
)
# Shorter values, such as "1", would blank out half of a traceback.
_MIN_SECRET_LENGTH, _MIN_VALUE_LENGTH = 6, 8
_PATH = r"""(?<![^\s"'=(\[])(?:~|\.{0,2})/[^\s"']*"""


def redact(text: str, given: Mapping[str, str], inherited: Mapping[str, str]) -> str:
    """A variable that is named like a secret is hidden everywhere, unless it only names a file.

    Any other that the run was `given` might be a secret too, and is hidden outside paths.
    """
    secrets = {
        value: name
        for name, value in (*inherited.items(), *given.items())
        if _SECRET_NAME.search(name) and len(value) >= _MIN_SECRET_LENGTH
        if not (os.path.isabs(value) and os.path.exists(value))
    }
    others = {value: name for name, value in given.items() if len(value) >= _MIN_VALUE_LENGTH}
    for value in sorted(secrets, key=len, reverse=True):
        text = text.replace(value, f"${secrets[value]}")
    if not others:
        return text
    values = "|".join(map(re.escape, sorted(others, key=len, reverse=True)))
    return re.sub(f"({_PATH})|{values}", lambda found: found[1] or f"${others[found[0]]}", text)
