"""Whose fault it is when gradients are not finite."""

from ftjobs.model import events as ev
from tests.unit.control.driver import Driver


def poison(run, *groups, **fields):
    """One failed round, and the time that the policy waits for every group to report it."""
    run.rounds = getattr(run, "rounds", 0) + 1
    where = {"step": run.state.step + 1, "quorum_id": run.rounds, "rank": 0} | fields
    run.tell(*(ev.BadGradients(**run.attempt(group), **where) for group in groups))
    run.after(1)


def stopped(run):
    return [event.group for event in run.of(ev.AttemptStopping, cause="bad-gradients")]


def come_back(run, group):
    run.tell(*run.exits(group))
    run.after(5)
    if run.state.groups[group].live_attempt:
        run.offer(group)
        run.commit(0, 1, 2)


def test_a_group_is_restarted_for_the_third_time_in_a_hundred_steps():
    run = Driver(groups=3).train()
    for step in (200, 400, 410, 420):
        assert stopped(run) == []
        poison(run, 1)
        run.commit(0, 1, 2, step=step)
    poison(run, 1)
    assert stopped(run) == [1]


def test_the_ranks_of_one_group_count_once_in_a_round():
    run = Driver().train()
    for rank in range(4):
        poison(run, 1, rank=rank, quorum_id=7)
    assert [event.rank for event in run.of(ev.BadGradients)] == [0] and stopped(run) == []


def test_a_group_that_restarts_do_not_cure_leaves_the_node_of_its_bad_rank():
    run = Driver(groups=3, nodes=2).train()
    for restart in range(3):
        assert not run.of(ev.LaunchRetired), restart
        for _ in range(3):
            poison(run, 1, rank=1)
        come_back(run, 1)
    assert stopped(run) == [1, 1, 1]
    assert run.of(ev.LaunchRequested, group=1)[-1].exclude == ["host1.1"]


def test_a_batch_that_is_bad_for_everyone_restarts_nobody():
    run = Driver(groups=3).train()
    for _ in range(5):
        poison(run, 0, 1, 2)
        run.commit(0, 1, 2)
    assert stopped(run) == [] and run.state.ending is None


def test_the_model_is_blamed_when_no_group_gets_past_a_step():
    run = Driver(groups=3).train()
    for _ in range(3):
        assert run.state.ending is None
        poison(run, 0, 1, 2)
    assert run.state.ending.outcome == "failed" and stopped(run) == []
    assert "3 times in a row at step 11, so the model or its data" in run.state.ending.message


def test_the_last_holder_is_not_given_up_on_before_another_group_can_try():
    run = Driver(hang_timeout_secs=100).train()
    run.crash(0)
    for _ in range(5):
        poison(run, 1)
    assert stopped(run) == [] and run.state.ending is None
    run.offer(0)
    run.commit(0, 1)
    run.after(1)
    assert stopped(run) == [1]


def test_a_group_whose_own_weights_took_them_in_is_restarted_at_once():
    run = Driver().train()
    poison(run, 1, lasting=True)
    assert stopped(run) == [1]


def overflow(run, groups, *powers):
    for power in powers:
        poison(run, *groups, scale=2.0**power)
    run.after(1)


def test_under_a_scaler_only_a_group_that_drives_the_scale_down_alone_is_restarted():
    run = Driver(groups=3).train()
    run.after(1)
    overflow(run, [0, 1, 2], *range(30, 10, -1))
    overflow(run, [1], 10, 9, 8, *[9] * 20)
    assert stopped(run) == []
    overflow(run, [1], *range(7, 1, -1))
    assert stopped(run) == [1] and not run.state.ending


def test_a_run_fails_if_no_scale_is_low_enough_for_any_group():
    run = Driver().train()
    overflow(run, [0, 1], *range(16, -18, -1))
    assert "the model or its data is at fault" in run.state.ending.message and not stopped(run)
