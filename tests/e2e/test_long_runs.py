"""Living with a job for weeks: continuing it, restarting it, changing it, and being told."""

import http.server
import json
import re
import shutil
import sys
import threading
import time
from datetime import datetime

import psutil
import pytest
import yaml

from ftjobs import api
from ftjobs.model import events as ev
from ftjobs.model.config import Notify
from ftjobs.model.notifications import Notification
from ftjobs.network.notifications import deliver
from tests.harness import NO_SAVES, TRAINER, wait_for

HALF_SAVED = "VERSION = ("


class Workspace:
    """The test trainer, with a module of its own that says which version runs."""

    def __init__(self, site):
        self.path = site.directory / "my $work"
        (self.path / "src").mkdir(parents=True)
        says = (
            'import os, part; print("version", part.VERSION, os.environ.get("SAYS"), os.getcwd())'
        )
        (self.path / "train.py").write_text(f"{says}\n{TRAINER.read_text()}")
        shutil.copy(TRAINER.with_name("sitecustomize.py"), self.path / "src")
        self.save("VERSION = 1")
        self.flags = [
            "train.py",
            f"--workspace-dir={self.path}",
            "--env=PYTHONPATH=src",
        ]

    def save(self, text):
        (self.path / "src" / "part.py").write_text(text)
        shutil.rmtree(self.path / "src" / "__pycache__", ignore_errors=True)


def versions(run, group):
    return [line.split()[1] for line in run.lines(group) if line.startswith("version ")]


def notifications(file):
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def test_a_run_is_fixed_changed_stopped_continued_and_removed(site):
    work, (told_there, told) = Workspace(site), site.shared("told")
    (work.path / "site.sh").write_text('test $# = 0 && export SAYS="$SAYS_TOO-$(echo set-up)"')
    flags = [
        *work.flags,
        *(
            "--detach",
            "--verify",
            "--set=snapshot=true",
            "--env=SHARD={replica_id}/{replica_count}",
        ),
        "--set=setup=['export SAYS_TOO=a', '. ./site.sh']",
        *("--", "--checkpoint-every=5"),
    ]
    (work.path / "train.py").write_text(
        'import os; print("shard", os.environ["SHARD"])\n' + (work.path / "train.py").read_text()
    )
    run = site.start(*flags)
    run.wait_training(steps=6)
    cwd = f"/mnt/ftjobs/{run.id}/code/0" if site.scheduler == "kubernetes" else work.path
    assert {"shard 1/2", f"version 1 a-set-up {cwd}"} <= set(run.lines(1))

    work.save(HALF_SAVED)
    site.cli("restart", "--group=1")
    assert versions(run, 1) == ["1", "1"]
    refusal = site.cli("restart", "--new-code", code=1).stderr
    assert "stopped at group 0" in refusal and "SyntaxError" in refusal
    run.wait_rejoined(group=0, attempt=2)
    assert (versions(run, 0), run.restarts()) == (["1", "1"], [2, 1])
    work.save("VERSION = 2")
    site.cli("restart", "--new-code")
    assert [versions(run, group)[-1] for group in (0, 1)] == ["2", "2"]
    steps = [event.step for event in run.events(ev.StepCommitted)]
    assert steps == list(range(1, len(steps) + 1)) and not run.events(ev.RollbackStarted)
    # The lighthouse may have become a guest, if its own job was slow to start.
    assert [len(run.events(ev.LaunchRequested, group=group)) for group in (0, 1)] == [1, 1]

    site.cli("set", "recovery.hang_timeout_secs=900", f"notify.command=cat >> {told_there}")
    tail = site.cli("logs", "--group=1", "--tail=2", "--timestamps").stdout.splitlines()
    assert len(tail) == 2 and " [group 1 attempt 2 rank 0] " in tail[0]
    assert 0 <= time.time() - datetime.fromisoformat(tail[0][:19]).timestamp() < 600
    assert "has not ended" in site.cli("rm", run.id, code=2).stderr
    waiting = site.spawn("ftjobs", "wait")
    run.stop()
    assert waiting.wait() == 0
    assert [each["outcome"] for each in wait_for(lambda: notifications(told), "word")] == [
        "stopped"
    ]
    story = site.cli("logs", "--runner").stdout
    assert "set recovery.hang_timeout_secs=900.0, notify.command\n" in story
    report = run.report()
    assert report["verdict"]["result"] == "pass" and all(i["planned"] for i in report["incidents"])

    work.save("VERSION = 3")
    again = site.cli("run", *site.run_flags(), "--dry-run", *flags).stderr
    assert f"`ftjobs continue {run.id}`" in again
    second = site.watch(site.spawn("ftjobs", "continue", "--detach", "--min-replicas=2"))
    second.wait_training()
    assert "the workspace differs" in second.output() and versions(second, 0) == ["2"]
    assert second.events(ev.StepCommitted)[0].step == run.status().step + 1
    header = second.events(ev.RunCreated)[0]
    assert (header.min_replicas, header.recovery.hang_timeout_secs) == (2, 900)
    assert f"{second.id} is live" in site.cli("continue", run.id, code=2).stderr
    second.stop()
    wait_for(lambda: len(notifications(told)) == 2, "word of the second end")
    assert second.report()["steps_lost"] == 0

    assert second.id in site.cli("rm", run.id, "--checkpoints", code=2).stderr
    assert "kept the checkpoints" in site.cli("rm", "--older-than-days=0").stdout
    assert json.loads(site.cli("list", "--json").stdout) == []
    runs = site.cluster.claim if site.scheduler == "kubernetes" else site.home
    assert [path.name for path in (runs / run.id).iterdir()] == ["checkpoints"]
    assert [path.name for path in (runs / second.id).iterdir()] == ["state"]


