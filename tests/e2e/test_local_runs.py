"""Budgets, lighthouses and neighbours, on one machine."""

import contextlib
import os
import pty
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from ftjobs.model import events as ev
from tests.harness import PATIENCE_SECS, ROOT, wait_for


def test_with_no_restarts_one_group_finishes_alone_and_says_so(local):
    run = local.train("--max-restarts=0", "--", "--steps=30", "--crash-at=10")
    assert run.exit_code() == 0
    assert "finished at step 30 on 1 of 2 groups; group 1 was given up" in run.output()
    assert [group.state for group in run.status().groups] == ["completed", "abandoned"]


def test_with_no_restarts_and_two_needed_the_run_fails(local):
    run = local.train("--max-restarts=0", "--min-replicas=2", "--", "--crash-at=10")
    assert run.exit_code() == 1
    assert run.status().step == 10
    assert "ValueError: the planted crash\nError: group 1" in run.output()


def test_the_entry_scripts_find_each_other_and_leave_another_run_alone(local):
    other = local.start(
        "--no-python", "sleep", "--name=sft_llama", "--replica-count=1", "--", "1000"
    )
    other.wait_event(ev.ServiceReady, group=0)
    run = local.watch(local.spawn(sys.executable, ROOT / "runner.py", "--replica-count=2"))
    run.wait_training()
    assert "scheduler: local, because no Slurm controller answers" in run.output()

    punisher = [sys.executable, ROOT / "punisher.py"]
    ambiguous = local.execute(*punisher, "kill_one", code=2).stderr
    assert run.id in ambiguous and other.id in ambiguous
    run.punish("kill_one", "--fault=sigkill", "--protect=1")
    run.wait_rejoined(group=0, attempt=1)
    assert other.restarts() == [0] and other.status().groups[0].state == "starting"
    local.cli("stop", "sft_llama")
    assert other.exit_code() == 0

    # Back to back, so each strike comes while the last victim is still down.
    loop = ["kill_loop", "--mtbf-secs=0.01", "--num-failures=4", "--fault=sigkill", "--seed=3"]
    said = local.execute(*punisher, *loop).stdout
    assert "waiting: that would take the last group that holds the state" in said
    assert "done: 4 fault(s) delivered" in said
    run.wait(lambda: sum(run.restarts()) == 5, "the last victim's restart")
    run.wait_training()
    assert [event.step for event in run.events(ev.StepCommitted)].count(1) == 1

    endless = local.spawn(*punisher, "kill_loop", "--mtbf-secs=300", "--distribution=fixed")
    follower = local.spawn("ftjobs", "logs", "--follow", "--group=1")
    wait_for(lambda: "punishing" in endless.log.read_text(), "the loop to start")
    wait_for(lambda: " loss " in follower.log.read_text(), "the log to be followed")
    local.cli("stop")
    assert (run.exit_code(), endless.wait(60), follower.wait(60)) == (0, 0, 0)


def test_a_killed_runner_is_resumed_and_a_second_one_is_refused(local):
    run = local.train("--", "--crash-at=10")
    run.wait_rejoined(group=1, attempt=1)
    # With min_replicas 1, the other group did not need it.
    assert run.restarts() == [0, 1]
    assert "already has a live runner" in local.cli("resume", code=2).stderr
    assert "--detach" in run.punish("kill_one", "--fault=runner", code=2).stderr

    run.process.kill()
    run.process.wait()
    last_recorded = run.status().step
    wait_for(lambda: run.commits(0)[-1].step > last_recorded + 10, "training with no runner")
    assert "no runner answers" in local.cli("status").stdout
    run.punish("kill_one", code=3)

    resumed = local.spawn("ftjobs", "resume")
    run.wait(lambda: run.status().step > last_recorded + 20, "the backlog")
    assert run.restarts() == [0, 1] and len(run.events(ev.LaunchRequested)) == 3
    logged = {commit.step: commit.at for commit in run.commits(0)}
    recorded = {event.step: event.at for event in run.events(ev.StepCommitted)}
    assert list(recorded) == list(range(1, len(recorded) + 1))
    assert recorded[last_recorded + 5] < run.events(ev.RunnerStarted)[1].at
    assert recorded[last_recorded + 5] == pytest.approx(logged[last_recorded + 5], abs=1.5)

    resumed.kill()
    resumed.wait()
    run.stop()
    assert run.status().state == "stopped" and not local.own_processes()


