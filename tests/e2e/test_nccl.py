"""NCCL's recovery paths. The tests marked `gpu` need one GPU, which the groups share.

With FTJOBS_TEST_REHEARSE_ON_CPU=1 they run on Gloo, which checks only the tests themselves.
"""

import os
import pickle
import subprocess

import pytest

from ftjobs.jobs import nvml
from ftjobs.jobs.gpus import visible_gpus
from ftjobs.model import events as ev
from ftjobs.model.config import RunConfig
from tests import loop_run
from tests.harness import NO_TIMEOUT, SCRIPTS, Orders
from tests.known_run import ALL_THREE, WITHOUT_2, KnownRun

REHEARSAL = os.environ.get("FTJOBS_TEST_REHEARSE_ON_CPU") == "1"
GPUS = [] if REHEARSAL else visible_gpus(RunConfig())
NCCL = "gloo" if REHEARSAL else "nccl"
ON_GPU = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (GPUS or REHEARSAL), reason="NCCL needs a GPU, and none is visible"),
]
# NCCL refuses two ranks of one node on one GPU, but ftjobs gives each node a host id of its own.
TWO_RANKS = "--nodes=2"


def on_gpu(test):
    for mark in ON_GPU:
        test = mark(test)
    return test


def start_example(site, orders, module, *flags, args=(), gpus=GPUS[:1]):
    site.env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    script = SCRIPTS / "example_with_orders.py"
    verify = ["--verify", "--set=verify_every=5"]
    lean = [] if gpus or module == "train_hsdp" else site.lean_flags()
    return site.start(script, *lean, *verify, *flags, "--", orders.flag, module, *args)


def assert_passes(run):
    run.wait_training()
    run.stop()
    report = run.report()
    assert report["verdict"]["result"] == "pass", report["verdict"]
    return report


def used_gpu_megabytes(gpus):
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output([*query, f"--id={','.join(gpus)}"]).split()))


@on_gpu
def test_a_real_gpu_passes_its_check_and_a_spare_takes_over(local):
    flags = [f"--process-group={NCCL}", "--set=spare_nodes=1"]
    run = start_example(local, Orders(local), "train_torchft", *flags)
    run.wait_training()
    if GPUS:
        assert nvml.count() and nvml.used_bytes(GPUS[:1])[GPUS[0]] > 100e6
    for attempt, fault in enumerate(["sigkill", "kill-node"], 1):
        run.punish("kill_one", "--group=1", f"--fault={fault}")
        run.wait_rejoined(group=1, attempt=attempt)
    # At its start, after the crash, and as the spare took its place.
    checks = [check.problem for check in run.events(ev.NodeChecked, group=1)]
    assert checks == [None] * 3 * bool(GPUS)
    assert len(assert_passes(run)["spares"]["swaps"]) == 1


@on_gpu
@pytest.mark.parametrize("sharing", ["shared", "separate"])
@pytest.mark.parametrize("process_group", [NCCL, f"baby-{NCCL}"])
def test_nccl_recovers_and_gives_its_memory_back(local, sharing, process_group):
    if sharing == "separate" and len(GPUS) < 2:
        pytest.skip("separate GPUs need at least two")
    gpus = GPUS[:1] if sharing == "shared" else GPUS[:3]
    flags = ["--replica-count=3", f"--process-group={process_group}"]
    # With no padding a step is mostly its allreduce, so that is where kills land.
    run = start_example(
        local, Orders(local), "train_torchft", *flags, args=["--step-secs=0"], gpus=gpus
    )
    run.wait_training(steps=20)
    level = used_gpu_megabytes(gpus) if gpus else None

    kills = 6
    for attempt in range(1, kills + 1):
        run.punish("kill_one", "--group=2", "--fault=sigkill")
        run.wait_rejoined(group=2, attempt=attempt)

    assert run.restarts() == [0, 0, kills]
    if gpus:
        assert used_gpu_megabytes(gpus) <= 1.1 * level
    assert "nccl" in assert_passes(run)["versions"] or REHEARSAL


