"""Which saves of the state are never to be loaded."""

from typing import NamedTuple


class DeadEnd(NamedTuple):
    """This attempt's saves from `step` on are another model.

    The run committed that step without it, or its state differed `until` a heal brought that step.
    """

    group: int
    attempt: int
    step: int
    until: int | None = None
