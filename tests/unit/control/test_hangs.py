import pytest

from ftjobs.control.hangs import HangWatchdog
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Vitals
from tests.unit.control.driver import Driver


def first_hang(run, states, secs):
    """Every group stays in its state from now on."""
    watchdog = HangWatchdog()
    for elapsed in range(secs):
        vitals = [
            (
                run.state.groups[group].attempt,
                Vitals(
                    attempt=0,
                    rank=0,
                    idle_secs=elapsed,
                    state=state,
                    waiting=state in ("blocked", "queueing"),
                ),
            )
            for group, state in enumerate(states)
        ]
        if hang := watchdog.check(run.state, vitals, run.now + elapsed):
            return hang.event.group, elapsed, hang.spared
    return None


@pytest.mark.parametrize(
    ("states", "hang"),
    [
        (["blocked", "running"], (1, 11, False)),
        (["running", "queueing"], (0, 11, False)),
        (["running", "silent"], (1, 11, False)),
        (["running", "running"], None),  # a checkpoint or an evaluation on every group
        (["blocked", "queueing"], None),  # a slow heal
        (["silent"], (0, 11, True)),
    ],
)
def test_who_is_blamed(states, hang):
    run = Driver(groups=len(states), hang_timeout_secs=10).train()
    assert first_hang(run, states, 100) == hang


def test_a_group_that_is_stuck_in_a_collective_while_training_goes_on_is_blamed():
    run = Driver(hang_timeout_secs=10).train()
    run.commit(0)
    assert first_hang(run, ["blocked", "blocked"], 100) == (1, 11, False)


def test_long_healthy_gaps_lengthen_the_allowance():
    run = Driver(hang_timeout_secs=10).train()
    run.after(20)
    run.tell(ev.StepCommitted(step=11, quorum_id=run.state.quorum_id, contributors=2))
    assert first_hang(run, ["blocked", "running"], 100) == (1, 61, False)


def test_a_start_up_has_its_own_timeout():
    run = Driver(hang_timeout_secs=10, startup_timeout_secs=30).start()
    run.offer(0)
    assert first_hang(run, ["queueing", "running"], 100) == (1, 31, False)


def test_one_group_may_never_use_torchft_but_one_that_has_must_start_in_time():
    run = Driver(groups=1, startup_timeout_secs=30).start()
    assert first_hang(run, ["running"], 100) is None
    run.tell(ev.HooksInstalled(**run.attempt(0), hooks=[], versions={}))
    assert first_hang(run, ["running"], 100) == (0, 31, False)
