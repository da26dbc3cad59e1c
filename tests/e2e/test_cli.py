"""Commands that start nothing."""

import json
import re
import shutil
import sys

import pytest

from tests.harness import ROOT, STORED_RUN
from tests.unit.jobs.test_torchtitan import checkout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "there is no file missing.py"),
        (["-m", "missing"], "there is no module missing"),
        (["--no-python", "missing"], "missing is not an executable program"),
        (["--replica-count=0"], "replica_count: should be greater than or equal to 1"),
        (
            ["--set=recovery.asist=false"],
            "--set: recovery.asist: unknown key; did you mean assist?",
        ),
        (["--env=hunter2"], "--env: expected NAME=VALUE"),
        (["--process-group=nccl", "--env=CUDA_VISIBLE_DEVICES="], "nccl needs a GPU"),
        (["--enable-semi-sync=False", "--semi-sync-method=diloco"], "enable_semi_sync is off"),
        (["--set=network.interface=nope0"], "has no interface nope0"),
        (["--set=notify.urls=[nope://hunter2]"], "notify.urls.0: Apprise does not understand"),
        (["--set=checkpoint_dir=/dev/null/x"], "checkpoint_dir: cannot create /dev/null/x"),
        ([__file__, "--set=snapshot=true"], "so it would not be frozen"),
    ],
)
def test_a_bad_request_exits_2_before_anything_starts(local, arguments, message):
    refusal = local.cli("run", "--scheduler=local", *arguments, code=2).stderr
    assert message in refusal and "hunter2" not in refusal
    assert not local.home.exists()


def test_a_dry_run_shows_every_job_and_no_value_of_a_variable(local):
    shown = local.cli(
        "run", "--scheduler=local", "--dry-run", "--detach", "--env=KEY=hunter2"
    ).stdout
    assert re.findall(r"-m (ftjobs\.\w+) \S+(?: --group=(\S+))?", shown) == [
        ("ftjobs.runner", ""),
        *(("ftjobs.agent", group) for group in ("-1", "0", "1")),
    ]
    assert "KEY" in shown and "hunter2" not in shown and not local.home.exists()


def test_a_torchtitan_checkout_is_recognised(local):
    checkout(local.directory, "0.2.2")
    flags = [
        f"--workspace-dir={local.directory}",
        "--nproc-per-node=8",
        "--semi-sync-method=diloco",
    ]
    dry_run = [sys.executable, ROOT / "runner.py", "--scheduler=local", "--dry-run", *flags]
    shown = local.execute(*dry_run).stdout
    assert "python -m ftjobs.worker.adapter.titan.v0_2" in shown and "diloco" in shown
    (local.directory / "assets" / "version.txt").write_text("9.9")
    assert "version 9.9" in local.execute(*dry_run, code=2).stderr


@pytest.fixture
def with_stored_run(local):
    shutil.copytree(STORED_RUN, local.home / STORED_RUN.name)
    return local


def imported_by(site, *arguments):
    trace = site.execute(sys.executable, "-X", "importtime", "-m", "ftjobs", *arguments).stderr
    return set(re.findall(r"\| +(\w+)[\w.]*$", trace, re.MULTILINE))


def test_help_imports_nothing_heavy_and_no_command_imports_torch(with_stored_run):
    assert not imported_by(with_stored_run, "--help") & {"pydantic", "grpc", "rich", "torchx"}
    for command in (
        ["list"],
        ["status"],
        ["logs"],
        ["report"],
        ["stop"],
        ["run", "--dry-run", "--scheduler=local"],
    ):
        modules = imported_by(with_stored_run, *command)
        assert "pydantic" in modules and not modules & {"torch", "torchft", "kubernetes"}, command


def test_the_shell_completes_run_ids(with_stored_run):
    asking = {
        "_FTJOBS_COMPLETE": "bash_complete",
        "COMP_WORDS": "ftjobs status de",
        "COMP_CWORD": "2",
    }
    completed = with_stored_run.cli(env=with_stored_run.env | asking).stdout
    assert completed == f"plain,{STORED_RUN.name}\n"


def test_simulate_learns_from_a_run_or_from_given_phases(with_stored_run):
    common = [
        "simulate",
        "--json",
        "--mtbf-secs=600",
        "--duration-secs=30000",
        "--replica-count=64",
    ]
    learnt = json.loads(with_stored_run.cli(*common).stdout)
    given = json.loads(with_stored_run.cli(*common, "--step-secs=1", "--phase=stall=60").stdout)
    assert learnt["goodput"] > 0.99 > 0.93 > given["goodput"] > 0.85
    assert learnt["restart_from_checkpoint_goodput"] < 0.8
    # Each failure wastes a step, which is a tenth of this MTBF.
    slow = json.loads(with_stored_run.cli(*common, "--step-secs=60").stdout)
    assert slow["goodput"] == pytest.approx(given["goodput"], abs=0.01)
    assert "expected NAME=SECS" in with_stored_run.cli(*common, "--phase=nap=1", code=2).stderr


def test_an_ended_run_cannot_be_punished_changed_or_resumed(with_stored_run):
    for command in (
        ["punish", "kill_one"],
        ["scale", "--replica-count=2"],
        ["resume"],
        ["restart"],
        ["set", "notify=null"],
    ):
        assert "is over: it has succeeded" in with_stored_run.cli(*command, code=2).stderr


def test_a_run_of_the_first_release_can_be_awaited_read_and_removed(with_stored_run):
    assert "verdict: pass" in with_stored_run.cli("wait").stdout
    assert "succeeded: " in with_stored_run.cli("logs", "--runner", "--tail=1").stdout
    assert with_stored_run.cli("logs", "--timestamps").stdout.startswith("(time not recorded) [")
    for arguments in ([], ["demo", "--older-than-days=1"], ["demo", "missing"]):
        with_stored_run.cli("rm", *arguments, code=2)
    assert not with_stored_run.cli("rm", "--older-than-days=100000").stdout
    with_stored_run.cli("rm", "demo")
    assert not list(with_stored_run.home.iterdir())
