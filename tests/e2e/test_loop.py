"""`ftjobs.loop` gives the same steps and the same model, whatever fails."""

import collections
import sys

import pytest
import torch

from ftjobs.model import events as ev
from tests.harness import ROOT, Orders
from tests.loop_run import DIE, SLEEP, assert_same_steps, by_step, records, start, without_ftjobs
from tests.plain_run import OFTEN, go_on

ALL = ("epoch", "samples", "loss", "weights")


def assert_saved_alike(site, rtol=0, atol=0):
    ours, theirs = (torch.load(site.directory / name) for name in ("final.pt", "alone.pt"))
    torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol)


def leaders_at_the_end(run):
    groups = range(len(run.status().groups))
    return [g for g in groups for each in records(run.lines(g), "done") if each["leader"]]


@pytest.mark.smoke
def test_an_exact_run_has_the_bits_of_one_process_through_every_kind_of_trouble(local):
    orders = Orders(local)
    args = ["--", orders.flag, "--exact", "--micro-secs=0.02", "--workers=1"]
    flags = ["--replica-count=3", "--verify", OFTEN, "--set=recovery.leave_behind_secs=1"]
    first = start(local, *flags, *args)
    first.wait_training(steps=10)
    orders.give("0-0", DIE)
    first.wait_rejoined(group=0, attempt=1)
    for fault in ("nan", "collective-error"):
        failures = len(first.events(ev.StepFailed))
        first.punish("kill_one", "--group=1", f"--fault={fault}")
        first.wait(lambda n=failures: len(first.events(ev.StepFailed)) > n, f"the {fault}")
        first.wait_training()
    orders.give("1-0", "batch[2].add_(1e9)")  # its sum is wrong, so it must not be kept
    first.wait_event(ev.GradientSpiked, dropped=True)
    orders.give("2-0", SLEEP)
    orders.wait_taken("2-0")
    first.wait_steps()
    (local.directory / "wake").touch()
    first.wait_training()
    local.cli("scale", first.id, "--replica-count=2")
    first.wait_steps()
    assert first.restarts()[:2] == [1, 0]
    first.punish("kill_all", "--fault=sigkill")
    first.wait_event(ev.RollbackEnded)
    first.wait_training()
    first.stop()

    steps = f"--steps={first.status().step + 10}"
    second = go_on(local, first, "--replica-count=2", "--nproc-per-node=2", *args, steps)
    assert second.exit_code() == 0
    alone = without_ftjobs(local, "--exact", steps)
    assert_same_steps(first.lines() + second.lines(), alone, *ALL)
    assert_saved_alike(local)
    assert len(leaders_at_the_end(second)) == 1
    assert first.report()["verdict"]["result"] == second.report()["verdict"]["result"] == "pass"
    assert not first.events(ev.StateDiffered) and not first.events(ev.Notice)


def test_survivors_compute_only_the_dead_groups_share_and_one_leader_logs(local):
    orders = Orders(local)
    # It stays away, so that the others have to take over.
    orders.give("0-0-at-12", f"(args.orders / '0-0-start').write_text({SLEEP!r}); {DIE}")
    orders.give("1-0-after-20", "time.sleep(5)")  # as for an evaluation, which keeps it the lead
    args = ["--steps=25", "--evaluate"]
    flags = ["--replica-count=3", "--set=recovery.leave_behind_secs=3"]
    run = start(local, *flags, "--", orders.flag, *args)
    assert run.exit_code() == 0

    alone = without_ftjobs(local, *args)
    assert_same_steps(run.lines(), alone, "epoch", "samples")
    losses = {step: loss for step, [loss, _] in by_step(run.lines(), "loss", "weights").items()}
    assert losses == pytest.approx({e["step"]: e["loss"] for e in records(alone)}, rel=1e-3)
    logged = records(run.lines())
    computed = [i for e in logged if e["step"] == 12 for batch in e["computed"] for i in batch]
    assert sorted(computed) == by_step(alone, "samples")[12][0]
    leaders = [(e["step"], g) for g in range(3) for e in records(run.lines(g)) if e["leader"]]
    assert leaders == [(step, int(step >= 12)) for step in range(1, 26)]
    assert leaders_at_the_end(run) == [1] and not run.events(ev.AttemptStarted, finale=True)
    curves = run.report()["curves"]
    assert dict(curves["loss"]) == pytest.approx(losses, rel=1e-5) and len(curves["norm"]) == 25
    first_epoch = collections.Counter(i for e in records(alone)[:5] for i in e["samples"])
    assert first_epoch == collections.Counter(range(101))


