import json
import subprocess
import sys

import pytest

from ftjobs.history.records import encode, read_history
from ftjobs.model import events as ev
from ftjobs.model.errors import UsageError
from ftjobs.report.build import build_report
from ftjobs.report.incidents import percentiles
from ftjobs.report.thresholds import missed
from tests.unit.report.histories import VERSIONS, History, eventful, steady


def one_kill():
    """Commits at 5..25 s by two groups, at 28..30 s by one, and at 31..35 s by two."""
    history = steady().inject("sigkill", 1, 0.5).crash(1, 0.5).start(1)
    return history.train(1, 2).train(2).rejoin(1).train(4)


def scaled_up():
    """A third group is asked for at 25 s, and contributes from 30 s to 35 s."""
    history = steady().add(ev.Scaled, replica_count=3).request(2).start(2)
    return history.train(4).rejoin(2).train(5)


def scaled_down():
    return steady().add(ev.Scaled, replica_count=1).stop(1, "scaled-down").train(10)


def rolled_back(step):
    """Both groups die at 25 s, and commit again at 30, 31 and 32 s."""
    history = steady().crash(0).crash(1).start(0, 4).start(1).roll_back(step)
    history.members = {0, 1}
    history.train(1)
    for group in (0, 1):
        history.attempt(ev.StateHeld, group, step=history.step)
    return history.train(2)


def with_missing_steps():
    history = steady()
    history.step += 9
    return history.train(1, 10)


@pytest.mark.parametrize(
    ("history", "goodput", "steps", "lost", "stall"),
    [
        (steady(), 1, 21, 0, 0),
        (one_kill(), (20 * 2 + 3 * 1 + 5 * 2) / (2 * 30), 29, 0, 2),
        (scaled_up(), (24 * 2 + 6 * 3) / (2 * 20 + 3 * 10), 31, 0, 0),
        (scaled_down(), 1, 31, 0, 0),
        (rolled_back(15), 17 * 2 / (2 * 27), 18, 6, 4),
        (rolled_back(0), 2 * 2 / (2 * 27), 3, 21, 4),
        (with_missing_steps(), 1, 31, 0, 0),
        (steady().train(1, 11), 21 / 31, 22, 0, 0),
        (steady().train(10, 0.5), 30 / 25, 31, 0, 0),
    ],
    ids=[
        "steady",
        "one kill",
        "scaled up",
        "scaled down",
        "rollback",
        "rollback to zero",
        "missing steps",
        "a slow step is no stall",
        "not clamped",
    ],
)
def test_figures(history, goodput, steps, lost, stall):
    report = history.report()
    assert report.goodput == pytest.approx(goodput, abs=1e-6)
    assert (report.steps, report.steps_lost, report.stall_secs) == (steps, lost, stall)
    assert (report.step_secs, report.startup_secs) == (1, 5)


@pytest.mark.parametrize(("gaps", "step_secs"), [(0, None), (2, None), (3, 2)])
def test_the_step_time_needs_three_samples(gaps, step_secs):
    report = History().boot().train(gaps, 2).report()
    assert report.step_secs == step_secs
    assert (report.goodput is None) == (step_secs is None)


def test_the_step_time_ignores_incidents_and_small_quorums():
    history = steady().inject("slow", 0).train(50, 3).answer(ev.FaultSurvived)
    assert history.report().step_secs == 1
    history.members = {0}
    assert history.train(50, 0.5).report().step_secs == 1


def test_a_round_that_some_group_committed_counts_as_committed():
    history = steady()
    history.add(ev.StepFailed, step=21, quorum_id=1)
    for quorum_id in (1, 1, 2, 3):
        history.add(ev.StepFailed, step=22, quorum_id=quorum_id)
    history.quorum_id = 4
    assert history.train(1).report().step_efficiency == 22 / 25


def test_a_run_that_has_only_been_created():
    report = History().report()
    assert (report.outcome, report.goodput, report.step_efficiency) == (None, None, None)
    assert (report.steps, report.startup_secs, report.verdict.result) == (0, None, "unknown")


def test_groups_that_fail_together_stall_the_run_once():
    report = rolled_back(15).report()
    assert [(i.stall_secs, i.steps_lost) for i in report.incidents] == [(4, 0), (4, 6)]
    assert report.stall_secs == 4


def test_percentiles_are_by_nearest_rank():
    spread = percentiles([None, *range(200, 0, -1)])
    assert spread.model_dump() == {"p50": 100, "p90": 180, "p99": 198, "max": 200}


