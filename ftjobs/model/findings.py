"""The result of one check."""

from typing import NamedTuple


class Finding(NamedTuple):
    subject: str
    # What is wrong and what to do about it, or None if all is well.
    advice: str | None = None


NOTE = "note: "


def note(text: str) -> Finding:
    """Something to know that is no failure."""
    return Finding(NOTE + text)
