import contextlib

import pytest

from tests.simulation.faults import Faults
from tests.simulation.world import Site, World


@pytest.fixture
def start():
    """Starts a run at a site, and returns once it trains."""
    with contextlib.ExitStack() as stack:

        def start(**site):
            world = stack.enter_context(World(Site(**site)))
            world.wait_training()
            world.wait(10)
            return world, Faults(world)

        yield start