def test_figures_per_kind_of_fault():
    history = steady()
    for start in (1, 3, 2):
        history.inject("sigkill", 1).crash(1).restart(1, start=start).train(2)
    history.inject("sigkill", 1, delivered=False).answer(ev.FaultMissed, reason="gone")
    figures = history.inject("sigkill", 1).crash(1).report().faults["sigkill"]
    assert (figures.injected, figures.delivered, figures.recovered) == (5, 4, 3)
    assert (figures.total_secs.p50, figures.total_secs.max, figures.stall_secs.p50) == (3, 4, 2)


def test_the_public_json_keys_of_a_stored_history(tmp_path):
    history = eventful()
    path = tmp_path / "history.jsonl"
    path.write_bytes(b"".join(map(encode, [history.header, *history.events])))
    report = json.loads(build_report(*read_history(path)).model_dump_json())

    def keys(mapping):
        return " ".join(mapping)

    assert keys(report) == (
        "run_id name scheduler replica_count nodes outcome outcome_message outcome_log_tail "
        "verdict goodput goodput_confidence goodput_evidence step_efficiency steps steps_lost "
        "step_secs startup_secs duration_secs stall_secs incidents heals left_behind left_early "
        "stragglers spikes pauses hosts suspect_hosts spares curves against faults "
        "undelivered_faults paths versions hooks warnings"
    )
    incident = report["incidents"][2]
    assert keys(incident) == (
        "at_secs cause detail fault log_tail host rank error number group planned recovered "
        "unfinished stall_secs total_secs phases steps_lost setbacks time step restarted"
    )
    assert keys(incident["phases"]) == "detect teardown schedule start join heal"
    assert keys(incident["setbacks"][0]) == "at_secs cause detail fault log_tail host rank error"
    assert (
        keys(report["verdict"])
        == "result reason step group entry suspects entries weights_agree left_out"
    )
    assert keys(report["faults"]["pause"]) == "injected delivered recovered stall_secs total_secs"
    assert keys(report["undelivered_faults"][0]) == "at_secs group fault reason"
    assert (report["versions"], report["hooks"]) == (VERSIONS, ["abort", "phases"])


def test_mixed_versions_are_all_named():
    history = steady().attempt(ev.HooksInstalled, 1, hooks=[], versions={"torch": "2.14.1"})
    assert history.report().versions["torch"] == "2.13.0, 2.14.1"


def test_an_absurd_step_is_refused_with_a_message():
    with pytest.raises(UsageError, match="damaged"):
        steady().add(ev.StepCommitted, step=10**30, quorum_id=1, contributors=2).report()


def test_only_the_page_imports_the_plotting_library():
    code = (
        "import sys, ftjobs.report.build, ftjobs.report.text, ftjobs.report.thresholds\n"
        "assert not {'matplotlib', 'jinja2', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("history", "limits", "words"),
    [
        (one_kill(), {}, []),
        (one_kill(), {"min_goodput": 0.88, "min_step_efficiency": 1}, []),
        (one_kill(), {"max_stall_secs": 2, "max_recovery_secs": 5.5}, []),
        (steady(), {"max_stall_secs": 0, "max_recovery_secs": 0}, []),
        (one_kill(), {"min_goodput": 0.9}, ["Goodput is 0.883333, below the minimum of 0.9"]),
        (
            one_kill(),
            {"max_stall_secs": 0, "max_recovery_secs": 5},
            ["stall of incident 1 (group 1) is 2 s", "recovery of incident 1 (group 1) is 5.5 s"],
        ),
        (one_kill(), {"max_stall_secs": float("nan")}, ["above"]),
        (History(), {"min_goodput": 0, "min_step_efficiency": 0}, ["unknown", "unknown"]),
        (
            steady().crash(1).train(3),
            {"max_stall_secs": 99, "max_recovery_secs": 99},
            ["is unfinished", "is unfinished"],
        ),
        (steady().crash(1).end("failed"), {"max_recovery_secs": 99}, ["not recovered"]),
        (History().boot().kill_and_recover(1), {"max_stall_secs": 99}, ["no such figure"]),
    ],
)
def test_thresholds(history, limits, words):
    sentences = missed(history.report(), **limits)
    assert len(sentences) == len(words)
    for sentence, expected in zip(sentences, words, strict=True):
        assert expected in sentence