def test_an_edit_reaches_no_group_until_a_restart_with_new_code(local):
    work = Workspace(local)
    script = work.path / "train.py"
    run = local.start(*work.flags, NO_SAVES, "--set=recovery.preload=[part]")
    # The run has been announced, and no worker has started yet.
    work.save("VERSION = 2")
    script.write_text(script.read_text().replace("part.VERSION", "-part.VERSION"))
    run.wait_training()
    run.punish("kill_one", "--group=1", "--fault=sigkill")
    run.wait_rejoined(group=1, attempt=1)
    assert (versions(run, 0), versions(run, 1)) == (["1"], ["1", "1"])

    work.save(HALF_SAVED)
    assert "SyntaxError" in local.cli("restart", "--new-code", code=1).stderr
    run.wait_rejoined(group=0, attempt=2)
    assert versions(run, 0) == ["1", "1"]
    work.save("VERSION = 2")
    local.cli("restart", "--new-code", "--group=0")
    assert run.status().warnings == ["group 1 still runs older code than the others"]
    assert (versions(run, 0), versions(run, 1)) == (["1", "1", "-2"], ["1", "1"])
    run.stop()
    run.exit_code()
    local.cli("rm", run.id, "--checkpoints")
    assert not run.dir.path.exists()


@pytest.fixture
def webhook():
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(500 if "broken" in self.path else 200)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"json://127.0.0.1:{server.server_port}", posts
        server.shutdown()


def test_a_notice_too_long_for_its_receiver_arrives_in_parts(webhook):
    url, posts = webhook
    error = "".join(f"line {number} of the traceback\n" for number in range(2000))
    long = Notification(event="ended", run_id="run", name="run", message="failed", error=error)
    assert deliver(Notify(urls=[url]), long, None) == []
    assert max(len(post["message"]) for post in posts) <= 32768  # Apprise's limit for this kind
    assert sum(post["message"].count("traceback") for post in posts) == 2000


