"""Scripts that count their own steps, read the number of groups, or lack torchft."""

import pytest

from ftjobs.control import requests
from ftjobs.control.status import describe
from ftjobs.model import events as ev
from ftjobs.model.client_messages import ScaleRun
from ftjobs.model.errors import UsageError
from tests.unit.control.driver import Driver, kinds


def counts(run, group, step, signature=1):
    where = signature and "train.py:7"
    return run.tell(
        ev.OwnCountSeen(**run.attempt(group), step=step, where=where, signature=signature)
    )


@pytest.mark.parametrize(("signature", "fails"), [(1, True), (2, False), (None, False)])
def test_the_run_stops_only_if_every_holder_has_surely_begun_its_loop_again(signature, fails):
    run = Driver().train()
    counts(run, 0, step=0)
    assert not counts(run, 1, step=5, signature=signature)
    run.crash(0)
    assert bool(run.state.ending) == fails
    assert not fails or run.state.ending.outcome == "failed"


@pytest.mark.parametrize("signature", [1, None])
def test_no_step_begins_after_the_end_of_the_only_group_with_a_true_count(signature):
    run = Driver().train()
    counts(run, 0, step=0)
    counts(run, 1, step=5, signature=signature)
    assert not run.state.is_paused
    run.tell(ev.EndReached(**run.attempt(0), step=10))
    assert run.state.is_paused
    run.tell(ev.EndReached(**run.attempt(1), step=10))
    assert not run.state.is_paused


@pytest.mark.parametrize(("groups", "outcome"), [(1, "succeeded"), (2, "failed")])
def test_a_script_that_ends_without_a_manager_succeeds_only_in_one_group(groups, outcome):
    run = Driver(groups=groups).start()
    for group in range(groups):
        run.tell(*run.exits(group, completed=True))
    assert run.state.ending.outcome == outcome


def test_a_script_without_torchft_is_not_scaled():
    run = Driver(groups=1).start()
    run.tell(ev.NoTorchftSeen(**run.attempt(0)))
    with pytest.raises(UsageError, match="does not use torchft"):
        requests.grant(run.state, ScaleRun(replica_count=2))


def test_scaling_restarts_only_a_script_that_uses_the_count_and_tries_that_once():
    run = Driver().train()
    assert "restart_requested" not in kinds(run.tell(ev.Scaled(replica_count=3)))
    run.tell(ev.GroupCountUsed(**run.attempt(0)))
    assert run.of(ev.RestartRequested)[0].groups == [0, 1]
    run.tell(ev.TurnEnded(group=0, error="it crashed"))
    assert len(run.of(ev.RestartRequested)) == 1
    assert "group 1 still has 2 as the number of groups" in describe(run.state, True).warnings
