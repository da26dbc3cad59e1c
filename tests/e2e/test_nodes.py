"""Spare nodes and health checks, with real jobs."""

import json

import pytest

from ftjobs.model import events as ev
from tests.clusters.slurm_site import NODES
from tests.e2e.test_slurm import CONTROL_APART, WHOLE_NODES, job_fields
from tests.harness import NO_TIMEOUT, wait_for
from tests.scripts.nvml_stand_in import Gpus

ONE_SPARE = "--set=spare_nodes=1"


def health_check(command):
    return f"--set=health_check={command}"


def ready_spare(run):
    def find():
        return next((spare for spare in run.status().spares if spare.state == "ready"), None)

    return run.wait(find, "a spare to be ready")


def test_spares_replace_a_dead_node_and_an_unfit_one_and_end_with_the_run(site):
    token_there, token = site.shared("fails-once")
    check = health_check(f"! rm {token_there} 2>/dev/null || {{ echo fan 3 is stuck; false; }}")
    run = site.train("--nodes=2", ONE_SPARE, check, "--detach", "--verify", "--", NO_TIMEOUT)
    run.wait_training()
    spare, jobs = ready_spare(run), [group.job_id for group in run.status().groups]
    assert "1 of 1 spares ready" in site.cli("status").stdout

    # The first node has the relay and the store.
    run.punish("kill_one", "--fault=kill-node", "--group=1", "--node=0")
    run.wait_rejoined(group=1, attempt=1)
    assert run.status().groups[1].hosts[0] == spare.host
    assert ready_spare(run).spare == 1
    shown = json.loads(site.cli("status", "--json").stdout)["spares"]
    assert [(each["state"], each["group"]) for each in shown] == [("in use", 1), ("ready", None)]

    run.punish("kill_one", "--fault=runner")
    run.wait_event(ev.RunnerStarted, generation=2)
    ready_spare(run)
    token.touch()
    run.punish("kill_one", "--fault=sigkill", "--group=0")
    run.wait_rejoined(group=0, attempt=1)
    assert run.restarts() == [1, 1] and [g.job_id for g in run.status().groups] == jobs

    run.stop()
    wait_for(lambda: not site.jobs_of(run), lambda: f"left behind: {site.jobs_of(run)}")
    run.assert_equal_weights(rank=1)
    report = run.report()
    assert report["verdict"]["result"] == "pass" and report["steps_lost"] == 0
    assert [swap["group"] for swap in report["spares"]["swaps"]] == [1, 0]
    why = "health_check exited with code 1: fan 3 is stuck"
    assert why in report["incidents"][-1]["setbacks"][0]["detail"]
    assert site.cli("report", run.id).stdout.rstrip().endswith(f"unfit: {why}")
    assert [host["count"] for host in report["suspect_hosts"]] == [1]


@pytest.mark.slurm
def test_a_group_keeps_its_nodes_on_a_full_cluster(slurm):
    flags = ["--nodes=2", ONE_SPARE, WHOLE_NODES, CONTROL_APART, "--verify"]
    run = slurm.train(*flags, "--", NO_TIMEOUT)
    run.wait_training()
    spare, before = ready_spare(run), run.status().groups
    stranger = ["sbatch", "--parsable", "--gres=gpu:8", "--output=/dev/null", "--wrap=sleep 1000"]
    others = [slurm.execute(*stranger).stdout.strip() for _ in range(NODES - 5)]
    try:
        run.wait(lambda: set(slurm.cluster.queue("%T")) == {"RUNNING"}, "a full cluster")
        slurm.cluster.power_off(before[1].hosts[1])
        run.wait_rejoined(group=1, attempt=1)
        assert run.status().groups[1].hosts == [before[1].hosts[0], spare.host]

        # This one runs the job's srun, and there is no spare for it.
        slurm.cluster.power_off(before[0].hosts[0])
        run.wait(lambda: "waits for a spare" in run.status().groups[0].detail, "the wait")
        for group in before:
            run.wait(
                lambda job=group.job_id: job_fields(slurm, job)["NumNodes"] == "1",
                "Slurm to give the node up",
            )
        slurm.execute("scancel", others[0])
        run.wait_rejoined(group=0, attempt=1)
    finally:
        slurm.execute("scancel", *others)
    after = run.status().groups
    assert after[0].hosts[1] == before[0].hosts[1] and run.restarts() == [1, 1]
    assert [group.job_id for group in after] == [group.job_id for group in before]
    run.stop()
    report = run.report()
    assert {each["host"] for each in report["suspect_hosts"]} == {
        before[1].hosts[1],
        before[0].hosts[0],
    }
    assert [swap["waited_secs"] > 0 for swap in report["spares"]["swaps"]] == [False, True]


@pytest.mark.slurm
def test_a_node_that_is_given_up_goes_back_to_slurm(slurm):
    sleep = ["--no-python", "sh", "--", "-c", "echo up; exec sleep 1000"]
    run = slurm.start("--replica-count=1", "--nodes=3", ONE_SPARE, WHOLE_NODES, *sleep)
    run.wait(lambda: len(run.lines()) == 3 and ready_spare(run), "three ranks")
    before = run.status().groups[0]
    for attempt, node in enumerate([0, 2], 1):
        ready_spare(run)
        run.punish("kill_one", "--fault=kill-node", "--group=0", f"--node={node}")
        run.wait(lambda attempt=attempt: len(run.lines(attempt=attempt)) == 3, "the restart")
    # The first node has the batch script, and must stay.
    run.wait(lambda: job_fields(slurm, before.job_id)["NumNodes"] == "2", "the job to shrink")
    run.punish("kill_one", "--fault=sigkill", "--group=0", "--rank=1")
    run.wait(lambda: len(run.lines(attempt=3)) == 3, "the node that stayed to work on")
    assert run.status().groups[0].hosts[1] == before.hosts[1] and run.restarts() == [3]
    assert not list(slurm.directory.glob("slurm_job*"))


def test_a_spare_takes_on_its_groups_variables_and_gpus(local):
    gpus = Gpus(local.directory, {}, {}, {}).install_at(local)
    show = "echo $SHARD $CUDA_VISIBLE_DEVICES; exec sleep 1000"
    run = local.start("--no-python", "sh", ONE_SPARE, "--env=SHARD={replica_id}", "--", "-c", show)
    run.wait(lambda: len(run.lines()) == 2 and ready_spare(run), "both groups")
    run.punish("kill_one", "--fault=cancel", "--group=1")
    run.wait(lambda: run.lines(1, attempt=1) == ["1 1"], "the spare to be group 1")
    assert run.events(ev.SpareTaken, group=1)

    # Now the group's only job is the spare's.
    ready_spare(run)
    gpus.set({}, {"uncorrected": 1}, {})
    run.punish("kill_one", "--fault=sigkill", "--group=1")
    dropped = run.wait_event(ev.NodeDropped, cause="unfit")
    assert dropped.detail.endswith("GPU 1 has had 1 uncorrected memory error(s)")
    gpus.set({}, {}, {})
    run.wait(lambda: run.lines(1, attempt=2) == ["1 1"], "another node")


def test_a_check_that_fails_everywhere_costs_no_job(local):
    program = ["--replica-count=1", "--no-python", "true"]
    run = local.start("--nodes=4", health_check("dcgmi-typo diag"), *program)
    assert run.exit_code() == 0
    assert not run.events(ev.LaunchRetired, cause="unfit")
    assert run.output().count(": warning: health_check fails on every node") == 1
    report = run.report()
    assert "dcgmi-typo: command not found" in report["warnings"][0] and not report["suspect_hosts"]
