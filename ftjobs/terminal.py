"""Text from a script or a scheduler, made safe to show."""

from __future__ import annotations

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def printable(text: str, keep: str = "\n\t") -> str:
    """Spells out whatever could move a terminal's cursor, hide text or reorder it."""
    return "".join(
        char if char.isprintable() or char in keep else ascii(char)[1:-1]
        for char in _COLOUR.sub("", text)
    )
