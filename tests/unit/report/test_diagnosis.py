"""Who is to blame: suspects, stragglers, hosts, and the comparison with another run."""

import pytest

from ftjobs.model import events as ev
from ftjobs.report.curves import compare
from ftjobs.report.text import render_text
from tests.unit.report.histories import History, steady, with_loss

MOMENTUM, WEIGHT = "default.optim.state.0.exp_avg", "default.model.0.weight"


def differ(history, entry, *sides, equal_weights=0):
    splits = [ev.Split(entries=[entry], sides=[[(g, g) for g in side] for side in sides])]
    fields = {"diverged": {entry: sides[-1][0]}, "splits": splits, "equal_weights": equal_weights}
    history.train(1).add(ev.StateCompared, step=history.step, rank=0, groups=4, entries=9, **fields)
    return history.report().verdict


@pytest.mark.parametrize(
    ("healed", "sides", "suspects", "words"),
    [
        ([0, 1], ([0, 1], [2, 3]), [0, 1], "they had healed"),
        ([0, 1, 2], ([0, 1, 2], [3]), [0, 1, 2], "they had healed"),
        ([3], ([0, 1, 2], [3]), [3], "it had healed"),
        ([], ([0], [1, 2, 3]), [0], "differs on group 0 "),
        ([], ([0, 1], [2, 3]), [], "nothing tells which side is wrong"),
    ],
)
def test_the_verdict_suspects_those_that_healed(healed, sides, suspects, words):
    history = steady(4).inject("pause", 0, 0.5).train(1).answer(ev.FaultSurvived)
    for group in healed:
        history.kill_and_recover(group)
    verdict = differ(history, WEIGHT, *sides)
    assert (verdict.result, verdict.suspects) == ("fail", suspects) and words in verdict.reason
    assert verdict.group == next(iter(suspects), None)


def test_the_verdict_lists_entries_in_order_and_says_whether_the_weights_agree():
    history = steady(4).kill_and_recover(3)
    first = differ(history, MOMENTUM, [0, 1, 2], [3], equal_weights=2)
    assert first.weights_agree is True and "the weights still agree" in first.reason
    then = differ(history, WEIGHT, [0, 1, 2], [3])
    assert (then.entries, then.weights_agree) == ([MOMENTUM, WEIGHT], False)
    assert "the weights differ from step 24" in then.reason
    assert differ(steady(4).kill_and_recover(3), "default.3", [0], [3]).weights_agree is None


def test_state_that_is_not_finite_fails_the_verdict_until_a_rollback_discards_it():
    history = steady().attempt(ev.StateNotFinite, 0, step=21, rank=0, entries=[WEIGHT])
    assert history.report().verdict.reason.startswith(f"the state is not finite: {WEIGHT}")
    assert history.roll_back(10).train(3).compare().report().verdict.result == "pass"


def test_a_straggler_lowers_goodput_even_if_it_sets_the_pace_for_most_of_the_run():
    history = steady().train(10, 3)
    history.attempt(ev.Straggling, 1, rank=0, slowdown=3, excess_secs=2, since_secs=30)
    report = history.train(90, 3).report()
    assert (report.step_secs, report.goodput) == (1, pytest.approx(120 / 320))
    assert [(each.group, each.secs, each.cost_secs) for each in report.stragglers] == [
        (1, 300, 200)
    ]
    assert "was 3.0 times slower than its peers for 300.0 s" in render_text(report)


@pytest.mark.parametrize(("steps_between", "confidence"), [(12, "high"), (3, "medium"), (1, "low")])
def test_goodput_says_how_sure_it_is_when_kills_come_often(steps_between, confidence):
    history = History().boot()
    if confidence == "high":
        history.train(steps_between)
    for _ in range(8):
        history.inject("sigkill", 1).crash(1).train(steps_between).restart(1, heal=2)
    report = history.report()
    assert (report.step_secs, report.goodput_confidence) == (1, confidence)
    assert 0.4 < report.goodput < 0.8
    assert (f"{confidence} confidence" in render_text(report)) == (confidence != "high")


