"""A training loop whose steps have the same samples, whatever fails. See docs/loop.md."""

from ftjobs.loop._loop import Loop
from ftjobs.loop._ranks import init
from ftjobs.loop._step import Step

__all__ = ["Loop", "Step", "init"]