@pytest.mark.parametrize("ending", ["--stop-at=15", "--break-at=15"])
def test_the_model_is_saved_though_a_new_leader_dies_at_an_early_end(local, ending):
    orders = Orders(local)
    # Group 0 loses the lead, and is back before the end.
    orders.give("0-0-at-4", SLEEP)
    orders.give("1-0-after-6", "open('wake', 'w'); args.micro_secs = 0.05")
    orders.give("1-0-end", DIE)
    flags = ["--replica-count=2", "--set=recovery.leave_behind_secs=3"]
    run = start(local, *flags, "--", orders.flag, "--exact", ending)
    assert run.exit_code() == 0
    assert run.events(ev.LeadChanged, group=1, leads=True)
    assert len(run.events(ev.AttemptStarted, finale=True)) == len(leaders_at_the_end(run)) == 1
    assert_same_steps(run.lines(), without_ftjobs(local, "--exact", "--steps=15"), *ALL)
    assert_saved_alike(local)


@pytest.mark.smoke
def test_sharded_groups_have_the_bits_of_one_under_torchrun(local):
    orders = Orders(local)
    orders.give("1-1-at-4", DIE)
    args = ["--exact", "--fsdp", "--evaluate", "--batch-size=19"]
    flags = ["--nproc-per-node=2", "--verify"]
    first = start(local, *flags, "--", orders.flag, *args, "--micro-secs=0.1")
    first.wait_rejoined(group=1, attempt=1)
    first.stop()
    last = first.status().step
    alone = without_ftjobs(local, *args, f"--steps={last + 6}", ranks=2)
    assert_same_steps(first.lines(), alone, *ALL, last=last)
    assert first.report()["verdict"]["result"] == "pass"

    flags = ["--replica-count=1", "--nproc-per-node=3"]
    second = go_on(local, first, *flags, "--", *args, f"--steps={last + 6}")
    assert second.exit_code() == 0
    assert_same_steps(first.lines() + second.lines(), alone, "epoch", "samples")
    assert_saved_alike(local, rtol=1e-3, atol=1e-4)  # other ranks round their sums otherwise


def test_a_scaler_and_more_ranks_than_micro_batches_change_no_bit(local):
    orders = Orders(local)
    orders.give("1-0-after-8", DIE)
    args = ["--exact", "--scaler", "--batch-size=7"]
    run = start(local, "--nproc-per-node=2", "--", orders.flag, *args, "--micro-secs=0.05")
    run.wait_rejoined(group=1, attempt=1)
    run.stop()
    alone = without_ftjobs(local, *args, f"--steps={run.status().step}")
    assert_same_steps(run.lines(), alone, *ALL)
    assert run.events(ev.BadGradients) and run.restarts() == [0, 1]
    assert any(not each["computed"] for each in records(run.lines()))


def test_a_slow_group_is_a_straggler_though_the_shares_are_uneven(local):
    orders = Orders(local)
    orders.give("2-0", "args.micro_secs = 0.12")
    run = start(
        local, "--replica-count=3", "--", orders.flag, "--batch-size=12", "--micro-secs=0.02"
    )
    run.wait_event(ev.Straggling, group=2)


def test_groups_that_are_given_different_settings_are_refused(local):
    flags = ["--set=recovery.max_restarts=0", "--min-replicas=2"]
    run = start(local, *flags, "--", "--batch-size=1{replica_id}")
    assert run.exit_code() == 1 and not records(run.lines())
    assert "give every rank the whole dataset and equal settings" in run.output()


def test_the_guides_script_gives_one_model_before_and_after_its_port(local):
    diff = (ROOT / "docs" / "from-torchrun.md").read_text().split("```")[1].splitlines()[1:]
    for name, dropped in {"before.py": "+", "after.py": "-"}.items():
        kept = (line[1:] for line in diff if not line.startswith(dropped))
        (local.directory / name).write_text("\n".join(kept))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    local.execute(*torchrun, "before.py", env=local.env | local.lean_env())
    (local.directory / "final.pt").rename(local.directory / "alone.pt")
    assert local.start("after.py", *local.lean_flags()).exit_code() == 0
    assert_saved_alike(local, atol=1e-4)


def test_groups_of_two_nodes_train_without_the_hooks_help(local):
    orders = Orders(local)
    orders.give("1-1-after-5", DIE)
    flags = ["--nodes=2", "--set=recovery.assist=false", "--min-replicas=2"]
    args = ["--exact", "--steps=8"]
    run = start(local, *flags, "--", orders.flag, *args)
    assert run.exit_code() == 0 and run.restarts() == [0, 1]
    assert_same_steps(run.lines(), without_ftjobs(local, *args), *ALL)


def test_a_failed_roll_call_keeps_nobody_waiting(local):
    """It is a round's first allreduce, so the others have nothing to fail in but their wait."""
    run = start(local, "--replica-count=3", "--set=recovery.pause_at_step=5")
    run.wait(lambda: run.status().step == 5, "the pause")
    run.punish("kill_one", "--group=1", "--fault=collective-error")
    local.cli("set", "recovery.pause_at_step=8")
    run.wait(lambda: run.status().step == 8, "the next steps")
    assert len(run.events(ev.StepFailed)) == 1 and not run.events(ev.LeftBehind)