def test_a_fault_waits_for_a_detached_runner_that_is_slow_to_answer(local):
    run = local.train("--detach", "--replica-count=1")
    run.wait_training(steps=1)
    runner = psutil.Process(run.dir.runner_record().pid)
    runner.suspend()
    try:
        punisher = local.spawn("ftjobs", "punish", "kill_one", "--fault=slow")
        assert "waiting: the runner is down" in wait_for(punisher.log.read_text, "its first line")
    finally:
        runner.resume()
    assert punisher.wait() == 0 and len(run.events(ev.FaultInjected)) == 1


def test_a_lighthouse_component_serves_group_components_and_keeps_them_out_of_a_run(local):
    torchx = ("torchx", "run", "-s", "local_cwd")
    lighthouse = local.spawn(*torchx, "ftjobs.lighthouse", "--port=0", "--min_replicas=2")
    url = wait_for(lambda: re.search(r"listens at (\S+)", lighthouse.log.read_text()), "its URL")[1]
    local.env["TORCHFT_LIGHTHOUSE"] = url
    local.env |= local.lean_env()

    def start_group(number, *args):
        by_file = f"{ROOT}/components/__init__.py:replica_group"
        flags = ["--script", local.trainer(), f"--replica_id={number}", "--replica_count=2"]
        return local.spawn(*torchx, by_file, *flags, "--", "--steps=10", *args)

    groups = [start_group(0), start_group(1)]
    assert [group.wait(PATIENCE_SECS) for group in groups] == [0, 0]
    assert len({re.search(r"commit 10 (\w+)", group.log.read_text())[1] for group in groups}) == 1

    # The lighthouse wants two, so the run gets each of its quorums together with the stranger.
    stranger = start_group(1, "--timeout-secs=1")
    run = local.train("--replica-count=1", "--", "--steps=2")
    assert run.exit_code() == 0 and "a group that is not this run's" in run.output()
    assert [step.contributors for step in run.events(ev.StepCommitted)] == [1, 1]
    assert "commit" not in re.findall(r"(commit) \d", stranger.log.read_text())
    assert not run.events(ev.LaunchRequested, group=ev.LIGHTHOUSE)
    for job in (stranger, lighthouse):
        job.send_signal(signal.SIGTERM)


def test_torchx_runs_the_train_component_and_still_its_own(local):
    echo = local.execute("torchx", "run", "-s", "local_cwd", "utils.echo", "--msg", "still here")
    assert "still here" in echo.stdout + echo.stderr
    train = local.spawn(
        *("torchx", "run", "-s", "local_cwd", "ftjobs.train", "--replica_count=1"),
        *("--", "--steps=3", "--step-secs=0"),
    )
    run = local.watch(train)
    assert run.exit_code() == 0
    assert (run.status().state, run.status().step) == ("succeeded", 3)


def test_an_unreachable_lighthouse_is_named_before_anything_starts(local):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        assert (
            f"no lighthouse answers at {url}"
            in local.cli("run", "--lighthouse", url, code=3).stderr
        )
    assert not local.home.exists()


def test_a_terminal_gets_a_live_table(local):
    ours, theirs = pty.openpty()
    command = ["ftjobs", "run", "--scheduler=local", "--replica-count=1", "--no-python", "true"]
    env = {**local.env, "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, env=env, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        screen = b""
        with contextlib.suppress(OSError):  # how a terminal says that it has no writer
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert process.returncode == 0
    assert b"RESTARTS" in screen and b"\x1b[2K" in screen and b"the script finished" in screen