def test_a_group_that_cannot_start_is_told_of_and_revived(local, webhook):
    work, (url, posts) = Workspace(local), webhook
    setting = work.path / "setting.txt"
    setting.write_text("1")
    work.save("VERSION = eval(open('setting.txt').read())")
    run = local.start(*work.flags, NO_SAVES, f"--set=notify.urls=['{url}/hunter2']")
    run.wait_training()
    titles = [" ".join(p.info["cmdline"]).strip() for p in local.own_processes()]
    assert f"ftjobs {run.id} group 1 rank 0: train.py" in titles

    local.cli("set", run.id, "recovery.max_restarts_without_progress=1")
    setting.write_text("(")
    run.punish("kill_one", "--group=0", "--fault=sigkill")
    run.wait_event(ev.GroupAbandoned, group=0)
    (post,) = wait_for(lambda: posts, "a notification")
    assert post["title"] == f"ftjobs {run.id}: given-up" and "SyntaxError" in post["message"]
    assert "lose its state" in local.cli("scale", "--replica-count=1", code=2).stderr
    assert "only group 1 holds" in local.cli("restart", "--group=1", code=2).stderr

    setting.write_text("2")
    handle = api.Run(run.id)
    handle.restart([0])
    assert versions(run, 0) == ["1", "2"]
    loop = local.spawn(
        "ftjobs", "punish", "kill_loop", "--group=1", "--fault=slow", "--mtbf-secs=1"
    )
    run.wait_event(ev.FaultInjected, group=1)
    handle.scale(1)
    run.wait(lambda: "no group that can be hit" in loop.log.read_text(), "the punisher to wait")
    run.wait_training()
    assert not handle.status().warnings and not run.events(ev.RollbackStarted)

    handle.set(notify={"urls": [f"{url}/broken/hunter2"]})
    run.punish("kill_all", "--fault=sigkill")
    assert run.exit_code() == 1 == local.cli("wait", code=None).returncode
    told = {post["title"].split()[-1] for post in posts[1:]}
    assert told == {"rollback", "failed", "verdict"} and len(posts) == 4
    assert "notify.urls.0 was not reached" in run.output() and loop.wait() == 0
    assert "hunter2" not in run.output() + run.dir.history.read_text()


def test_a_stall_and_a_failed_verdict_are_told_past_a_receiver_that_hangs(local):
    told, release = local.directory / "told", local.directory / "release"
    command = f"cat >> told; while [ ! -e {release} ]; do sleep 0.1; done"
    run = local.train(
        *("--verify", "--min-replicas=2", f"--set=notify.command={command}"),
        *("--", "--bug=optimizer", "--restart-delay=7"),
    )
    run.wait_training(steps=12)
    local.cli("set", "recovery.hang_timeout_secs=2")
    run.punish("kill_one", "--group=1", "--fault=sigkill")
    run.wait(lambda: len(notifications(told)) >= 2, "two notifications")
    stall, differs, *_ = notifications(told)
    assert stall["event"] == "stall" and "1 more group(s)" in stall["message"]
    assert differs["event"] == "differs" and "right after a heal" in differs["message"]
    release.touch()
    assert run.exit_code() == 4 == local.cli("wait", code=None).returncode
    last_words = {each["event"]: each["message"] for each in notifications(told)}
    assert last_words.keys() == {"stall", "differs", "verdict", "given-up", "ended"}
    assert "differs again after each of 2 heals" in last_words["verdict"]


def test_a_run_is_never_continued_from_step_0(local):
    checkpoints = local.directory / "some" / "where"
    run = local.train(NO_SAVES, "--set=checkpoint_dir=some/where", "--", "--steps=3")
    assert run.exit_code() == 0 and checkpoints.is_dir()
    assert f"no checkpoint in {checkpoints}" in local.cli("continue", code=2).stderr
    (checkpoints / "weights-only.pt").touch()
    second = api.start(continues=api.Run(run.id), recovery={"allow_restart_from_zero": True})
    status = second.wait()
    assert (status.state, status.step) == ("failed", 0) and "came back at step 0" in status.message
    assert api.remove(api.Run(run.id), second, checkpoints=True) == [checkpoints]
    assert (checkpoints / "weights-only.pt").exists() and not list(local.home.iterdir())


