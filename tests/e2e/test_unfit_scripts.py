"""A script that cannot give the right model is told so, and keeps the state that was right."""

import pytest
import torch

from ftjobs import api
from ftjobs.model import events as ev
from tests.habit_run import start, tell
from tests.harness import Orders
from tests.plain_run import OFTEN, digest_of, digests, export, go_on, logged

STEPS = 40
PLAIN = """
import sys, time, torch
weight = torch.nn.Parameter(torch.ones(2))
optimizer = torch.optim.SGD([weight], lr=0.1)
for step in range(int(sys.argv[1])):
    weight.sum().backward()
    optimizer.step()
    time.sleep(0.1)
torch.save(weight, "plain.pt")
"""


# Or else it could end before the victim is back, and the victim would never train by its count.
DAWDLE_WHILE_ALONE = """
each_step.append(lambda step: step > 10 and manager.num_participants() == 1 and time.sleep(1))
"""


@pytest.mark.parametrize("victim", [0, 1])
def test_a_loop_that_counts_its_own_steps_ends_with_the_group_that_missed_none(local, victim):
    local.orders = Orders(local)
    local.orders.give(f"{victim}-0-start", "each_step.append(lambda step: step == 10 and die())")
    local.orders.give(f"{1 - victim}-0-start", DAWDLE_WHILE_ALONE)
    run = start(local, "counted", steps=STEPS)
    code, (right,) = run.exit_code(), logged(run, "done")
    assert right == max(digests(run).items()) and not run.events(ev.LeftEarly)
    state = export(local, run)
    assert (state["torchft"]["step"], digest_of(state["default"]["model"].values())) == right
    if victim == 0:
        assert code == 1 and not (local.directory / "final.pt").exists()
        assert "counts its own steps" in run.status().message
        assert "end its loop by `manager.current_step()`" in run.status().message
    else:
        assert code == 0 and torch.load(local.directory / "final.pt")["step"] == right[0] == STEPS


def test_it_does_not_train_past_its_end_after_a_total_loss_or_a_continue(local):
    first = start(local, "counted", flags=[OFTEN, "--replica-count=1"], steps=2000)
    first.wait(lambda: len(first.events(ev.StateSaved)) >= 2, "two saves")
    tell(first, [0], "each_step.append(lambda step: die())")
    assert first.exit_code() == 1 and "would train past its end" in first.output()
    second = go_on(local, first)
    assert second.exit_code() == 1 and "would train past its end" in second.output()

    # With its loop put right, it goes on from there.
    last = max(first.status().step, second.status().step) + 10
    third = go_on(local, second, "--", f"--steps={last}")
    assert third.exit_code() == 0 and max(digests(third)) == last and min(digests(third)) > 2


def test_a_script_without_torchft_runs_in_one_group_and_is_refused_in_two(local):
    (local.directory / "plain.py").write_text(PLAIN)
    flags = ["plain.py", *local.lean_flags(), "--set=recovery.startup_timeout_secs=60"]
    two = local.start(*flags, "--", "100000")
    assert two.exit_code() == 1 and "give --replica-count 1" in two.output()
    assert two.restarts() == [0, 0] and not (local.directory / "plain.pt").exists()
    assert "THE RUN FAILED" in local.cli("report", two.id, code=1).stdout

    one = local.start(*flags, "--replica-count=1", "--", "30")
    # Only now, because that limit is also on the start of the agents.
    one.wait(lambda: len(one.events(ev.AttemptStarted)) == 2, "the lighthouse and the group")
    api.Run(one.dir).set("recovery.startup_timeout_secs=0.5")
    assert one.exit_code() == 0 and one.restarts() == [0]
    assert (local.directory / "plain.pt").exists()


@pytest.mark.parametrize(
    ("steps", "words"), [(3, "ended before any fault was delivered"), (60, "has no verdict")]
)
def test_a_demo_that_proves_nothing_fails(local, steps, words):
    flags = [*local.lean_flags(), "--replica-count=2", "--no-verify"]
    assert words in local.cli("demo", *flags, "--", f"--steps={steps}", code=1).stderr


def test_a_loader_that_drops_the_optimizer_does_not_go_on_from_a_saved_state(local):
    flags = ["--replica-count=1", "--set=recovery.max_restarts_without_progress=0"]
    first = start(local, flags=flags, steps=3)
    assert first.exit_code() == 0
    first.orders.give("0-0-start", "adam.load_state_dict = lambda state: None")
    second = go_on(local, first, "--", first.orders.flag, "--steps=6")
    assert second.exit_code() == 1 and not digests(second)
    assert "registers default.adam.state.0.exp_avg, but its loader does not" in second.output()


NEVER_ASKS = """
import time, torch, torchft
model = torch.nn.Linear(2, 2)
manager = torchft.Manager(torchft.ProcessGroupGloo(), model.load_state_dict, model.state_dict, 1)
net = torchft.DistributedDataParallel(manager, model)
optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0.01))
def batches():
    while True:
        yield torch.ones(2)
for batch in batches():
    optimizer.zero_grad()
    net(batch).sum().backward()
    optimizer.step()
    time.sleep(0.05)
"""


def test_a_restarted_script_that_never_asks_for_its_step_is_noticed(local):
    (local.directory / "endless.py").write_text(NEVER_ASKS)
    run = local.start("endless.py", *local.lean_flags())
    run.wait_training()
    run.punish("kill_one", "--group=1", "--fault=sigkill")
    seen = run.wait_event(ev.OwnCountSeen, group=1, attempt=1)
    assert seen.step > 5 and not seen.where