@on_gpu
@pytest.mark.parametrize("overlaps", ["false", "true"])
def test_nccl_survivors_finish_their_step_when_asked_to(local, overlaps):
    local.env["CUDA_VISIBLE_DEVICES"] = ",".join(GPUS[:1])
    flags = ["--set=recovery.finish_step=true", f"--process-group={NCCL}"]
    flags.append(f"--set=recovery.overlap_allreduces={overlaps}")
    known = KnownRun(local, "ddp", f"--device={'cuda' if GPUS else 'cpu'}", flags=flags)
    for bucket in range(3):
        step = known.strike(f"traps[{bucket}] = before(die)")
        assert known.moves(step)[::-1] == [ALL_THREE] * bucket + [WITHOUT_2] * (3 - bucket)
    known.strike("traps[1] = inside(die)")
    assert known.failed_rounds() == 0
    known.assert_all_agree()


@on_gpu
def test_a_straggler_is_found_on_the_gpu(local):
    local.env["CUDA_VISIBLE_DEVICES"] = ",".join(GPUS[:1])
    device = f"--device={'cuda' if GPUS else 'cpu'}"
    known = KnownRun(local, "ddp", device, flags=[f"--process-group={NCCL}"])
    # The kernel spins on the GPU, while the CPU goes on to wait in torchft.
    delay = "torch.cuda._sleep(1 << 29)" if GPUS else "time.sleep(0.3)"
    known.tell(2, f"model.register_forward_pre_hook(lambda *_: {delay})")
    assert known.run.wait_event(ev.Straggling).group == 2


@on_gpu
def test_the_bundled_trainer_passes_every_check_on_nccl(local):
    local.env["CUDA_VISIBLE_DEVICES"] = ",".join(GPUS[:1])
    flags = ["--scheduler=local", "--replica-count=2", f"--process-group={NCCL}"]
    assert "16 passed" in local.cli("check", *flags).stdout


@on_gpu
def test_an_overlapping_loop_has_the_bits_of_one_process_through_a_kill(local):
    local.env["CUDA_VISIBLE_DEVICES"] = ",".join(GPUS[:1])
    (orders := Orders(local)).give("1-1-at-6", loop_run.DIE)
    flags = [TWO_RANKS, "--min-replicas=2", "--set=recovery.overlap_allreduces=true"]
    args = ["--exact", "--scaler", "--steps=20"]
    run = loop_run.start(local, *flags, "--", orders.flag, *args)
    assert run.exit_code() == 0 and run.restarts() == [0, 1]
    alone = loop_run.without_ftjobs(local, *args)
    loop_run.assert_same_steps(run.lines(), alone, "samples", "loss", "weights")


AS_TORCHTITAN_DOES = """
import os
os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"
os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "1"
"""


@on_gpu
def test_an_hsdp_survivor_outlives_the_timeout_of_torchs_monitor(local):
    """Group 0 keeps ftjobs' settings, and group 1 overwrites them before it makes its groups."""
    monitor_secs, orders = 4, Orders(local)
    for rank in (0, 1):
        orders.give(f"1-{rank}-start", AS_TORCHTITAN_DOES)
    flags = [TWO_RANKS, "--replica-count=3", f"--process-group={NCCL}"]
    monitor = f"--env=TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC={monitor_secs}"
    run = start_example(local, orders, "train_hsdp", *flags, monitor, args=["--step-secs=0"])
    run.wait_training(steps=6)
    run.punish("kill_one", "--group=2", "--fault=abort-comms")
    run.wait_event(ev.FaultSurvived)
    run.punish("kill_one", "--group=2", "--fault=sigkill")
    run.wait_rejoined(group=2, attempt=1)

    safe_at = run.events(ev.StepFailed)[-1].at + 3 * monitor_secs
    run.wait(lambda: run.events(ev.StepCommitted)[-1].at > safe_at, "the monitor's time to pass")
    assert run.restarts() == [0, 0, 1]
    assert_passes(run)


