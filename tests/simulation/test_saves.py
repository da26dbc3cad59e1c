"""Stories that random episodes rarely tell. Each is run again without the code that it needs."""

import pytest

from ftjobs.control.policy import stopping
from ftjobs.history.run_dir import RunDir
from ftjobs.history.saved_states import SavedStates
from ftjobs.model import events as ev
from tests.simulation.checkers import Violation
from tests.simulation.scheduler import HEAD
from tests.simulation.world import LOGIN


def stop(start):
    world, _ = start(saves=True)
    world.stop()
    world.state_checkers.stopped()


def make_an_island(world, faults):
    """Group 0 and the lighthouse reach only each other, and the runner gives both up."""
    inside = {world.team(group).hosts[0] for group in (0, ev.LIGHTHOUSE)}
    for host in inside:
        world.checkers.hurt(host, 600)
        for other in {LOGIN, HEAD, *world.scheduler.hosts} - inside:
            faults.cut(host, other, 600)
    island = world.team(0)
    world.wait_training()
    return island


def island_that_reads_the_disk(start):
    world, faults = start(saves=True, groups=4, most_groups=4, hosts=10)
    world.wait(60)
    island = make_an_island(world, faults)
    world.wait(100)
    assert island.alive and island.step < world.checkers.step - 20


def island_that_does_not(start):
    world, faults = start(saves=True, groups=4, most_groups=4, hosts=10)
    world.wait(60)
    world.enter_context(pytest.MonkeyPatch.context()).setattr(RunDir, "latest_lighthouse", _none)
    world.state_checkers.island_steps_allowed = 10**6
    island = make_an_island(world, faults)
    faults.upset_scheduler("drained", 200)  # meanwhile the island gets far ahead
    for group in range(4):
        faults.kill_agent(world.team(group))
    world.wait_training()
    assert island.alive and world.recorded(ev.RollbackEnded)


def _none(*_):
    return 0


@pytest.mark.parametrize(
    ("story", "needed", "invariant"),
    [
        (stop, (stopping, "savers", lambda state: []), "a stop loses no step"),
        (island_that_reads_the_disk, (RunDir, "latest_lighthouse", _none), "within two steps"),
        (island_that_does_not, (SavedStates, "_dead_ends", lambda _: []), "own model is loaded"),
    ],
)
@pytest.mark.parametrize("is_whole", [True, False])
def test_a_story(start, monkeypatch, story, needed, invariant, is_whole):
    if is_whole:
        story(start)
        return
    monkeypatch.setattr(*needed)
    with pytest.raises(Violation, match=invariant):
        story(start)
