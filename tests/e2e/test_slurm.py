"""What is particular to Slurm, on the real test cluster."""

import json
import os
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from ftjobs.model import events as ev
from tests.clusters.slurm_site import NODES, SlurmSite
from tests.e2e.test_workers import AWKWARD
from tests.harness import NO_TIMEOUT, ROOT, WatchedRun, wait_for

pytestmark = pytest.mark.slurm

SLEEP = ["--no-python", "sleep", "--", "1000"]
WHOLE_NODES = "--set=resources.gpu=8"
LAST_NODE = f"sln{NODES}"
CONTROL_APART = f"--set=slurm.control_sbatch.nodelist={LAST_NODE}"


def shim(site, tool, body):
    """Puts a script in front of a Slurm command. `$real` is the command itself."""
    path = site.directory / "bin" / tool
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\nreal={shutil.which(tool)}\n{body}\n")
    path.chmod(0o755)
    site.env["PATH"] = f"{path.parent}:{site.env['PATH']}"


def job_fields(site, job_id):
    words = site.execute("scontrol", "show", "job", job_id).stdout.split()
    return dict(word.split("=", 1) for word in words if "=" in word)


@pytest.fixture
def ordinary_user(slurm_cluster):
    """A site of the `daemon` user, in a directory whose name needs quoting."""
    directory = Path(tempfile.mkdtemp(prefix="my runs $$ %j '"))
    os.chown(directory, 1, 1)
    site = SlurmSite(directory, slurm_cluster)
    site.prefix = (*site.prefix, "setpriv", "--reuid=1", "--regid=1", "--clear-groups")
    site.env["HOME"] = str(directory)
    slurm_cluster.make_reachable(Path(sys.executable).resolve().parent.parent, ROOT)
    try:
        yield site
    finally:
        site.close()
        shutil.rmtree(directory)


def test_an_ordinary_user_gets_ranks_resources_options_and_text_as_typed(ordinary_user):
    site = ordinary_user
    (site.directory / "show me.py").write_text(
        "import json, os, signal, sys\n"
        "print(json.dumps({**os.environ, 'argv': sys.argv[1:], 'uid': os.getuid()}))\n"
        "signal.pause()\n"
    )
    job = {
        "script": "show me.py",
        "args": [AWKWARD],
        "env": {"AWKWARD": AWKWARD},
        "replica_count": 1,
        "nodes": 2,
        "nproc_per_node": 2,
        "resources": {"cpu": 3, "memory_mb": 500},
        "network": {"interface": "sleth0", "ports": "21000-21050"},
        "slurm": {
            "sbatch": {"partition": "main", "time": "12:00:00", "comment": "it's $(a, b)"},
            "srun": {"label": True},
            "control_sbatch": {"time": "30"},
        },
    }
    (site.directory / "job.yaml").write_text(json.dumps(job))
    run = site.start("--config=job.yaml", "--detach", *site.lean_flags())
    run.wait(lambda: len(run.lines()) == 4, "four ranks")
    ranks = [json.loads(line) for line in run.lines()]
    places = [(r["RANK"], r["LOCAL_RANK"], r["GROUP_RANK"], r["WORLD_SIZE"]) for r in ranks]
    assert places == [tuple(place) for place in ("0004", "1104", "2014", "3114")]
    for rank in ranks:
        assert (rank["AWKWARD"], rank["uid"]) == (AWKWARD.replace("{replica_id}", "0"), 1)
        assert rank["argv"] == [AWKWARD.replace("{replica_id}", "0")]
        assert (rank["CUDA_VISIBLE_DEVICES"], rank["GLOO_SOCKET_IFNAME"]) == ("0,1", "sleth0")
    status = run.status()
    addresses = [
        f"{ranks[3]['MASTER_ADDR']}:{ranks[3]['MASTER_PORT']}",
        run.dir.runner_record().address,
    ]
    for address in (*addresses, status.lighthouse_address.removeprefix("https://")):
        assert address.startswith("10.77.0.") and 21000 <= int(address[-5:]) <= 21050
    assert 21000 <= int(ranks[0]["TORCHFT_MANAGER_PORT"]) <= 21050

    group = job_fields(site, status.groups[0].job_id)
    wanted = {"TimeLimit": "12:00:00", "NumCPUs": "6", "MinMemoryNode": "500M", "Requeue": "0"}
    assert {key: group[key] for key in wanted} == wanted
    assert job_fields(site, status.lighthouse.job_id)["TimeLimit"] == "00:30:00"
    assert "it's $(a, b)" in site.cluster.queue("%k")
    job_log = run.dir.job_log(f"{run.id}-g0-0")
    run.wait(lambda: "\n1: " in f"\n{job_log.read_text()}", "srun's labels")
    script = site.execute("scontrol", "write", "batch_script", status.groups[0].job_id, "-").stdout
    assert "second line" not in script

    run.punish("kill_one", "--fault=sigkill", "--group=0", "--rank=3")
    run.wait(lambda: len(run.lines(attempt=1)) == 4, "all four ranks to restart")
    assert run.status().groups[0].job_id == status.groups[0].job_id


