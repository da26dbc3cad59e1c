"""Real torchtitan, judged by its own weights. Without a GPU, its device is a stand-in.

CI runs the one case that is not marked `long`. `make test-torchtitan` runs them all.
"""

import statistics
import sys

import pytest

from ftjobs.model import events as ev
from tests.clusters.slurm_site import skip_or_fail
from tests.e2e.test_nccl import GPUS
from tests.harness import ROOT
from tests.titan_run import (
    CHECKPOINT_EVERY,
    HELPERS,
    INSTALLED,
    Titan,
    assert_the_loss_is_a_mean,
    seen,
)

pytestmark = [pytest.mark.torchtitan, pytest.mark.timeout(900)]
LONG = pytest.mark.long
VERSIONS = ["0.2.2", "0.4.0"]
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="no GPU is visible")]
STEPS_PER_COMMIT = {None: 1, "diloco": 5, "local_sgd": 5}


@pytest.fixture(autouse=True)
def installed():
    if not (INSTALLED / ".installed").exists():
        skip_or_fail("torchtitan is not installed; run `make torchtitan`")


def cases():
    for version in VERSIONS:
        for method in STEPS_PER_COMMIT:
            name, is_short = (
                f"{version}-{method or 'per-step'}",
                (version, method) == ("0.4.0", None),
            )
            yield pytest.param(version, method, False, id=name, marks=[] if is_short else LONG)
            yield pytest.param(version, method, True, id=f"{name}-nccl", marks=ON_GPU)