def test_each_failure_has_its_own_error_and_counts_against_its_host():
    history = steady(3)
    for group in range(3):
        history.launch(ev.AgentConnected, group, node=0, host=f"gpu-{group}")
    for error in ("OSError: the disk", "RuntimeError: the GPU"):
        failure = {"detail": "rank 0 exited with code 1", "rank": 0}
        history.attempt(ev.WorkerFailed, 2, 1, node=0, log_tail=f"{error}\nbye", **failure)
        history.stop(2, "crashed", **failure).start(2)
    report = history.rejoin(2).kill_and_recover(1).report()
    incident = report.incidents[0]
    assert (incident.host, incident.rank, incident.error) == ("gpu-2", 0, "OSError: the disk")
    assert incident.setbacks[0].error == "RuntimeError: the GPU"
    assert [(each.host, each.troubles, each.injected) for each in report.hosts] == [
        ("gpu-2", {"crashed": 2}, 0),
        ("gpu-1", {}, 1),
    ]
    text = render_text(report)
    assert "rank 0 on gpu-2: RuntimeError: the GPU" in text and "gpu-2  group 2  2 crashed" in text


def test_an_injected_spike_or_slowdown_is_not_held_against_its_host():
    history = steady().launch(ev.AgentConnected, 1, node=0, host="gpu-1")
    history.inject("slow", 1).train(10, 3)
    history.attempt(ev.Straggling, 1, rank=0, slowdown=3, excess_secs=2, since_secs=35)
    history.answer(ev.FaultSurvived).attempt(ev.StragglingEnded, 1)
    history.inject("spike", 1).train(1).answer(ev.FaultSurvived)
    for steps in (2, 20):
        history.train(steps).attempt(ev.GradientSpiked, 1, step=history.step, rank=0, ratio=1e4)
    (host,) = history.report().hosts
    assert (host.troubles, host.injected) == ({"spike": 1}, 2)


def test_the_participants_fall_to_nothing_while_nobody_commits():
    history = steady().inject("pause", 1).train(1, 10).answer(ev.FaultSurvived).train(2)
    assert history.report().timeline.commits[20:23] == [(25, 21, 2), (26, 21, 0), (35, 22, 2)]


def test_a_curve_forgets_the_steps_that_a_rollback_discarded():
    history = with_loss(steady(), [5, 4, 3]).roll_back(22)
    assert with_loss(history, [None]).report().curves == {"loss": [(22, 5), (23, None)]}


def test_two_runs_are_compared_at_the_end_of_the_steps_that_they_share():
    report = with_loss(steady().kill_and_recover(1), [9] * 70 + [3] * 8 + [1] * 50).report()
    report.against = compare(report, with_loss(steady(), [9] * 68 + [2] * 11).report())
    gap = report.against.gaps["loss"]
    assert (gap.first_step, gap.last_step, gap.against_mean) == (90, 100, 2)
    assert gap.mean == pytest.approx((3 * 9 + 8 * 3) / 11)
    rows = [" ".join(line.split()) for line in render_text(report).splitlines()]
    assert {"incidents 1 0", "loss, steps 90 to 100 4.6364 2 +131.8%"} <= set(rows)


def test_the_same_exception_on_every_host_blames_none():
    history, failure = steady(2), {"detail": "rank 0 exited with code 1", "rank": 0}
    for group in (0, 1):
        history.launch(ev.AgentConnected, group, node=0, host=f"gpu-{group}")
    for group in (0, 0, 1):
        history.attempt(ev.WorkerFailed, group, 1, node=0, log_tail="KeyError: 'x'", **failure)
        history.stop(group, "crashed", **failure).start(group)
        if group == 0:
            assert history.report().hosts[0].troubles
    history.launch(ev.LaunchRetired, 0, cause="bad-node", avoid_host="gpu-0")
    assert not history.report().hosts and not history.report().suspect_hosts


def test_under_the_loop_a_step_counts_whole_whoever_shares_it():
    history = steady(2).attempt(ev.HooksInstalled, 0, hooks=["loop"], versions={})
    history.crash(1).train(10, 2).restart(1).train(10)
    report = history.report()
    secs = report.timeline.commits[-1][0] - report.timeline.commits[0][0]
    assert report.goodput == pytest.approx((report.steps - 1) / secs, abs=1e-4)