FABRIC = "10.77.1"


def test_heals_use_the_chosen_network_and_a_groups_second_node_may_vanish(slurm):
    slurm.cluster.control("add-fabric")
    flags = ["--nodes=2", WHOLE_NODES, CONTROL_APART, "--set=network.interface=slib0"]
    run = slurm.train(*flags, "--", NO_TIMEOUT)
    run.wait_training()
    survivor, victim = (group.hosts for group in run.status().groups)
    machines = {*survivor, *victim, *run.status().lighthouse.hosts}
    lines = [
        line for host in machines for line in slurm.cluster.on(host, "ss", "-Hltnp").split("\n")
    ]
    ours = {
        line.split()[3].rpartition(":")[0] for line in lines if re.search("ftjobs|python", line)
    }
    assert {re.sub(r"\[::ffff:|\.\d+]?$", "", host) for host in ours} == {"127.0.0", FABRIC}
    # The stock lighthouse would show its page, with a button that kills each member.
    page = run.status().lighthouse_address.replace("https", "http")
    fetch = f"import urllib.request as u; u.build_opener(u.ProxyHandler({{}})).open({page!r})"
    assert "Connection" in slurm.execute(sys.executable, "-c", fetch, code=1).stderr
    # Only the survivor's own nodes and the head stay within its reach by host name.
    for host in survivor:
        for other in {f"sln{number + 1}" for number in range(NODES)} - {*survivor}:
            address = f"10.77.0.{10 + int(other[3:])}"
            slurm.cluster.on(host, "ip", "rule", "add", "prohibit", "to", address)

    run.punish("kill_one", "--group=1", "--fault=sigkill")
    run.wait_rejoined(group=1, attempt=1)
    # Rank 1 of the survivor now waits on a connection to that node, which sends no RST.
    slurm.cluster.power_off(victim[1])
    run.wait_rejoined(group=1, attempt=2)
    assert run.restarts() == [0, 2]
    run.assert_equal_weights(rank=1)


@pytest.mark.parametrize(
    ("flags", "cpus"),
    [
        (["--nproc-per-node=gpu", "--set=resources.gpu=3"], "3"),
        (["--nproc-per-node=gpu", "--set=slurm.sbatch.gres=gpu:3"], "3"),
        (["--nproc-per-node=2", "--set=slurm.sbatch.exclusive=true"], "16"),
    ],
)
def test_a_nodes_workers_never_share_one_cpu(slurm, flags, cpus):
    show = ["--no-python", "sh", "--", "-c", "echo $SLURM_CPUS_ON_NODE"]
    run = slurm.start("--replica-count=1", *flags, *show)
    assert run.exit_code() == 0
    assert set(run.lines(group=0)) == {cpus}