def test_a_job_that_dies_on_one_node_at_its_start_says_why(site):
    there, _ = site.shared(f"first-{site.directory.name}")
    # Only the first node of the group to get here goes on.
    only_one = f'[[ "${{ftjobs_command[*]}}" = *group=-1* ]] || mkdir {there} || no-such-module'
    run = site.train(
        *("--replica-count=1", "--nodes=2", f"--set=setup=[{json.dumps(only_one)}]"),
        "--set=recovery.max_restarts_without_progress=0",
    )
    assert run.exit_code() == 1
    for shown in (run.output(), site.cli("status").stdout):
        assert re.search("no-such-module: command not found; line 1 of setup failed", shown)


def test_stopping_a_run_during_its_setup_leaves_no_process(local):
    run = local.train("--detach", "--set=setup=['sleep 1000']")
    wait_for(lambda: [p for p in local.own_processes() if p.name() == "sleep"], "the setup")
    supervisor = psutil.Process(run.dir.runner_record().pid).parent()
    supervisor.kill()
    run.stop()
    wait_for(lambda: not local.own_processes(), "its processes to go")


@pytest.mark.slurm
def test_a_site_with_modules_a_container_and_its_own_log_names(slurm):
    wrapper = slurm.directory / "in-container"
    wrapper.write_text(f'#!/bin/bash\nPATH=/nothing WRAPPED=yes exec {sys.executable} "$@"\n')
    wrapper.chmod(0o755)
    script = slurm.directory / "show.py"
    script.write_text("import os; print(os.environ['WRAPPED'], os.environ['LOADED'])")
    job = {
        "script": "show.py",
        "replica_count": 1,
        "python": "./in-container",
        "setup": ["module load 'cuda $12'"],
        "slurm": {"sbatch": {"output": "out/%x-%j.log"}},
        "notify": {"command": "cat >> told"},
    }
    (slurm.directory / "job.yaml").write_text(yaml.safe_dump(job))
    with_modules = 'module() { export LOADED=$2; }; export -f module; exec ftjobs "$@"'

    def ftjobs(*args, **options):
        return slurm.execute("bash", "-c", with_modules, "-", *args, "--config=job.yaml", **options)

    assert "line 1 of setup failed" in slurm.cli("doctor", "--config=job.yaml", code=1).stdout
    assert (
        "a compute node can send a test notification"
        in ftjobs("doctor", "--set=python=null").stdout
    )
    senders = {each["message"].split()[-1] for each in notifications(slurm.directory / "told")}
    assert senders == {"slhead", "sln1"}
    ftjobs("run", "--detach")
    slurm.cli("wait")
    assert "] yes cuda $12\n" in slurm.cli("logs").stdout
    assert len(list(slurm.directory.glob("out/show-*-g0-0-*.log"))) == 1


def test_the_console_has_one_line_for_each_incident_and_the_scripts_own_error(local):
    run = local.train("--replica-count=3", "--", "--crash-at=8")
    run.wait_rejoined(group=1, attempt=1)
    for attempt, fault in enumerate(("exception", "cancel"), 1):
        run.punish("kill_one", "--group=0", f"--fault={fault}")
        run.wait_rejoined(group=0, attempt=attempt)
    run.punish("kill_one", "--group=0", "--fault=collective-error")
    run.wait_event(ev.FaultSurvived)
    run.stop()
    run.exit_code()
    routine = r"\[group \d\] (commit|failed|pid|joining)|\S+ (step \d|no commit)|.* saved step|    "
    after_the_start = run.output().partition("[group 0] commit 3 ")[2].splitlines()[1:]
    shown = [line.partition(" ")[2] for line in after_the_start if not re.match(routine, line)]
    assert [line.partition(" at step ")[0] for line in shown] == [
        *("group 1: rank 0 exited with code 1", "group 1: back"),
        *("fault injected: exception in group 0", "group 0: back"),
        *("fault injected: cancel in group 0", "group 0: back"),
        "fault injected: collective-error in group 0",
        "stopping",
        "stopped by request",
        shown[-1].partition(" at step ")[0],
    ]
    assert shown[-1].startswith("pass: ")
    assert run.output().count("Traceback") == 1 and "ValueError: the planted crash" in run.output()
    assert sum("Traceback" in line for line in run.lines(0)) >= 2
