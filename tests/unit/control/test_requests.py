"""`ftjobs restart`, `scale` and `set`, and the first quorum of `ftjobs continue`."""

import pytest

from ftjobs.control import fold, requests
from ftjobs.control.assignments import assignment_for, floor
from ftjobs.control.status import describe
from ftjobs.history.records import _EVENT, encode
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import HOLD
from ftjobs.model.client_messages import ChangeSettings, RestartGroups, ScaleRun
from ftjobs.model.errors import UsageError
from tests.unit.control.driver import Driver, kinds


def ask(run, request):
    return run.tell(requests.grant(run.state, request))


def stopped(run):
    return [event.group for event in run.of(ev.AttemptStopping, cause="restarted")]


def come_back(run, group, steps=3):
    run.tell(*run.exits(group))
    for _ in range(steps):
        run.commit(*(each.number for each in run.state.trainers() if each.attempt.running))


def give_up(run, group):
    while not run.state.groups[group].abandoned:
        if run.state.groups[group].live_attempt:
            run.crash(group)
        elif not run.after(60):
            run.connect(group)
    run.tell(ev.JobEnded(**run.launch(group), cause="abandoned"))


def snapshots(run):
    return [group.attempt.snapshot for group in run.state.trainers()]


def test_each_group_trains_on_new_code_for_a_few_steps_before_the_next_goes():
    run = Driver(groups=3).train()
    ask(run, RestartGroups(snapshot=1))
    come_back(run, 0, steps=2)
    assert stopped(run) == [0]
    with pytest.raises(UsageError, match="under way, at group 0"):
        ask(run, RestartGroups())
    run.commit(0, 1, 2)
    run.crash(2)  # it is not its turn, so it must not get code that is still on trial
    assert (stopped(run), snapshots(run)) == ([0, 1], [1, 0, 0])
    come_back(run, 1)
    come_back(run, 2)
    assert describe(run.state, True).restart.groups_left == [] and run.state.failures == 1
    ask(run, ScaleRun(replica_count=4))
    run.connect(3)
    assert snapshots(run) == [1] * 4


def test_new_code_that_fails_ends_the_restart_and_costs_the_group_no_budget():
    run = Driver(max_restarts_without_progress=0, max_restarts=0).train()
    ask(run, RestartGroups(snapshot=1))
    come_back(run, 0, steps=1)
    run.crash(0)
    assert describe(run.state, True).restart.error == "boom"
    assert (stopped(run), snapshots(run), run.of(ev.GroupAbandoned)) == ([0], [0, 0], [])


def test_a_turn_waits_until_others_hold_the_state_but_not_for_ever():
    run = Driver().train()
    ask(run, RestartGroups(groups=[0, 1]))
    come_back(run, 0, steps=2)
    run.crash(0)
    ask(run, RestartGroups(groups=[1]))
    assert stopped(run) == [0] and not run.after(1799)
    assert "too few other groups" in run.after(2)[0].error and stopped(run) == [0]


def test_a_given_up_group_is_revived_before_the_only_holder_goes():
    run = Driver().train()
    give_up(run, 1)
    with pytest.raises(UsageError, match="only group 0 holds"):
        ask(run, RestartGroups(groups=[0]))
    assert kinds(ask(run, RestartGroups())) == ["turn_began", "launch_requested"]
    assert "no job within 1800 s" in run.after(1801)[0].error and stopped(run) == []


def test_shrinking_is_refused_or_taken_back_rather_than_lose_the_state():
    run = Driver(groups=3).train()
    run.crash(0)
    assert ask(run, ScaleRun(replica_count=1)) == []
    give_up(run, 0)
    assert (run.state.replica_count, run.state.ending) == (3, None)
    with pytest.raises(UsageError, match="--group 0"):
        ask(run, ScaleRun(replica_count=1))
    ask(run, ScaleRun(replica_count=2))
    assert [event.group for event in run.of(ev.LaunchRetired, cause="scaled-down")] == [2]


def test_a_changed_setting_binds_the_policy_the_agents_and_a_resumed_runner():
    run = Driver(max_restarts=1).train()
    changes = {"recovery": {"max_restarts": None}, "notify": {"urls": ["json://hunter2"]}}
    ask(run, ChangeSettings(changes=changes))
    run.crash(0)
    run.crash(0)
    assert not run.of(ev.GroupAbandoned)
    assert assignment_for(run.state, 1, 0, 0).recovery == {"max_restarts": None}
    with pytest.raises(UsageError, match="would give up group 0"):
        ask(run, ChangeSettings(changes={"recovery": {"max_restarts": 1}}))
    stored = list(map(encode, run.history))
    assert b"hunter2" not in b"".join(stored)
    resumed = fold.replay(run.header, map(_EVENT.validate_json, stored))
    assert resumed.plan.recovery.max_restarts is None


def test_a_continued_run_lets_nobody_train_below_the_best_checkpoint():
    run = Driver()
    run.state.plan.continues = "earlier"
    run.start().offer(0, step=0)
    run.after(3600)
    assert floor(run.state) == HOLD and not run.state.ending
    run.offer(1, step=40)
    assert floor(run.state) == 40 and [group.number for group in run.state.holders()] == [1]
