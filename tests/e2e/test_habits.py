"""Scripts as people write them end with the right model. Their own digests are the judge."""

import pytest
import torch

from ftjobs.model import events as ev
from tests.habit_run import finish, start, tell
from tests.plain_run import digests, logged
from tests.scripts import habits

# It overflows in the first round in which another group heals.
OVERFLOW_IN_A_HEAL = """
def factor(step):
    global factor
    if manager.num_participants() == between.size():
        return 1
    factor = lambda step: 1
    print("overflows")
    return float("inf")
"""


def test_a_scaler_and_local_state_heal_to_equal_weights(local):
    run = start(local, "scaler", "local-state", "late-zero-grad")
    run.wait_training(steps=10)  # the scale has grown
    run.punish("kill_one", "--group=1", "--fault=sigkill")
    run.wait_rejoined(group=1, attempt=1)

    # So long a start that the others wait for its quorum, and it heals in its first round.
    run.orders.give("1-0-start", "time.sleep(2)")
    tell(run, [0], OVERFLOW_IN_A_HEAL)
    tell(run, [1], "each_step.append(lambda step: die())")
    run.wait_rejoined(group=1, attempt=2)
    assert "overflows" in run.lines(0) and len(run.events(ev.HealStarted, attempt=2)) == 1
    assert run.events(ev.BadGradients, group=0)[0].scale and run.restarts() == [0, 2]

    tell(run, [1], "factor = lambda step: float('nan')")
    run.wait_rejoined(group=1, attempt=3)
    assert "alone, while the GradScaler's scale fell" in run.output()
    last = finish(run)
    assert run.exit_code() == 0
    assert sorted(digests(run)) == list(range(1, last + 1))
    verdict = run.report()["verdict"]
    assert verdict["result"] == "pass" and "default.model.norm.running_mean" in verdict["left_out"]
    assert {"default.position", "default.random"} < set(verdict["left_out"])
    assert "left out as local by design: default." in run.output()


def as_under_pytorchs_ddp(steps):
    """A layer that no group has used gets no gradient, and so no weight decay."""
    model = habits.first_model({"skipped-layers"})
    adam, by_step = torch.optim.AdamW(model.parameters(), lr=0.01), {}
    for step in range(steps):
        adam.zero_grad()
        for x, chance, target in (habits.batch(group, 0, step) for group in (0, 1)):
            ((model(x, chance) - target).pow(2).mean() / 2).backward()
        adam.step()
        by_step[step + 1] = habits.digest(model.parameters())
    return by_step


def test_skipped_layers_and_stray_calls_cost_neither_equal_weights_nor_a_timeout(local):
    """The group's timeout is 60 s, and so is the lighthouse's."""
    run = start(local, "skipped-layers", flags=["--set=recovery.leave_behind_secs=3600"])
    run.wait_training(steps=12)
    tell(run, [1], "optimizer.zero_grad()")
    run.wait_steps(3)
    calm = digests(run)
    assert calm == as_under_pytorchs_ddp(max(calm)) and not run.events(ev.StepFailed)

    # It has looked at its quorum, so the next call has to ask for a new one.
    tell(run, [1], "optimizer.zero_grad(); manager.num_participants()")
    failed = run.wait_event(ev.StepFailed)
    run.wait_steps(3)
    run.punish("kill_one", "--group=1", "--fault=sigkill")
    run.wait_rejoined(group=1, attempt=1, steps=10)
    finish(run)
    assert run.exit_code() == 0 and digests(run)
    never_used = torch.load(local.directory / "final.pt")["weights"]["blocks.2.weight"]
    assert never_used.equal(habits.first_model(set()).blocks[2].weight)
    (pause,) = (each for each in run.report()["pauses"] if each["step"] == failed.step)
    assert pause["secs"] > 1 and run.restarts() == [0, 1]
    assert f"Pause: step {failed.step} came" in local.cli("report").stdout

    # Its first forward pass ran on the weights that it had healed.
    losses = [float(line.split()[2]) for line in run.lines(1, 1) if line.startswith("loss ")]
    first = next(float(line.split()[2]) for line in run.lines(1, 0) if line.startswith("loss "))
    assert losses[0] < first / 2


@pytest.mark.parametrize("habit", [["fsdp"], ["fsdp", "late-zero-grad"], ["tensor-parallel"]])
def test_shards_heal_with_an_asynchronous_quorum(local, habit):
    run = start(local, *habit, flags=["--nproc-per-node=2"])
    run.wait_training()
    run.punish("kill_one", "--group=1", "--rank=1", "--fault=sigkill")
    run.wait_rejoined(group=1, attempt=1)
    finish(run, ranks=2)
    assert run.exit_code() == 0 and run.restarts() == [0, 1]
    assert digests(run, rank=0) != digests(run, rank=1)
    assert run.report()["verdict"]["result"] == "pass"


def test_ranks_that_never_average_fail_the_run_but_shards_of_their_own_do_not(local):
    flags = ["--nproc-per-node=2", "--replica-count=1"]
    run = start(local, flags=flags)
    assert run.exit_code() == 4
    assert "each trains a model of its own on part of the data" in run.output()
    assert digests(run, rank=0)[2] != digests(run, rank=1)[2]

    local.orders = run.orders
    run = start(local, "own-shards", flags=flags, steps=5)
    assert run.exit_code() == 0
    assert logged(run, "done", rank=0) != logged(run, "done", rank=1)


def test_scaling_gives_every_group_the_new_count(local):
    run = start(local, "sharded-data")
    run.wait_training()

    def counts(group):
        return [line.split()[1] for line in run.lines(group) if line.startswith("shards")]

    local.cli("scale", run.id, "--replica-count=3")
    run.wait(lambda: len(run.events(ev.TurnEnded, error=None)) == 2, "both old groups to restart")
    run.wait(lambda: counts(2), "the new group's start")
    assert [counts(group) for group in range(3)] == [["2", "3"], ["2", "3"], ["3"]]
    # The only group that is left restarts from its saved state.
    local.cli("scale", run.id, "--replica-count=1")
    run.wait_event(ev.StateHeld, group=0, attempt=2)
    run.stop()
    assert counts(0) == ["2", "3", "1"] and digests(run)
    assert run.report()["steps_lost"] == 0


def test_scaling_gives_every_group_the_new_count_in_its_arguments(local):
    run = start(local, "--step-secs=0.0{replica_count}", flags=["--replica-count=1"])
    run.wait_training()
    local.cli("scale", run.id, "--replica-count=2")
    run.wait_rejoined(group=0, attempt=1)
    tell(run, [0, 1], "print('secs', args.step_secs)")
    run.wait(lambda: sum("secs 0.02" in line for line in run.lines()) == 2, "both groups' word")
    assert run.restarts() == [1, 0] and digests(run)
