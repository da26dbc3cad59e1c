"""Scenarios that must hold on every platform."""

import itertools
import json
import re

from ftjobs.model import events as ev
from tests.harness import wait_for


def test_a_detached_run_is_punished_scaled_adopted_and_stopped(site):
    run = site.train("--detach", "--verify", "--replica-count=2")
    assert run.exit_code() == 0
    run.wait_training(steps=12)
    jobs = [group.job_id for group in run.status().groups]
    assert len(site.jobs_of(run)) >= 4  # the runner, the lighthouse and two groups

    run.punish("kill_one", "--group=0")
    run.wait_rejoined(group=0, attempt=1)
    after = [group.job_id for group in run.status().groups]
    assert after[0] != jobs[0] and after[1] == jobs[1]
    assert run.restarts() == [1, 0]

    site.cli("scale", run.id, "--replica-count=3")
    run.wait_rejoined(group=2, attempt=0)
    assert len(run.events(ev.HealStarted, group=2)) == 1
    heals = len(run.events(ev.HealStarted))
    run.wait_steps(10)
    assert len(run.events(ev.HealStarted)) == heals

    run.punish("kill_one", "--fault=runner")
    run.wait_event(ev.RunnerStarted, generation=2)
    run.wait_training()
    assert run.restarts() == [1, 0, 0]
    steps = [event.step for event in run.events(ev.StepCommitted)]
    assert steps == list(range(1, len(steps) + 1))
    run.assert_equal_weights()

    site.cli("scale", run.id, "--replica-count=2")
    run.wait(lambda: len(run.status().groups) == 2, "the third group's job to go")
    run.wait_training()
    status = json.loads(site.cli("status", "--json").stdout)
    assert (status["run_id"], status["state"], status["runner_alive"]) == (run.id, "training", True)
    assert run.id in site.cli("list").stdout
    assert "[group 1 attempt 0 rank 0] commit " in site.cli("logs", "--group=1").stdout

    run.stop()
    assert run.status().state == "stopped"
    wait_for(lambda: not site.jobs_of(run), lambda: f"left behind: {site.jobs_of(run)}")
    report = run.report()
    assert report["verdict"]["result"] == "pass", report["verdict"]
    assert [(i["fault"], i["recovered"]) for i in report["incidents"]] == [
        ("cancel", True),
        ("runner", True),
    ]


def test_a_finished_run_exits_0_and_relaunches_nothing(site):
    run = site.train("--min-replicas=2", "--", "--steps=20", "--crash-at=10")
    assert run.exit_code() == 0
    assert run.status().state == "succeeded"
    assert "ValueError: the planted crash" in run.output()
    # With min_replicas 2 the survivor waits for the restart, which happens in place.
    assert run.restarts() == [0, 1]
    # The lighthouse may have become a guest, if its own job was slow to start.
    assert [len(run.events(ev.LaunchRequested, group=group)) for group in (0, 1)] == [1, 1]
    assert [run.commits(group)[-1].step for group in (0, 1)] == [20, 20]
    assert {str(each.members) for each in run.events(ev.StepCommitted)} == {"None", "[(0, 1)]"}
    run.assert_equal_weights()
    wait_for(lambda: not site.jobs_of(run), lambda: f"left behind: {site.jobs_of(run)}")


# Each fault, its flags, and a pattern for why the runner stops the attempt. None: it must not.
# A pause counts as a healthy gap and would lengthen the hang timeout, so the deadlock comes first.
FAULTS = [
    ("deadlock", [], "hung: rank 0 was silent"),
    ("sigkill", [], "crashed: rank 0 was killed by SIGKILL"),
    ("sigterm", [], "crashed: rank 0 was killed by SIGTERM"),
    ("segfault", [], "crashed: rank 0 was killed by SIGSEGV"),
    ("exception", [], "crashed: rank 0 exited with code 1"),
    ("oom", [], "crashed: rank 0 exited with code 1"),
    ("pause", ["--fault-secs=1.5"], None),
    ("slow", ["--fault-secs=1"], None),
    ("collective-error", [], None),
    ("abort-comms", [], None),
    ("partition", ["--fault-secs=2"], None),
    ("preempt", [], "terminated: the agent on .* was told to leave"),
    ("kill-node", [], "agent-died: the agent (on .* died|was killed)|job-failed: "),
    ("freeze-node", [], "node-lost: the agent on .* fell silent"),
]
# The others never leave a worker or its relay, so they are the same on every platform.
ON_CLUSTERS = ("sigkill", "pause", "preempt", "kill-node", "freeze-node")
LAST_WORDS = {
    "segfault": "Fatal Python error: Segmentation fault",
    "exception": "RuntimeError: fault injected by ftjobs",
    "oom": "can't allocate memory",
    "deadlock": "in _deadlock",
}


def test_every_fault_happens_and_is_recovered_from(site):
    run = site.train("--verify", "--set=recovery.hang_timeout_secs=3", "--", "--step-secs=0.1")
    run.wait_training(steps=12)
    faults = [fault for fault in FAULTS if site.scheduler == "local" or fault[0] in ON_CLUSTERS]
    for number, (kind, flags, why) in enumerate(faults):
        attempt = run.restarts()[1]
        run.punish("kill_one", "--group=1", f"--fault={kind}", *flags)
        if why:
            stop = run.wait_event(ev.AttemptStopping, group=1, attempt=attempt)
            assert re.match(why, f"{stop.cause}: {stop.detail}"), kind
            run.wait_rejoined(group=1, attempt=attempt + 1)
            if kind in LAST_WORDS:
                assert LAST_WORDS[kind] in "\n".join(run.lines(1, attempt))
        else:
            survived = run.wait_event(ev.FaultSurvived, fault=number)
            run.wait_training()
            assert run.restarts()[1] == attempt, kind
            _assert_felt(run, kind, run.events(ev.FaultInjected)[number].at, survived.at)

    run.punish("kill_one", "--fault=lighthouse")
    run.wait_event(ev.ServiceReady, group=ev.LIGHTHOUSE, attempt=1)
    run.wait_training()
    assert run.events(ev.StepCommitted)[-1].quorum_id >> 32 == 2
    missed = run.punish("kill_one", "--fault=kill-comms-process", code=1)
    assert "only the Baby process groups" in missed.stdout

    assert run.restarts() == [0, sum(why is not None for _, _, why in faults)]
    run.assert_equal_weights()
    run.stop()
    report = run.report()
    assert report["verdict"]["result"] == "pass", report["verdict"]
    recovered = {kind for kind, figures in report["faults"].items() if figures["recovered"]}
    assert recovered == {kind for kind, _, _ in faults} | {"lighthouse"}
    assert [fault["fault"] for fault in report["undelivered_faults"]] == ["kill-comms-process"]


def _assert_felt(run, kind, start, end):
    during = [event for event in run.events(ev.StepCommitted) if event.at >= start]
    own = [commit.at for commit in run.commits(1) if start - 1 <= commit.at <= end + 1]
    longest_gap = max(later - earlier for earlier, later in itertools.pairwise(own))
    if kind in ("collective-error", "abort-comms"):
        assert [event for event in run.events(ev.StepFailed) if start <= event.at <= end], kind
        assert during and all(event.members in (None, [(0, 1)]) for event in during), kind
    elif kind == "partition":
        assert any(event.members == [(0, 0)] for event in during)
    else:
        assert longest_gap >= {"pause": 1.4, "slow": 0.29}[kind]