# Each rank enters a collective that the other never joins. On NCCL that call returns at once.
STICK_IN_OWN_GROUP = """
import types, torch, torch.distributed as dist, torchft.process_group
def stick(errored=manager._pg.errored):
    if manager.current_step() < STEP:
        return errored()
    value = torch.zeros(1, device="cuda" if torch.cuda.is_available() else "cpu")
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        dist.all_reduce(value, group=group)
    value.item()
    work = dist.all_reduce(value, group=groups[dist.get_rank()], async_op=True)
    if value.is_cuda:
        work.wait()
    else:  # a stand-in for the GPU's stream
        stream = types.SimpleNamespace(synchronize=work.wait)
        torch.cuda.is_available, torch.cuda.current_stream = lambda: True, lambda: stream
    torchft.process_group.synchronize()
manager._pg.errored = stick
"""


@pytest.mark.parametrize("process_group", ["gloo", pytest.param(NCCL, marks=ON_GPU, id="nccl")])
def test_a_group_that_is_stuck_inside_itself_is_blamed(local, process_group):
    orders = Orders(local)
    # The other group cannot go on alone, so the stuck one is never seen to fall behind.
    gpus, timeout_secs = (GPUS[:1], 15) if process_group == "nccl" else ([], 4)
    ranks = TWO_RANKS if gpus else "--nproc-per-node=2"
    flags = [ranks, "--min-replicas=2", "--set=recovery.hang_timeout_secs=3"]
    run = start_example(
        *(local, orders, "train_hsdp", *flags, f"--process-group={process_group}"),
        args=[f"--timeout-secs={timeout_secs}"],
        gpus=gpus,
    )
    run.wait_training(steps=6)
    orders.give_for_one_step(["1-0", "1-1"], STICK_IN_OWN_GROUP)
    assert run.wait_event(ev.HangDetected).group == 1
    run.wait_rejoined(group=1, attempt=1)
    assert run.restarts() == [0, 1]
    dump = run.dir.attempt_logs(1, 0) / "flight-recorder-0"
    assert "all_reduce" in pickle.loads(dump.read_bytes())["entries"][-1]["profiling_name"]
    assert_passes(run)


DIE_WHILE_RECONFIGURING = """
import os, time, torchft.process_group as module
def die(*args):
    time.sleep(1)  # the others are waiting for it by now
    os.kill(os.getpid(), 9)
module.ProcessGroupWrapper.reconfigure = module.ProcessGroupBaby.reconfigure = die
"""


@pytest.mark.parametrize(
    "process_group",
    ["gloo", "baby-gloo", pytest.param(NCCL, marks=ON_GPU, id="nccl")],
)
def test_a_survivor_outlives_a_death_during_the_reconfigure(local, process_group):
    orders = Orders(local)
    # With torch 2.11, NCCL may go on waiting for the dead member until the timeout.
    gpus, timeout = (GPUS[:1], "--timeout-secs=20") if process_group == "nccl" else ([], NO_TIMEOUT)
    flags = [f"--process-group={process_group}", "--min-replicas=2"]
    run = start_example(local, orders, "train_torchft", *flags, args=[timeout], gpus=gpus)
    run.wait_training(steps=6)
    orders.give("1-0-start", DIE_WHILE_RECONFIGURING)
    run.punish("kill_one", "--group=1", "--fault=sigkill")
    run.wait_rejoined(group=1, attempt=2)
    assert run.restarts() == [0, 2]

    if process_group.startswith("baby"):
        # Its allreduce has returned, as on a GPU it does before the reduction is done.
        failures = len(run.events(ev.StepFailed))
        code = "manager._pg._p.kill(); manager._pg._p.join(); print('at', manager.current_step())"
        orders.give("1-0", code)
        run.wait(lambda: len(run.events(ev.StepFailed)) > failures, "a failed step")
        (step,) = (int(line.split()[1]) for line in run.lines(1) if line.startswith("at "))
        run.wait_event(ev.StepFailed, step=step + 1)
        run.wait_training()
        run.punish("kill_one", "--group=1", "--fault=kill-comms-process")
        run.wait_event(ev.FaultSurvived)
        assert run.restarts() == [0, 2]
    assert_passes(run)


# A failed work is freed only by the garbage collector, which can run long after the reconfigure.
COLLECT_LATE = "import gc; gc.disable()"


