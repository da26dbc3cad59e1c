"""What a script sees, and that nothing it starts is left behind."""

import json
import os
import signal
import sys

import psutil
import pytest

from ftjobs.model import events as ev
from tests.harness import SCRIPTS, is_alive, wait_for
from tests.scripts.nvml_stand_in import Gpus

MIRROR = SCRIPTS / "mirror.py"
AWKWARD = "0,1,2 'a' \"b\" $HOME $$ ${replica_id}x $(id) `id` {other} %j\nsecond line"
TORCHRUN_VARIABLES = [
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME", "ROLE_WORLD_SIZE"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"),
    *("TORCHELASTIC_USE_AGENT_STORE", "OMP_NUM_THREADS"),
]


def seen_in(lines):
    found = [json.loads(line[5:]) for line in lines if line.startswith("seen ")]
    return sorted(found, key=lambda seen: seen["env"]["RANK"])


def test_a_warm_script_sees_what_it_would_under_torchrun(local):
    logs = local.directory / "torchrun"
    del local.env["OMP_NUM_THREADS"]
    local.execute(
        *("torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
        *("--redirects=1", f"--log-dir={logs}", MIRROR, "--spawn"),
    )
    outputs = [log.read_text() for log in logs.glob("**/stdout.log")]
    expected = seen_in("\n".join(outputs).splitlines())

    run = local.start(MIRROR, "--replica-count=1", "--nproc-per-node=2", "--", "--spawn")
    assert run.exit_code() == 0
    ours = seen_in(run.lines())
    assert len(ours) == len(expected) == 2
    assert all(a != b for a, b in zip(ours[0]["random"], ours[1]["random"], strict=True))
    for seen, wanted in zip(ours, expected, strict=True):
        env, wanted_env = seen.pop("env"), wanted.pop("env")
        assert [env[n] for n in TORCHRUN_VARIABLES] == [wanted_env[n] for n in TORCHRUN_VARIABLES]
        assert {name for name in wanted_env if name.startswith(("MASTER_", "TORCHELASTIC_R"))} <= {
            *env
        }
        assert (env["REPLICA_GROUP_ID"], env["NUM_REPLICA_GROUPS"]) == ("0", "1")
        assert env["TORCHELASTIC_RUN_ID"] == run.id
        assert seen | {"random": 0} == wanted | {"random": 0}
    assert ours[0]["spawned"] == 42
    assert run.lines().count("atexit ran") == 2
    (warning,) = run.events(ev.Notice)
    assert "TORCH_LOGS" in warning.message and "recovery.warm_start=false" in warning.message


READS_ARGV = "import sys\nARGS = sys.argv[1:]\n"
# torch notes in each forked child that its parent has touched the driver.
TOUCHES_THE_DRIVER = """
import os, torch
os.register_at_fork(after_in_child=lambda: setattr(torch.cuda, "_is_in_bad_fork", lambda: True))
"""


@pytest.mark.parametrize("spoils_forks", [False, True])
def test_a_preloaded_module_sees_the_scripts_arguments_and_spoils_no_worker(local, spoils_forks):
    (local.directory / "early.py").write_text(READS_ARGV + TOUCHES_THE_DRIVER * spoils_forks)
    (local.directory / "show.py").write_text(
        "import signal, sys\n"
        "warm = 'early' in sys.modules\n"
        "import early\n"
        "print(*early.ARGS, 'warm' if warm else 'cold')\n"
        "signal.pause()\n"
    )
    flags = [*local.lean_flags(), "--replica-count=1", "--set=recovery.preload=[early]"]
    run = local.start("show.py", *flags, "--", "{replica_id}/{replica_count}")
    run.wait(lambda: said(run, 0), "its arguments")
    assert said(run, 0) == [f"0/1 {'cold' if spoils_forks else 'warm'}"]
    local.cli("scale", "--replica-count=2")
    assert run.wait(lambda: said(run, 1), "the new group")[0].startswith("1/2 ")


def said(run, group):
    return [line for line in run.lines(group) if not line.startswith("ftjobs:")]


def test_a_cold_module_gets_its_arguments_and_variables_as_typed(local):
    run = local.start(
        *("-m", "mirror", f"--workspace-dir={SCRIPTS}", "--replica-count=1"),
        *("--set=recovery.warm_start=false", f"--env=AWKWARD={AWKWARD}"),
        *("--", "{replica_id}/{replica_count}", AWKWARD),
    )
    assert run.exit_code() == 0
    (seen,) = seen_in(run.lines())
    assert seen["argv"] == [str(MIRROR), "0/1", AWKWARD.replace("{replica_id}", "0")]
    assert seen["env"]["AWKWARD"] == seen["argv"][-1]
    assert (seen["spec"], seen["cwd"], seen["path"][0]) == ("mirror", str(SCRIPTS), str(SCRIPTS))
    assert not run.events(ev.Notice)


def test_a_script_that_always_crashes_fails_the_run_with_its_own_error(local):
    script = local.directory / "crash.py"
    script.write_text(
        "import os, signal\n"
        "if os.environ['RANK'] == '1':\n"
        "    raise KeyError('no such shard, key ' + os.environ['API_KEY'])\n"
        "signal.pause()\n"
    )
    run = local.start(
        script,
        *local.lean_flags(),
        "--replica-count=1",
        "--nproc-per-node=2",
        "--env=API_KEY=hunter2hunter2",
    )
    assert run.exit_code() == 1
    last_words = run.output().splitlines()[-5:]
    assert last_words[0] == "Traceback (most recent call last):"
    assert f'File "{script}", line 3' in last_words[1]
    assert last_words[-2] == "KeyError: 'no such shard, key $API_KEY'"
    assert "rank 1 exited with code 1, and 3 restart(s) in a row made no progress" in last_words[-1]
    assert len(run.events(ev.AttemptStarted, group=0)) == 4

    shown = [
        run.output(),
        run.dir.history.read_text(),
        local.cli("report", "--json", code=1).stdout,
    ]
    shown += [log.read_text() for log in (run.dir.logs / "jobs").iterdir()]
    assert not [text for text in shown if "hunter2" in text or run.dir.token() in text]
    assert {(run.dir.path / n).stat().st_mode & 0o777 for n in ("token", "config.json")} == {0o600}


STUBBORN = """
trap 'echo got TERM' TERM
setsid sh -c 'setsid sleep 1000 & echo "daemon $!"'
echo "worker $$"
while :; do sleep 0.1; done
"""


def descendants(run, attempt):
    def pids():
        words = [line.split() for line in run.lines(attempt=attempt)]
        found = [int(each[1]) for each in words if each[:1] in (["daemon"], ["worker"])]
        return len(found) == 2 and found

    return [psutil.Process(pid) for pid in run.wait(pids, "the worker to start")]


def test_nothing_outlives_a_killed_agent_and_ctrl_c_escalates(local):
    flags = ["--replica-count=1", "--set=recovery.stop_grace_secs=1"]
    run = local.start("--no-python", "bash", *flags, "--", "-c", STUBBORN)
    first = descendants(run, attempt=0)
    os.killpg(int(run.status().groups[0].job_id), signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, first)), "the worker and its daemon to die")

    second = descendants(run, attempt=1)
    run.process.send_signal(signal.SIGINT)
    assert run.exit_code() == 130
    assert "got TERM" in run.lines(attempt=1)
    assert not any(map(is_alive, second))
    stopping, ended = (run.events(k, group=0)[-1] for k in (ev.AttemptStopping, ev.AttemptEnded))
    assert ended.at - stopping.at >= 1
    assert run.events(ev.AttemptEnded)[-1].group == ev.LIGHTHOUSE
    assert not local.own_processes()