@pytest.mark.alone
def test_the_headline_command_trains_32_ranks_under_a_kill_loop(slurm):
    runner = [sys.executable, ROOT / "runner.py", "--nodes=2", "--nproc-per-node=8"]
    # Two cores cannot run 32 starting ranks and keep the default one-second heartbeats.
    patient = ["--set=lighthouse.heartbeat_timeout_secs=5", "--set=recovery.node_timeout_secs=20"]
    run = slurm.watch(slurm.spawn(*runner, "--replica-count=2", *patient))
    run.wait_training(steps=2)
    assert "scheduler: slurm, because its controller answers" in run.output()
    loop = ["kill_loop", "--mtbf-secs=0.1", "--num-failures=1"]
    slurm.execute(sys.executable, ROOT / "punisher.py", *loop)
    run.wait_event(ev.StateHeld, attempt=1)
    assert sorted(run.restarts()) == [0, 1]


def test_groups_outlive_their_first_nodes_and_a_returning_one_is_fenced_off(slurm):
    run = slurm.train("--nodes=2", WHOLE_NODES, CONTROL_APART, "--verify", "--", NO_TIMEOUT)
    run.wait_training(steps=12)
    lost = []
    for group in (0, 1):
        lost.append(run.status().groups[group].hosts[0])
        slurm.cluster.power_off(lost[-1])
        run.wait_rejoined(group, attempt=1)
        assert run.events(ev.LaunchRetired, group=group)[0].cause == "node-lost"
        assert run.events(ev.LaunchRequested, group=group)[-1].exclude == sorted(lost)
    assert run.restarts() == [1, 1]

    # The group's processes live on behind the pulled cable, and come back.
    cut, old_job = run.status().groups[1].hosts[0], f"{run.id}-g1-1"
    slurm.cluster.control("cut-node", cut)
    run.wait_rejoined(group=1, attempt=2)
    last_commit = run.commits(1, attempt=1)[-1]
    slurm.cluster.control("heal-node", cut)
    agent = {f"--run-dir={run.dir.path}", "--group=1", "--launch=1"}
    run.wait(
        lambda: not any(agent <= set(p.info["cmdline"]) for p in slurm.own_processes()),
        f"{old_job} to be fenced off",
    )
    assert run.commits(1, attempt=1)[-1] == last_commit
    run.wait_training()
    run.assert_equal_weights()
    assert run.report()["verdict"]["result"] == "pass"


@pytest.mark.parametrize("slurm_cluster", ["SlurmdTimeout=600"], indirect=True)
def test_the_control_jobs_lose_their_cable_and_then_their_node(slurm):
    """Both are on the first node, which the groups avoid."""
    run = slurm.train("--detach", "--set=slurm.sbatch.exclude=sln1")
    run.wait_training()
    assert (run.dir.runner_record().host, run.status().lighthouse.hosts) == ("sln1", ["sln1"])
    assert run.status().groups[0].hosts != run.status().groups[1].hosts  # though one would fit both

    def is_cut_off(event):
        return "the scheduler does not answer" in event.message

    slurm.cluster.control("cut-node", "sln1")
    run.wait(lambda: any(map(is_cut_off, run.events(ev.Notice))), "the runner to ask Slurm")
    slurm.cluster.control("heal-node", "sln1")
    run.wait(lambda: not run.status().warnings, "the runner to hear its agents again")
    run.wait_training()
    assert len(run.events(ev.AgentSilent)) >= 2 and not run.events(ev.LaunchRetired)

    # Slurm gives the node up, while the old runner lives on behind the cut.
    slurm.cluster.control("cut-node", "sln1")
    slurm.execute("scontrol", "update", "NodeName=sln1", "State=DOWN", "Reason=cable")
    run.wait_event(ev.ServiceReady, group=ev.LIGHTHOUSE, attempt=1)
    slurm.cluster.control("heal-node", "sln1")
    run.wait_training()
    assert run.restarts() == [0, 0] and run.events(ev.RunnerStarted, generation=2)
    run.wait(lambda: f"{run.id}-runner PENDING" in slurm.cluster.queue("%j %T"), "a successor")
    run.assert_equal_weights()


