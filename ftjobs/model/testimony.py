"""The lines that a worker writes to its log for `ftjobs check`."""

import re
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

# It makes the workers write them.
VARIABLE = "FTJOBS_CHECK"


class Batch(NamedTuple):
    """As its forward pass begins."""

    steps_done: int
    digest: int
    # How often the script has stepped its learning-rate schedule.
    scheduled: int


class End(NamedTuple):
    """Only an exact loop has one."""

    step: int
    digest: int


Record = TypeVar("Record", Batch, End)


def as_line(record: Batch | End) -> str:
    return f"ftjobs check: {record}"


def records_in(lines: Iterable[str], kind: type[Record]) -> list[Record]:
    found = (re.match(rf"ftjobs check: {kind.__name__}\((.*)\)", line) for line in lines)
    return [kind(*map(int, re.findall(r"=(-?\d+)", each[1]))) for each in found if each]