def test_a_second_ctrl_c_skips_the_grace_period(local):
    flags = ["--replica-count=1", "--set=recovery.stop_grace_secs=3600"]
    run = local.start("--no-python", "bash", *flags, "--", "-c", STUBBORN)
    descendants(run, attempt=0)
    run.process.send_signal(signal.SIGINT)
    run.wait(lambda: "got TERM" in run.lines(), "SIGTERM")
    run.process.send_signal(signal.SIGINT)
    assert run.exit_code() == 130


def test_a_program_without_hooks_is_followed_through_the_relay(local):
    run = local.start("--no-python", sys.executable, *local.lean_flags(), "--", local.trainer())
    run.wait_training()
    assert "no hooks" in run.punish("kill_one", "--fault=exception", "--group=0", code=1).stdout
    run.punish("kill_one", "--fault=sigkill", "--group=1")
    run.wait_rejoined(group=1, attempt=1)
    assert run.restarts() == [0, 1] and not run.events(ev.HooksInstalled)
    run.assert_equal_weights()


def test_local_groups_get_their_own_gpus_and_wait_for_them_to_be_released(local):
    gpus = Gpus(local.directory, {}, {}, {}, {}).install_at(local)
    show = "echo $$ $CUDA_VISIBLE_DEVICES $TORCH_NCCL_ASYNC_ERROR_HANDLING $NCCL_HOSTID"
    run = local.start(
        *("--no-python", "sh", "--nproc-per-node=gpu", "--env=TORCH_NCCL_ASYNC_ERROR_HANDLING=2"),
        *("--", "-c", f"{show}; exec sleep 1000"),
    )
    run.wait(lambda: len(run.lines()) == 4, "two workers in each group")
    seen = [line.split() for line in run.lines()]
    assert [each[1:] for each in seen] == [["0,1", "2"]] * 2 + [["2,3", "2"]] * 2

    gpus.set({}, {"pids": [int(seen[0][0])]}, {}, {})
    run.punish("kill_one", "--fault=sigkill", "--group=0")
    run.wait(lambda: gpus.times_asked_for_processes() >= 10, "the agent to keep asking")
    assert run.restarts() == [0, 0]
    gpus.set({}, {}, {}, {})
    run.wait(lambda: len(run.lines(0, attempt=1)) == 2, "the restart")
