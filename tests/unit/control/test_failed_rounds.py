"""Heals and rounds that keep failing are said at once, and end within their budget."""

from ftjobs.control.round_merger import RoundMerger
from ftjobs.control.status import describe
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Round
from tests.unit.control.driver import Driver, kinds


def fail_rounds(run, count, secs=1, present=None, had_enough_groups=True):
    """Returns the first decisions that follow."""
    for _ in range(count):
        run.now += secs
        report = Round(
            **run.attempt(0),
            step=run.state.step + 1,
            committed=False,
            quorum_id=len(run.history),
            contributors=1,
            had_enough_groups=had_enough_groups,
            members=[(0, (present or run.state.replica_count) - 1)],
        )
        if decisions := run.tell(*RoundMerger().merge(run.state, report)):
            return decisions
    return []


def complain(run, group, error):
    return run.tell(ev.RoundsFailing(**run.attempt(group), rank=0, error=error))


def heal(run, group):
    return run.tell(ev.HealStarted(**run.attempt(group), step=run.state.step))


def test_status_names_the_error_until_a_step_commits():
    run = Driver().train()
    complain(run, 1, "no route")
    status = describe(run.state, runner_alive=True)
    assert (status.state, status.message) == (
        "recovering",
        "step 11 keeps failing; group 1: no route",
    )
    run.commit(0, 1)
    status = describe(run.state, runner_alive=True)
    assert (status.state, status.message) == ("training", "")


def test_many_groups_with_one_failure_add_few_records():
    run = Driver(groups=50).train()
    for group in range(50):
        complain(run, group, "closed by peer")
    assert len(run.of(ev.RoundsFailing)) == 3


def test_holders_get_the_hang_timeout_then_the_first_to_complain_restarts_and_then_the_run_ends():
    run = Driver(hang_timeout_secs=100).train()
    complain(run, 1, "no route")
    complain(run, 0, "closed by peer")
    assert fail_rounds(run, 100) == []
    (stop,) = fail_rounds(run, 1)
    assert (stop.group, stop.cause) == (1, "cannot-commit") and "no route" in stop.detail
    run.tell(*run.exits(1))
    assert fail_rounds(run, 100, present=1) == []
    ending = fail_rounds(run, 1, present=1)[0]
    assert ending.outcome == "failed" and "group 0: closed by peer" in ending.message


def test_a_few_slow_rounds_are_no_loop_and_a_commit_or_a_death_starts_the_count_again():
    run = Driver(groups=3, hang_timeout_secs=100).train()
    assert fail_rounds(run, 4, secs=1000) == []
    run.commit(0, 1, 2)
    assert fail_rounds(run, 4, secs=1000) == []
    run.crash(2)
    assert fail_rounds(run, 4, secs=1000) == []
    assert kinds(fail_rounds(run, 1, secs=1000))[0] == "run_ending"


def test_a_script_may_wait_for_a_queued_group_for_ever_but_not_for_one_too_many():
    run = Driver().train()
    assert fail_rounds(run, 100, secs=100, present=1, had_enough_groups=False) == []
    assert kinds(fail_rounds(run, 100, secs=100, had_enough_groups=False))[0] == "run_ending"


def test_a_run_that_never_trained_ends_within_seconds():
    run = Driver().start()
    assert fail_rounds(run, 10) == []
    assert kinds(fail_rounds(run, 1))[0] == "run_ending"


def test_a_group_that_cannot_heal_is_restarted_and_then_given_up():
    run = Driver(max_restarts_without_progress=2).train()
    run.crash(1)
    for _ in range(2):
        assert not run.of(ev.GroupAbandoned)
        run.after(10)
        assert [heal(run, 1) for _ in range(3)] == [[], [], []]
        complain(run, 1, "refused")
        run.commit(0)
        assert kinds(heal(run, 1)) == ["attempt_stopping"]
        run.tell(*run.exits(1))
    assert "3 heals in a row led to no commit: refused" in run.state.groups[1].abandoned
    assert run.state.ending is None


def test_heals_that_other_groups_deaths_cut_short_do_not_count():
    run = Driver(groups=3, max_restarts_without_progress=100).train()
    run.crash(1)
    for _ in range(3):
        assert [heal(run, 1) for _ in range(3)] == [[], [], []]
        run.crash(2)
        run.after(60)


def test_a_healed_group_whose_rounds_fail_goes_before_any_holder():
    run = Driver().train()
    run.crash(1)
    heal(run, 1)
    (stop,) = fail_rounds(run, 5)
    assert (stop.group, stop.cause) == (1, "cannot-commit")
