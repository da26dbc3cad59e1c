"""Our own troubles must not stop training."""

import contextlib
import subprocess
import time

import grpc
import pytest

from ftjobs import PROTOCOL, api
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Hello, Update
from ftjobs.model.client_messages import GetStatus, Inject, ScaleRun, StopRun
from ftjobs.network import identity, rpc
from ftjobs.runner.supervisor import CRASHED
from tests.clusters.slurm_site import skip_or_fail
from tests.harness import Orders, wait_for

WRONG_CLOCKS = """
import sys, time
if "ftjobs.agent" in sys.orig_argv:
    wall, monotonic = time.time, time.monotonic
    time.time = lambda: wall() - 86400
    time.monotonic = lambda: monotonic() + 10**6
"""


def refusal(channel, method, body):
    metadata = [(rpc.PROTOCOL_KEY, str(PROTOCOL))]
    with pytest.raises(grpc.RpcError) as error:
        if method == rpc.CALL:
            channel.unary_unary(method)(body, metadata=metadata, timeout=60)
        else:
            next(channel.stream_stream(method)(iter([body]), metadata=metadata, timeout=60))
    return error.value.code().name


def test_bad_messages_a_wrong_clock_and_a_log_flood_do_no_harm(local):
    (local.directory / "sitecustomize.py").write_text(WRONG_CLOCKS)
    local.env["PYTHONPATH"] = str(local.directory)
    orders = Orders(local)
    started = time.time()
    run = local.train("--set=log_limit_mb=1", "--", orders.flag)
    run.wait_training()
    assert all(started < event.at < time.time() for event in run.events())

    token = run.dir.token()
    hello = Update(sent=0, hello=Hello(group=0, launch=0, node=0, host="elsewhere"))
    requests = [
        GetStatus(),
        StopRun(),
        ScaleRun(replica_count=9),
        Inject(kind="sigkill", groups=[0]),
    ]
    address, options = run.dir.runner_record().address, rpc.CHANNEL_OPTIONS
    ours, others = (identity.derive(each).encode() for each in (token, "another run's"))
    for stranger in (
        grpc.insecure_channel(address, options),
        grpc.secure_channel(address, grpc.ssl_channel_credentials(ours), options),
        grpc.secure_channel(address, grpc.ssl_channel_credentials(ours, others, others), options),
    ):
        with stranger:
            for method, message in [(rpc.ATTACH, hello), *((rpc.CALL, r) for r in requests)]:
                body = message.model_dump_json().encode()
                assert refusal(stranger, method, body) == "UNAVAILABLE"
    with grpc.secure_channel(address, rpc.credentials(token), options) as channel:
        older = {"metadata": [(rpc.PROTOCOL_KEY, "0")], "timeout": 60}
        reply = channel.unary_unary(rpc.CALL)(requests[2].model_dump_json().encode(), **older)
        assert b"this shell has an ftjobs of another protocol" in reply
        stream = channel.stream_stream(rpc.ATTACH)
        assert b'"leave":true' in next(stream(iter([hello.model_dump_json().encode()]), **older))
        run.wait(lambda: "elsewhere has an ftjobs of another" in run.output(), "the warning")
        for junk in (b"", b"\xff\xfe", b'{"type": "scale"}', b"[" * 100_000):
            assert {refusal(channel, m, junk) for m in (rpc.CALL, rpc.ATTACH)} == {
                "INVALID_ARGUMENT"
            }
        assert refusal(channel, rpc.CALL, bytes(rpc.MAX_MESSAGE_BYTES + 1)) == "RESOURCE_EXHAUSTED"

    orders.give("1-0", "for _ in range(50_000): print('x' * 999)")
    orders.wait_taken("1-0")
    run.wait_training()
    logs = run.dir.attempt_logs(1, 0).glob("rank-0.log*")
    assert 1 << 19 < sum(log.stat().st_size for log in logs) <= 2 << 20
    assert run.restarts() == [0, 0] and run.status().replica_count == 2


@pytest.fixture
def small_disk(local):
    local.home.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", local.home]
    if subprocess.run(mount, capture_output=True).returncode:
        skip_or_fail("filling a disk needs the right to mount a small one")
    try:
        yield local
    finally:
        try:
            local.close()
        finally:
            subprocess.run(["umount", local.home], check=True)


def fill(site):
    filler = site.home / "filler"
    with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    return filler