def test_a_drained_partition_and_a_broken_node_only_delay_repairs(slurm):
    broken, python = slurm.directory / "broken", slurm.directory / "python"
    python.write_text(
        f'#!/bin/sh\n[ -e {broken}-$(hostname) ] && exit 1\nexec {sys.executable} "$@"'
    )
    python.chmod(0o755)
    run = slurm.train(WHOLE_NODES, f"--set=python={python}", "--", NO_TIMEOUT)
    run.wait_training()
    before = run.status()
    slurm.execute("scontrol", "update", "PartitionName=main", "State=DRAIN")
    slurm.execute("scancel", before.lighthouse.job_id, before.groups[1].job_id)
    run.wait_event(ev.ServiceReady, group=ev.LIGHTHOUSE, attempt=1)
    run.wait_steps()
    assert run.status().lighthouse.hosts == before.groups[0].hosts

    # One more refusal than the restart budget would allow.
    run.wait(lambda: len(run.events(ev.SubmitFailed, group=1)) >= 4, "four refusals")
    assert re.search("queued .*inactive or drain", slurm.cli("status").stdout)
    (host,) = before.groups[1].hosts
    Path(f"{broken}-{host}").touch()
    slurm.execute("scontrol", "update", "PartitionName=main", "State=UP")
    run.wait_rejoined(group=1, attempt=1)
    (false_start,) = run.events(ev.LaunchRetired, cause="false-start")
    assert false_start.avoid_host == host and run.restarts() == [0, 1]
    run.assert_equal_weights()


def test_preemption_is_free_and_a_cancellation_is_not(slurm):
    run = slurm.train(WHOLE_NODES, CONTROL_APART, "--max-restarts=0", "--", "--exit-on=SIGTERM")
    run.wait_training()
    host = run.status().groups[1].hosts[0]
    urgent = ["--partition=urgent", f"--nodelist={host}", "--gres=gpu:8", "--wrap=sleep 1"]
    slurm.cluster.on("slhead", "sbatch", "--output=/dev/null", *urgent)
    run.wait_rejoined(group=1, attempt=1)
    assert "got SIGTERM" in run.lines(1, attempt=0)
    assert run.events(ev.JobEnded, group=1)[0].cause == "preempted"

    slurm.execute("scancel", run.status().groups[1].job_id)
    assert "max_restarts (0) is used up" in run.wait_event(ev.GroupAbandoned, group=1).reason
    run.wait_steps()


def test_jobs_are_replaced_in_turn_before_their_time_limit(slurm):
    calls = slurm.directory / "squeue-calls"
    shim(slurm, "squeue", f'date +%s >>"{calls}"; exec $real "$@"')
    run = slurm.train(
        *("--detach", "--max-restarts=0", "--set=slurm.sbatch.time=1"),
        *("--set=recovery.warning_signal=SIGUSR1", "--", "--exit-on=SIGUSR1", NO_TIMEOUT),
    )
    run.wait_training()
    quiet_from = run.events(ev.StepCommitted)[-1].at
    quiet_until = run.wait_event(ev.LaunchRequested, launch=1).at
    assert (
        len([t for t in calls.read_text().split() if quiet_from + 3 < int(t) < quiet_until - 3])
        == 0
    )

    # Slurm looks at time limits every 30 s, so the runner's own would be enforced only at 90.
    run.wait(lambda: min(run.restarts()) >= 1, "both groups to be replaced")
    first = next(each for each in run.events(ev.LaunchRetired) if each.group != ev.LIGHTHOUSE)
    assert run.events(ev.LaunchSubmitted, group=first.group, launch=1)[0].at < first.at
    runner_job = run.dir.runner_record(1).job_id
    slurm.execute("scontrol", "update", f"JobId={runner_job}", "EndTime=now+1", code=None)
    run.wait_event(ev.RunnerStarted, generation=2)
    run.wait_training()
    run.wait(lambda: job_fields(slurm, runner_job)["JobState"] == "TIMEOUT", "its time to be up")
    assert run.events(ev.ServiceReady, group=ev.LIGHTHOUSE, attempt=1)
    assert all("got SIGUSR1" in run.lines(group, attempt=0) for group in (0, 1))
    assert not run.events(ev.RollbackStarted) and not run.events(ev.GroupAbandoned)
    run.assert_equal_weights()