@pytest.mark.parametrize(("version", "method", "on_gpu"), list(cases()))
def test_it_trains_through_a_kill_a_total_loss_and_a_stop(local, version, method, on_gpu):
    titan, per_commit = Titan(local, version, on_gpu), STEPS_PER_COMMIT[method]
    semi_sync = [f"--semi-sync-method={method}"] if method else []
    run = local.start(*titan.flags(), *semi_sync, *titan.arguments(steps=1000))
    checkpoints = run.dir.checkpoints
    run.wait(lambda: list(checkpoints.glob("step-*/.metadata")), "a checkpoint")
    run.wait_training(steps=2)
    run.punish("kill_one", "--group=0", "--fault=sigkill")
    run.wait_rejoined(group=0, attempt=1, steps=2)
    assert run.events(ev.HealStarted, group=0, attempt=1) and run.restarts() == [1, 0]
    titan.assert_right(run)

    run.punish("kill_all")
    resumed = run.wait_event(ev.RollbackEnded).step
    run.wait_training(steps=2)
    run.stop()
    lost = run.events(ev.RollbackStarted)[0].step - resumed
    is_its_own = resumed * per_commit % CHECKPOINT_EVERY == 0
    assert resumed > 1 and (is_its_own or run.events(ev.StateSaved, step=resumed))
    report = run.report()
    assert (report["steps_lost"], report["verdict"]["result"]) == (lost, "pass")
    assert_the_loss_is_a_mean(run)
    undone = [row for row in seen(run, 1, attempt=0) if row["commit"] > resumed]
    redone = [batch for row in seen(run, 1, attempt=1) for batch in row["batches"]]
    assert all(row["batches"][0] == redone[0] for row in undone[:1])

    # Group 1 comes back from a checkpoint of the very step that group 0 is at, and does not heal.
    saved = run.status().step * per_commit
    steps = (saved // CHECKPOINT_EVERY + 2) * CHECKPOINT_EVERY
    flags = ["--min-replicas=2", "--env=DIE_AFTER_CHECKPOINT=1"]
    # Semi-sync trains on until its next sync.
    arguments = titan.arguments(steps - 2 * bool(method))
    later = local.watch(local.spawn("ftjobs", "continue", run.id, *flags, *arguments))
    assert later.exit_code() == 0, later.diagnosis()
    assert later.events(ev.GroupsGathered)[0].step * per_commit == saved
    assert later.restarts() == [0, 1] and not later.events(ev.HealStarted)
    titan.assert_right(run, later)
    titan.assert_same_end(later, steps)
    # Under semi-sync, so few syncs cannot tell the verdict which entries differ by design.
    assert later.report()["verdict"]["result"] == ("unknown" if method else "pass")

    assert not [line for line in later.lines() if "leaked" in line]
    assert (checkpoints / f"step-{steps}" / ".metadata").exists()
    assert not list(checkpoints.glob("ft-replicat-*"))
    assert len(list(checkpoints.glob("data-positions/group-0*/rank-0*/*"))) <= 10


SAVED_RATES = """
import sys, torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
dcp_to_torch_save(sys.argv[1], "whole.pt")
saved = torch.load("whole.pt", weights_only=False)["optimizer"]
print(*{value for key, value in saved.items() if key.endswith(".lr")})
"""


@LONG
@pytest.mark.parametrize("version", VERSIONS)
def test_a_checkpoint_has_the_schedules_rate_and_starts_a_fine_tuning(local, version):
    titan = Titan(local, version)
    first = local.start(*titan.flags(), *titan.arguments(steps=12))
    assert first.exit_code() == 0
    checkpoint = first.dir.checkpoints / "step-10"
    (at_ten,) = (row for row in seen(first, 0) if row["step"] == 10)
    rates = local.execute(sys.executable, "-c", SAVED_RATES, checkpoint).stdout
    assert float(rates) == pytest.approx(at_ten["scheduled"])

    tuning = local.start(*titan.flags(), *titan.arguments(steps=2, pretrained=checkpoint))
    assert tuning.exit_code() == 0
    starts = [seen(tuning, group)[0] for group in (0, 1)]
    assert [(each["step"], each["weights"]) for each in starts] == [(0, at_ten["weights"])] * 2

    def go_on(run, groups, steps):
        flags = [f"--replica-count={groups}", *titan.arguments(steps)]
        return local.watch(local.spawn("ftjobs", "continue", run.id, *flags))

    alone = go_on(first, groups=1, steps=14)
    assert alone.exit_code() == 0 and alone.status().step == 14
    batches = [batch for run in (first, alone) for row in seen(run, 0) for batch in row["batches"]]
    assert len(batches) == len(set(batches)) == 14 and "begins its share" not in alone.output()

    more = go_on(alone, groups=3, steps=1000)
    more.wait_event(ev.WorkerFailed, group=2)
    more.wait(lambda: "up to 2 groups of" in more.output(), "the remedy on the console")


@LONG
@pytest.mark.parametrize("version", VERSIONS)
def test_its_own_loader_reads_our_settings_in_every_mode(local, version):
    env = local.env | Titan(local, version).env
    local.execute(sys.executable, HELPERS / "check_loader.py", env=env)


@LONG
@pytest.mark.slurm
@pytest.mark.parametrize("version", VERSIONS)
def test_the_headline_commands_take_it_through_ten_faults_on_slurm(slurm, version):
    titan, steps = Titan(slurm, version), 280
    flags = [*titan.flags(), "--env=STEP_SECS=0.8"]  # so that it lasts for all the faults
    run = slurm.watch(
        slurm.spawn(sys.executable, ROOT / "runner.py", *flags, *titan.arguments(steps))
    )
    run.wait_training()
    loop = ["kill_loop", "--num-failures=10", "--mtbf-secs=2", "--seed=0"]
    punisher = slurm.spawn(sys.executable, ROOT / "punisher.py", *loop)
    assert punisher.wait(600) == 0, punisher.log.read_text()
    assert run.process.wait(600) == 0, run.diagnosis()
    assert len(run.events(ev.FaultDelivered)) == 10
    titan.assert_right(run)
    titan.assert_same_end(run, steps)
    losses = assert_the_loss_is_a_mean(run)
    assert statistics.mean(losses[-20:]) < statistics.mean(losses[:20]) - 1
    assert not slurm.cluster.queue()


@LONG
@pytest.mark.parametrize("version", VERSIONS)
def test_it_passes_the_check(local, version):
    titan = Titan(local, version)
    flags = [*local.run_flags(), *titan.flags(), *titan.arguments(steps=90)]
    assert "16 passed" in local.cli("check", *flags, timeout=850).stdout