def test_a_runner_that_dies_with_a_full_disk_can_be_replaced_or_its_run_stopped(small_disk):
    site = small_disk
    run = site.train()
    run.wait_training()
    handle, filler = api.Run(run.id), fill(site)
    wait_for(lambda: "No space left on device" in run.output(), "the history to fall behind")
    for group, fault in enumerate(("sigkill", "cancel")):
        handle.punish(fault, groups=[group])
        handle.wait(lambda s, g=group: s.groups[g].restarts and s.groups[g].holds_state, 120)
    jobs = [group.job_id for group in handle.status().groups]
    run.process.kill()
    assert run.restarts() == [0, 0]  # for all that the history knows
    assert "No space left on device" in site.cli("resume", "--detach", code=1).stderr

    filler.unlink()
    resumed = site.spawn("ftjobs", "resume")
    for group in (0, 1):
        run.wait_rejoined(group, attempt=1)
    assert run.restarts() == [1, 1] and [group.job_id for group in run.status().groups] == jobs
    assert not run.events(ev.RollbackStarted)

    filler = fill(site)
    resumed.kill()
    stopped = site.cli("stop")
    assert "stopped" in stopped.stdout and "No space left on device" in stopped.stderr
    wait_for(lambda: not site.own_processes(), "every job to end")
    filler.unlink()


def test_training_and_restarts_go_on_with_a_full_disk(small_disk):
    run = small_disk.train()
    run.wait_training()
    handle, filler = api.Run(run.id), fill(small_disk)
    wait_for(lambda: "No space left on device" in run.output(), "the history to fall behind")
    for fault in ("sigkill", "cancel"):
        step = handle.status().step
        handle.punish(fault, groups=[1])
        handle.wait(
            lambda s, step=step: s.step > step + 20 and s.groups[1].state == "training", 120
        )
    assert [group.restarts for group in handle.status().groups] == [0, 2]
    assert run.status().step < step

    filler.unlink()
    run.wait_rejoined(group=1, attempt=2)
    steps = [event.step for event in run.events(ev.StepCommitted)]
    assert steps == list(range(1, len(steps) + 1))


def test_agents_with_no_runner_leave_when_training_ends_and_resume_learns_of_it(local):
    (local.directory / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'ftjobs.agent' in sys.orig_argv:\n"
        "    import ftjobs.agent.node\n"
        "    ftjobs.agent.node.ORPHAN_SECS = 1\n"
    )
    local.env["PYTHONPATH"] = str(local.directory)
    orders = Orders(local)
    run = local.train("--replica-count=1", "--", orders.flag)
    run.wait_training()
    run.process.kill()
    step = run.commits(0)[-1].step
    wait_for(lambda: run.commits(0)[-1].step > step + 50, "training for longer than their patience")
    orders.give("0-0", "os._exit(0)")
    wait_for(lambda: not local.own_processes(), "both agents to leave")
    (damaged := run.dir.backlogs / "0.9.0.json").touch()
    resumed = local.cli("resume")
    assert f"{damaged} is damaged" in resumed.stdout + resumed.stderr
    assert (run.status().state, run.status().step) == ("succeeded", run.commits(0)[-1].step)
    assert run.restarts() == [0]


def test_a_runner_that_keeps_crashing_waits_longer_each_time_and_its_run_can_be_stopped(local):
    (local.directory / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if '--supervised' in sys.orig_argv:\n"
        "    print('crash', flush=True)\n"
        f"    os._exit({CRASHED})\n"
    )
    local.env["PYTHONPATH"] = str(local.directory)
    run = local.train("--detach")
    assert run.exit_code() == 0
    log = run.dir.job_log(f"{run.id}-runner")
    wait_for(lambda: "again in 4 s" in log.read_text(), "a backoff")
    assert log.read_text().partition("again in 4 s")[0].count("crash\n") == 4
    run.stop()
    assert run.status().state == "stopped"
    wait_for(lambda: not local.own_processes(), "the supervisor to be cancelled")


def test_a_hook_that_does_not_fit_turns_itself_off(local):
    script = local.directory / "other_torchft.py"
    script.write_text(
        "import runpy, torchft.ddp\n"
        "del torchft.ddp.DistributedDataParallel\n"
        f"runpy.run_path({str(local.trainer())!r}, run_name='__main__')\n"
    )
    preload = "--set=recovery.preload=[other_torch, nothing_here]"
    (local.directory / "other_torch.py").write_text(
        "import torch\ndel torch.amp.GradScaler._lazy_init_scale_growth_tracker\n"
    )
    run = local.start(script, "--replica-count=1", *local.lean_flags(), preload, "--", "--steps=3")
    assert run.exit_code() == 0
    assert "the ddp hook does not fit this torchft, and is off" in run.output()
    assert "could not preload nothing_here" in run.output()
    hooks = run.events(ev.HooksInstalled)[0].hooks
    assert "interrupts" in hooks and not {"ddp", "gradient-guard"} & {*hooks}
    lost = "one group's NaN gradients can reach every group's weights, because ftjobs does not fit"
    assert any(warning.startswith(lost) for warning in run.report()["warnings"])