@pytest.mark.smoke
@pytest.mark.parametrize(
    "process_group", ["baby-gloo", pytest.param(f"baby-{NCCL}", marks=ON_GPU, id="baby-nccl")]
)
def test_a_baby_group_trains_on_cleanly_long_after_its_faults(local, process_group):
    orders = Orders(local)
    orders.give("0-0-start", COLLECT_LATE)
    gpus = GPUS[:1] if process_group == "baby-nccl" else []
    flags = ["--replica-count=3", f"--process-group={process_group}"]
    run = start_example(local, orders, "train_torchft", *flags, args=["--step-secs=0"], gpus=gpus)
    run.wait_training()
    for attempt, fault in enumerate(["sigkill", "exception"], 1):
        run.punish("kill_one", "--group=2", f"--fault={fault}")
        run.wait_rejoined(group=2, attempt=attempt)
    for group, fault in [(1, "collective-error"), (0, "kill-comms-process")]:
        run.punish("kill_one", f"--group={group}", f"--fault={fault}")
        run.wait(lambda n=2 - group: len(run.events(ev.FaultSurvived)) == n, f"surviving {fault}")
    run.wait_training()

    failures = len(run.events(ev.StepFailed))
    orders.give("0-0", "gc.collect()")
    run.wait_training(steps=300)
    assert len(run.events(ev.StepFailed)) == failures and run.restarts() == [0, 0, 2]
    loss = "survivors drop the step in which a group is lost, because the process group is not"
    assert [each.startswith(loss) for each in run.status().warnings] == [True]
    assert assert_passes(run)["warnings"][0].startswith(loss)


CAPTURE = """
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    plain_allreduce(model[0].weight.data)
"""


@on_gpu
def test_an_allreduce_in_a_cuda_graph_is_a_clear_error(local):
    if not GPUS:
        pytest.skip("CUDA graphs need a GPU")
    local.env["CUDA_VISIBLE_DEVICES"] = GPUS[0]
    known = KnownRun(local, "ddp", "--device=cuda", flags=["--process-group=nccl"])
    known.strike(CAPTURE)
    assert "a CUDA graph is capturing an allreduce" in known.run.events(ev.WorkerFailed)[0].log_tail


OVERWRITE_AND_SHOW = f"""{AS_TORCHTITAN_DOES}
import torchft
os.environ["TORCH_FR_DUMP_TEMP_FILE"] = "/dev/null/no/directory/can/be/made/here"
def show(group, *args, create=torchft.ProcessGroupGloo._create_pg):
    names = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_DUMP_ON_TIMEOUT")
    print("made with", *(os.environ[name] for name in names))
    return create(group, *args)
torchft.ProcessGroupGloo._create_pg = show
"""


def test_neither_the_scripts_nccl_settings_nor_its_dump_directory_harm_torchft(local):
    orders = Orders(local)
    orders.give("0-0-start", OVERWRITE_AND_SHOW)
    run = local.train("--replica-count=1", "--", "--steps=3", orders.flag)
    assert run.exit_code() == 0
    assert "made with 0 0" in run.lines() and not run.events(ev.StepFailed)


TORCHS_OWN_GROUP = """
import torch.distributed as dist
def make_group(timeout):
    store = dist.PrefixStore("own", dist.TCPStore("127.0.0.1", {port}, is_master=False))
    own = dist.ProcessGroup(store, group, 2)
    backend = dist.ProcessGroupGloo(store, group, 2, enable_reconfigure=True)
    own._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    own._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return own
torchft.ProcessGroupGloo = make_group
"""


@pytest.mark.smoke
def test_what_is_lost_with_one_of_torchs_own_groups_is_said(local):
    store = pytest.importorskip("torch", "2.14").distributed.TCPStore(
        "127.0.0.1", 0, is_master=True
    )
    orders = Orders(local)
    for group in (0, 1):
        orders.give(f"{group}-0-start", TORCHS_OWN_GROUP.format(port=store.port))
    run = local.train("--", orders.flag)
    run.wait_training()
    run.assert_equal_weights()
    assert run.restarts() == [0, 0]
    for said in (local.cli("status").stdout, local.cli("report").stdout):
        said = " ".join(said.split())
        assert "survivors drop the step in which a group is lost, because the process" in said
        assert "survivors wait for a lost group until their process group's timeout" in said
