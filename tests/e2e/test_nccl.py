"""The kill loop on NCCL. Groups share one GPU, or get one each where there are enough."""

import subprocess

import pytest

from ftjobs import events as ev
from ftjobs.config.model import RunConfig
from ftjobs.jobs.gpus import visible_gpus

GPUS = visible_gpus(RunConfig())
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not GPUS, reason="NCCL needs a GPU, and nvidia-smi shows none"),
]


def used_gpu_megabytes(gpus):
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output([*query, f"--id={','.join(gpus)}"]).split()))


@pytest.fixture(params=["shared", "separate"])
def gpus(request):
    if request.param == "separate" and len(GPUS) < 2:
        pytest.skip("separate GPUs need at least two")
    return GPUS[:1] if request.param == "shared" else GPUS[:3]


@pytest.mark.parametrize("process_group", ["nccl", "baby-nccl"])
def test_nccl_recovers_and_gives_its_memory_back(local, gpus, process_group):
    local.env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    flags = [
        "--replica-count=3",
        "--verify",
        "--set=verify_every=5",
        f"--process-group={process_group}",
    ]
    # With no padding a step is mostly its allreduce, so that is where kills land.
    run = local.start(*flags, "--", "--step-secs=0")
    run.wait_training(steps=20)
    level = used_gpu_megabytes(gpus)

    fault = "abort-comms" if process_group == "nccl" else "kill-comms-process"
    run.punish("kill_one", "--group=1", f"--fault={fault}")
    run.wait_event(ev.FaultSurvived)
    assert run.events(ev.StepFailed)

    # A heal begins with the quorum, so this strikes while the groups reconfigure.
    ambush = local.spawn("ftjobs", "punish", "kill_one", "--fault=sigkill", "--during=heal")
    while sum(run.restarts()) < 20 or ambush.poll() is None:
        attempt = run.restarts()[2]
        run.punish("kill_one", "--group=2", "--fault=sigkill")
        run.wait_rejoined(group=2, attempt=attempt + 1)
    run.wait_training(steps=20)

    assert ambush.returncode == 0 and run.restarts()[0] == 0
    assert used_gpu_megabytes(gpus) <= 1.1 * level
    run.stop()
    report = run.report()
    assert report["verdict"]["result"] == "pass" and report["versions"]["nccl"]