def test_a_full_queue_is_waited_for_and_a_strangers_job_is_left_alone(slurm):
    stranger = ["--job-name=sft_llama", f"--nodes={NODES}", "--gres=gpu:8", "--wrap=sleep 1000"]
    slurm.cluster.on("slhead", "sbatch", "--output=/dev/null", *stranger)
    run = slurm.start("--name=ft", *SLEEP)
    run.wait(lambda: all("PENDING (" in g.detail for g in run.status().groups), "Slurm's reason")
    assert "PENDING (Resources)" in slurm.cli("status").stdout
    assert len(run.events(ev.LaunchRequested)) == 3

    through_torchx = (
        "from ftjobs.history.run_dir import find_run\n"
        "from ftjobs.platforms.slurm.backend import SlurmBackend\n"
        "backend = SlurmBackend(run := find_run(None), run.config())\n"
        "print(sorted(backend.describe(job.app_id).state.name for job in backend.list()))"
    )
    assert (
        slurm.execute(sys.executable, "-c", through_torchx).stdout
        == "['PENDING', 'PENDING', 'RUNNING']\n"
    )

    run.punish("kill_all")
    run.wait(lambda: len(run.events(ev.LaunchSubmitted)) == 5, "both to be submitted again")
    assert {event.cause for event in run.events(ev.JobEnded)} == {"cancelled"}
    run.stop()
    assert slurm.cluster.queue() == ["sft_llama"]


SITE_DEFAULTS = {
    "SBATCH_EXPORT": "NONE",
    "SBATCH_ARRAY_INX": "0-2",
    "SBATCH_WAIT": "1",
    "SBATCH_GRES": "gpu:4",
    "SBATCH_GPUS_PER_NODE": "4",
    "SBATCH_CPUS_PER_GPU": "2",
    "SBATCH_EXCLUSIVE": "exclusive",
    "SBATCH_ERROR": "/nowhere/log",
    "SBATCH_MEM_PER_GPU": "99",
    "SBATCH_PARTITION": "urgent",
    "SBATCH_TIMELIMIT": "600",
    "PMIX_RANK": "3",
    "PMI_SIZE": "4",
    "MINE": "kept",
}


def test_inherited_variables_neither_break_a_run_nor_give_its_control_jobs_gpus(slurm):
    slurm.env |= SITE_DEFAULTS
    show = 'echo "${MINE-lost} ${PMIX_RANK-none} ${PMI_SIZE-none}"; exec sleep 1000'
    run = slurm.start("--detach", "--replica-count=1", "--no-python", "sh", "--", "-c", show)
    assert run.wait(run.lines, "the worker's line") == ["kept none none"]
    rows = [row.split("|") for row in slurm.cluster.queue("%j|%T|%P|%l|%b")]
    running = {row[0].split("-")[2]: row[2:] for row in rows if row[1] == "RUNNING"}
    assert running == {
        "runner": ["urgent", "10:00:00", "N/A"],
        "lighthouse": ["urgent", "10:00:00", "N/A"],
        "g0": ["urgent", "10:00:00", "gres:gpu:1"],
    }
    assert job_fields(slurm, run.status().groups[0].job_id)["MemPerTres"] == "gres:gpu:99"
    run.stop()

    program = ["--replica-count=1", "--no-python", "sh", "--", "-c", "true"]
    run = slurm.start("--set=slurm.sbatch.export=NONE", *program)
    assert run.exit_code() == 0 and not run.events(ev.LaunchRetired, cause="false-start")


