"""Showing text safely, whoever wrote it and wherever it goes."""

import contextlib
import re
from collections.abc import Sequence
from datetime import datetime

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_BARS = "▁▂▃▄▅▆▇█"


def printable(text: str, keep: str = "\n\t") -> str:
    """Spells out whatever could move a terminal's cursor, hide text or reorder it."""
    return "".join(
        char if char.isprintable() or char in keep else ascii(char)[1:-1]
        for char in _COLOUR.sub("", text)
    )


def last_redraw(line: str) -> str:
    """What a terminal would show of a progress bar."""
    return line.rstrip("\r").rpartition("\r")[2]


def sparkline(
    curve: Sequence[tuple[int, float | None]], scale: Sequence[float], width: int = 50
) -> str:
    """Each bar is a mean. They reach from the lowest value of `scale` to its highest."""
    values = [value for _, value in curve if value is not None]
    low, high, width = min(scale, default=0), max(scale, default=0), min(width, len(values))
    parts = (
        values[len(values) * n // width : len(values) * (n + 1) // width] for n in range(width)
    )
    heights = ((sum(part) / len(part) - low) / (high - low or 1) for part in parts)
    return "".join(_BARS[max(0, min(len(_BARS) - 1, int(h * len(_BARS))))] for h in heights)


def date_and_time(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M:%S}"


def say(line: str) -> None:
    with contextlib.suppress(OSError):  # a full disk must not stop the runner
        print(line, flush=True)
