"""`ftjobs check` passes right scripts, and fails each planted bug with its cause."""

import json
import shlex
from xml.etree import ElementTree

import pytest

from ftjobs.model import events as ev
from tests.harness import ROOT, SCRIPTS, WatchedRun

PLANTED = SCRIPTS / "planted.py"
LONG = pytest.mark.long


def check(site, *args, code, lean=True):
    flags = [*site.run_flags(), *(site.lean_flags() if lean else [])]
    result = site.cli("check", "--json", *flags, *args, code=None, timeout=850)
    assert result.returncode == code, result.stderr
    assert "writes its own output files" in result.stderr
    found = json.loads(result.stdout)
    assert found["passed"] == (code == 0)
    return {each["name"]: each for each in found["checks"]}


def results(rows):
    return {each["result"] for each in rows.values()}


def test_the_bundled_trainer_passes_with_the_same_bits_and_nothing_of_the_users_is_touched(local):
    own = [f"--set=checkpoint_dir={local.directory}/own", "--set=notify.command=touch told"]
    rows = check(local, *own, "--junit=junit.xml", "--", "--exact", code=0)
    assert results(rows) == {"pass"} and len(rows) == 16
    assert rows["the result, against the clean run's"]["detail"] == "the same bits"
    assert {each.name for each in local.directory.iterdir()} == {"home", "junit.xml"}
    assert not list(local.home.iterdir())
    assert len(ElementTree.parse(local.directory / "junit.xml").findall("testcase")) == 16


def test_a_short_plain_script_passes_in_several_runs(local):
    curve = r"--set=curves.loss=loss=(\S+)"
    rows = check(local, PLANTED, curve, "--replica-count=2", "--", "none", 50, code=0)
    assert results(rows) == {"pass"}
    assert rows["the result, against the clean run's"]["detail"].startswith("loss ends at")


@pytest.mark.parametrize(
    ("bug", "row", "cause", "advice"),
    [
        ("optimizer", "a kill in the forward pass", "right after a heal", "register and load"),
        ("schedule", "a kill in the forward pass", "schedule begins again", "register the"),
        ("loader", "a kill in the forward pass", "reads its first batches again", "position"),
        ("own-count", "a kill in the forward pass", "planted.py:", "manager.current_step()"),
        ("no-averaging", "it joins", "differ", "average every gradient"),
        ("no-torchft", "it joins", "makes no torchft Manager", ""),
    ],
)
def test_a_planted_bug_fails_with_its_cause(local, bug, row, cause, advice):
    rows = check(local, PLANTED, "--replica-count=2", "--junit=junit.xml", "--", bug, 30, code=1)
    (failed,) = (each for each in rows.values() if each["result"] == "fail")
    assert failed["name"].startswith(row), failed
    assert cause in failed["detail"] and advice in failed["advice"], failed
    assert WatchedRun(local, failed["run_id"]).status().ended
    assert ElementTree.parse(local.directory / "junit.xml").getroot().get("failures") == "1"
    if "kill" in row:
        assert (
            failed["repeat"] == "ftjobs punish kill_one --fault sigkill --group 0 --during forward"
        )


def test_a_job_that_cannot_start_fails_the_first_check_with_its_error(local):
    rows = check(local, "--replica-count=2", "--set=setup=[no-such-module]", code=1)
    first, *others = rows.values()
    assert first["result"] == "fail" and "no-such-module: command not found" in first["detail"]
    assert {each["result"] for each in others} == {"not checked"}


def test_each_aim_strikes_at_its_moment(local):
    flags = ["--set=recovery.pause_at_step=5"]
    run = local.start(PLANTED, *local.lean_flags(), *flags, "--min-replicas=2", "--", "none", 10**6)
    run.wait(lambda: run.status().step == 5, "the pause")
    punisher = local.spawn(
        "ftjobs", *shlex.split("punish kill_one --group 1 --at-step 30 --during commit")
    )
    run.wait(
        lambda: "no group has come to `commit` in step 30" in punisher.log.read_text(), "its wait"
    )
    assert run.status().step == 5
    local.cli("set", "recovery.pause_at_step=60")
    run.wait(lambda: run.status().step == 60, "the next pause")
    assert punisher.wait() == 0 and run.wait_event(ev.HealStarted, group=1, attempt=1).step == 30

    punisher = local.spawn("ftjobs", "punish", "kill_one", "--fault=NaN", "--at-step=65")
    run.wait(lambda: "no group has come to step 65" in punisher.log.read_text(), "its wait")
    local.cli("set", "recovery.pause_at_step=70")
    assert run.wait_event(ev.BadGradients).step == 65
    paths = run.report()["paths"]
    assert paths.items() >= {"restart": 1, "new job": 1, "bad gradients": 1, "rollback": 0}.items()
    assert "fault during commit (1)" in local.cli("report").stdout


@LONG
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "args",
    [
        ["--nproc-per-node=2", "--", "--exact"],
        [ROOT / "examples" / "train_torchft.py", "--", "--steps=100", "--step-secs=0.02"],
        ["--semi-sync-method=local_sgd"],
        ["--semi-sync-method=diloco"],
        ["--process-group=baby-gloo"],
        [SCRIPTS / "looped.py", "--", "--exact", "--scaler", "--stop-at=90"],
    ],
    ids=["hsdp", "torchft", "local-sgd", "diloco", "baby", "scaler"],
)
def test_the_other_examples_pass(local, args):
    assert "fail" not in results(check(local, *args, code=0, lean=False))


@LONG
@pytest.mark.slurm
@pytest.mark.timeout(900)
def test_a_script_with_no_end_is_checked_as_far_as_it_can_be_on_slurm(slurm):
    rows = check(slurm, PLANTED, "--max-secs=20", "--", "none", 10**9, code=0)
    skipped = [name for name, each in rows.items() if each["result"] == "not checked"]
    assert skipped == ["a kill just before the end", "the result, against the clean run's"]


@LONG
@pytest.mark.kubernetes
@pytest.mark.timeout(900)
def test_a_script_passes_on_kubernetes_and_leaves_nothing(kubernetes):
    script, curve = kubernetes.trainer().with_name(PLANTED.name), r"--set=curves.loss=loss=(\S+)"
    rows = check(kubernetes, script, curve, "--replica-count=2", "--", "none", 120, code=0)
    assert results(rows) == {"pass"} and not list(kubernetes.home.iterdir())
    assert not kubernetes.cluster.get("configmaps", "ftjobs/run")