def test_a_rejection_is_shown_in_slurms_words_and_leaves_nothing(slurm):
    refused = slurm.cli("run", "--scheduler=slurm", "--set=slurm.sbatch.partition=nope", code=2)
    assert "Invalid partition name specified" in refused.stderr and not slurm.home.exists()
    assert "slurm refuses the job for group 0" in refused.stderr

    # Refused only once the run has begun: the second group asks for more than a node has.
    shim(slurm, "sbatch", 'case "$*" in *-g1-*) exec $real "$@" --mem=9T;; esac; exec $real "$@"')
    run = slurm.start(*SLEEP)
    assert run.exit_code() == 1
    assert "Memory specification can not be satisfied" in run.output()
    assert len(run.events(ev.SubmitFailed)) == 1 and not slurm.cluster.queue()


def test_a_runner_killed_during_a_submit_leaves_no_duplicate(slurm):
    shim(slurm, "sbatch", '$real "$@"; case "$*" in *--parsable*-g1-0*) kill -KILL $PPID;; esac')
    run = slurm.start("--replica-count=3", *SLEEP)
    assert run.exit_code() in (-signal.SIGKILL, 128 + signal.SIGKILL)
    assert not run.events(ev.LaunchSubmitted, group=1)

    slurm.cli("resume", "--detach")
    run.wait(lambda: len(run.events(ev.ServiceReady)) == 4, "every group to start")
    jobs = sorted(name.removeprefix(run.id) for name in slurm.jobs_of(run))
    assert jobs == ["-g0-0", "-g1-0", "-g2-1", "-lighthouse-0", "-runner", "-runner"]
    assert "already has a live runner" in slurm.cli("resume", code=2).stderr

    slurm.execute("scancel", f"--name={run.id}-runner")
    wait_for(lambda: run.dir.runner_record().released, "the runner to leave")
    run.stop()
    assert run.status().state == "stopped" and not slurm.jobs_of(run)


def test_training_and_restarts_go_on_without_slurmctld_and_a_bad_node_is_left(slurm):
    bad_hosts = slurm.directory / "bad-hosts"
    bad_hosts.mkdir()
    script = slurm.directory / "picky.py"
    script.write_text(
        "import os, runpy, socket\n"
        f"assert socket.gethostname() not in os.listdir({str(bad_hosts)!r})\n"
        f"runpy.run_path({str(slurm.trainer())!r}, run_name='__main__')\n"
    )
    run = slurm.start(script, WHOLE_NODES, *slurm.lean_flags(), "--", NO_TIMEOUT)
    run.wait_training()
    first = run.status().groups
    with slurm.cluster.controller_down():
        run.punish("kill_one", "--fault=sigkill", "--group=1")
        run.wait_rejoined(group=1, attempt=1)
        (bad_hosts / first[1].hosts[0]).touch()
        run.punish("kill_one", "--fault=sigkill", "--group=1")
        assert run.wait_event(ev.LaunchRetired, group=1).cause == "bad-node"
        assert "Unable to contact slurm controller" in run.wait_event(ev.Notice).message
        run.wait_steps()
    run.wait_rejoined(group=1, attempt=4)
    after = run.status().groups
    assert (after[0].job_id, after[0].restarts) == (first[0].job_id, 0)
    assert after[1].hosts != first[1].hosts


def test_torchx_puts_the_runner_in_a_job_and_cancelling_that_stops_the_run(slurm):
    arguments = ["--replica_count=1", "--env", "A=1"]
    slurm.execute("torchx", "run", "-s", "slurm", "ftjobs.train", *arguments)
    assert re.search(": (queued|starting|STALE)", slurm.cli("status").stdout)
    history = wait_for(lambda: list(slurm.home.glob("*/history.jsonl")), "the run's directory")[0]
    run = WatchedRun(slurm, history.parent.name)
    run.wait_training()
    assert run.status().scheduler == "slurm" and not list(slurm.directory.glob("slurm-*"))
    assert f"run {run.id} on slurm" in run.dir.job_log("torchx").read_text()
    slurm.execute("scancel", run.dir.runner_record().job_id)
    assert run.wait_ended().message == "the runner's job was cancelled"
    wait_for(lambda: not slurm.cluster.queue(), "an empty queue")
