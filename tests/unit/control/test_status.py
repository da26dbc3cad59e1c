"""What `status` says about a run that commits nothing."""

import pytest
from rich.console import Console

from ftjobs.cli._tables import status_table
from ftjobs.control.status import describe
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Vitals
from tests.unit.control.driver import Driver


def status(run, secs, *states, idle_secs=None):
    idle = {"attempt": 0, "rank": 0, "idle_secs": secs if idle_secs is None else idle_secs}
    vitals = [Vitals(**idle, state=s, waiting=s in ("blocked", "queueing")) for s in states]
    seen = [(run.state.groups[group].attempt, each) for group, each in enumerate(vitals)]
    return describe(run.state, True, run.now + secs, seen)


@pytest.mark.parametrize(
    ("states", "whom"),
    [
        ("blocked running", "group 1, whose rank 0 on host1.0 has been busy or stuck in the"),
        ("silent running", "group 0, whose rank 0 on host0.0 has been silent for 30 s"),
        ("running running", "the script, which is busy or stuck outside torchft in every group"),
        ("queueing queueing", "a quorum from the lighthouse at https://lighthouse:1"),
        ("blocked blocked", "an allreduce that does not finish"),
        ("", "groups that the runner cannot hear"),
    ],
)
def test_a_stalled_run_says_whom_it_waits_for(states, whom):
    run = Driver().train()
    assert status(run, 4, *states.split()).state == "training"
    stalled = status(run, 30, *states.split())
    assert (stalled.state, stalled.secs_since_commit) == ("stalled", 30)
    assert stalled.waiting_for.startswith(whom)


def test_long_steps_and_inner_steps_are_no_stall():
    run = Driver().train()
    assert status(run, 500, "running", "running", idle_secs=1).state == "training"
    for _ in range(2):
        run.after(20)
        run.tell(ev.StepCommitted(step=run.state.step + 1, quorum_id=1, contributors=2))
    assert [status(run, secs, "blocked", "running").state for secs in (50, 70)] == [
        "training",
        "stalled",
    ]


def test_a_run_with_no_lighthouse_says_so():
    run = Driver().train()
    run.crash(ev.LIGHTHOUSE)
    now = status(run, 1, "queueing", "queueing")
    assert (now.state, now.waiting_for) == ("recovering", "the lighthouse, which is down")


def test_what_a_dead_runner_left_looks_stale():
    run = Driver().train()
    assert status(run, 1).stale_secs is None
    console = Console(width=200)
    with console.capture() as shown:
        console.print(status_table(describe(run.state, False, run.now + 7200)))
    assert "STALE; 2:00:00 ago it was training" in shown.get()
    assert shown.get().count("was training") == 3


def test_a_change_of_pace_does_not_revalue_the_goodput_so_far():
    run = Driver().train()
    for secs, steps in ((1, 400), (400, 1), (3, 100)):
        for _ in range(steps):
            run.now += secs
            step, quorum_id = run.state.step + 1, run.state.quorum_id
            run.tell(ev.StepCommitted(step=step, quorum_id=quorum_id, contributors=2))
    status = describe(run.state, True)
    assert status.step_secs == 3 and status.goodput == pytest.approx(700 / 1100, abs=0.05)
