"""The punisher as an experiment: verdicts, reports, replays and metrics, through the Python API."""

import itertools
import json
import re
import statistics
import urllib.request

import pytest

from ftjobs import api
from ftjobs.model import events as ev
from tests.harness import WatchedRun, wait_for


@pytest.fixture
def start(local):
    def start(*args, **keys):
        keys["env"] = local.lean_env()
        run = api.start(script=local.trainer(), args=args, scheduler="local", verify=True, **keys)
        watched = WatchedRun(local, run.id)
        watched.wait_training(steps=15)
        return run, watched

    return start


def test_a_bug_in_healing_is_blamed_on_those_that_healed(start):
    """They come back in one quorum and go wrong alike, so it is two against one."""
    run, watched = start("--bug=optimizer", replica_count=3)
    with run:
        run.punish("sigkill", groups=[0, 1], burst=2)
        watched.wait(lambda: len(watched.events(ev.GroupAbandoned)) == 2, "both to be given up")
        watched.wait_steps()
    assert {each.why for each in watched.events(ev.StateDiffered)} == {"healed"}
    right = {commit.step: commit.digest for commit in watched.commits(2)}
    for group in (0, 1):
        *_, last = watched.commits(group)
        assert last.digest != right[last.step] and last.step < max(right)
    verdict = watched.report(code=4)["verdict"]
    assert verdict["result"] == "fail" and 2 not in verdict["suspects"]
    assert "momentum_buffer of default." in verdict["entry"] and not verdict["weights_agree"]


@pytest.mark.parametrize("ignored", [[], ["param_groups.*"]])
def test_an_ignored_entry_is_excused_but_its_effect_is_not(start, ignored):
    run, watched = start("--bug=stale-lr", verify_ignore=ignored)
    with run:
        run.punish("sigkill", groups=[1])
        watched.wait_event(ev.GroupAbandoned, group=1)
    verdict = watched.report(code=4)["verdict"]
    assert verdict["group"] == 1
    assert verdict["entry"].endswith(".param_groups.0.lr") == (not ignored)
    assert verdict["entries"][-1].startswith("default.model.")


def test_gradients_that_are_never_averaged_fail_the_run(local):
    run = local.train("--detach", "--", "--bug=no-average", "--steps=10")
    assert "do they start alike, and average their" in local.cli("wait", code=4).stdout
    assert run.commits(0)[1].digest != run.commits(1)[1].digest
    log = run.dir.job_log(f"{run.id}-runner")
    wait_for(lambda: "\nthe verdict is a fail" in log.read_text(), "the runner's last words")


def test_the_report_matches_the_trainer_and_its_faults_can_be_replayed(local, start):
    run, watched = start(
        "--step-secs=0.1", "--restart-delay=2", "--heal-delay=1", metrics_port=0, verify_every=2
    )
    with run:
        (hit,) = run.punish("sigkill", groups=[1])
        assert (hit.group, hit.rank, hit.missed) == (1, 0, None)
        watched.wait_rejoined(group=1, attempt=1)
        # The punisher is long gone when the pause is undone.
        watched.punish("kill_one", "--fault=pause", "--group=0", "--fault-secs=0.7")
        watched.wait_event(ev.FaultSurvived)
        watched.wait_training()
        url = re.search(r"metrics at (\S+)", watched.dir.job_log(f"{run.id}-runner").read_text())[1]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            metrics = page.read().decode()
    assert 'ftjobs_faults_injected_total{kind="sigkill"} 1.0' in metrics
    assert 'ftjobs_attempts_stopped_total{cause="crashed"} 1.0' in metrics
    assert float(re.search(r"^ftjobs_step (\S+)", metrics, re.MULTILINE)[1]) >= 15
    names = "last_commit_timestamp_seconds groups_wanted groups_holding_state rollbacks"
    for name in [*names.split(), "rounds_failed_total"]:
        assert f"\nftjobs_{name} " in metrics

    report = run.report()
    phases = report.incidents[0].phases
    started, offered, held = (
        watched.events(kind, group=1, attempt=1)[0].at
        for kind in (ev.AttemptStarted, ev.StepOffered, ev.StateHeld)
    )
    injected = watched.events(ev.FaultInjected)[0].at
    assert 2 <= phases.start == pytest.approx(offered - started, abs=0.002)
    assert report.incidents[0].total_secs == pytest.approx(held - injected, abs=0.002)
    assert phases.heal >= 1 and max(phases.detect, phases.teardown, phases.schedule) < phases.heal
    assert report.verdict.result == "pass" and {*report.versions} - {"nccl"} == {"torch", "torchft"}

    # The same figures from the trainers' own clocks.
    commits = [watched.commits(group) for group in (0, 1)]
    times = [
        min(c.at for log in commits for c in log if c.step == s) for s in range(1, report.steps + 1)
    ]
    step_secs = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
    heals = len(watched.events(ev.HealStarted))
    contributions = sum(commit.step > 1 for log in commits for commit in log) - heals
    assert report.step_secs == pytest.approx(step_secs, rel=0.1)
    assert report.goodput == pytest.approx(
        step_secs * contributions / (2 * (times[-1] - times[0])), rel=0.1
    )

    page = local.directory / "report.html"
    gate = local.cli("report", "--json", "--html", page, "--min-goodput=0.99", code=1)
    assert "minimum of 0.99" in gate.stderr and json.loads(gate.stdout)["goodput"] == report.goodput
    assert "<svg" in page.read_text()
    local.cli("report", "--min-goodput=0.01")

    again, rewatched = start("--step-secs=0.1")
    with again:
        loop = local.spawn("ftjobs", "punish", "kill_loop", "--replay", run.id)
        # Not just its delivery: a fault whose answer is lost with the runner is injected again.
        wait_for(lambda: "sigkill: group 1" in loop.log.read_text(), "the first fault's answer")
        local.kill_runner(rewatched)  # the loop outlasts it
        assert loop.wait(120) == 0
    aims = [
        [(f.kind, f.group, f.rank, f.secs) for f in each.events(ev.FaultInjected)]
        for each in (watched, rewatched)
    ]
    assert aims[0] == aims[1] == [("sigkill", 1, 0, None), ("pause", 0, 0, 0.7)]
    assert rewatched.events(ev.RunnerStarted, generation=2)
