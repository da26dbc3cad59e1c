"""Showing text safely, whoever wrote it and wherever it goes."""

import contextlib
import re
from datetime import datetime

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def printable(text: str, keep: str = "\n\t") -> str:
    """Spells out whatever could move a terminal's cursor, hide text or reorder it."""
    return "".join(
        char if char.isprintable() or char in keep else ascii(char)[1:-1]
        for char in _COLOUR.sub("", text)
    )


def date_and_time(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M:%S}"


def say(line: str) -> None:
    with contextlib.suppress(OSError):  # a full disk must not stop the runner
        print(line, flush=True)
