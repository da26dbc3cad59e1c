"""Group 0 saves the model. Whatever befalls it, the run gives that model or fails."""

import time

import pytest
import torch

from ftjobs.model import events as ev
from tests.harness import Orders
from tests.plain_run import digest_of, export, logged, start

STEPS = 30
DIE = "os.kill(os.getpid(), signal.SIGKILL)"
WAIT = "while not (args.orders / 'now').exists(): time.sleep(0.05)"


@pytest.fixture
def orders(local):
    return Orders(local)


def train(local, orders, *flags, args=(), out="final.pt"):
    own = [f"--steps={STEPS}", f"--out={local.directory / out}", orders.flag, *args]
    return start(local, *flags, "--", *own)


def assert_model_is_right(local, run):
    assert run.exit_code() == 0, run.output()
    model = torch.load(local.directory / "final.pt")
    assert logged(run, "done", group=1)[0] == (STEPS, digest_of(model["weights"].values()))
    assert model["step"] == STEPS == max(logged(run, "commit"))[0] == run.status().step


def test_a_group_0_that_is_killed_while_it_saves_saves_again(local, orders):
    orders.give("0-0-end", f"{WAIT}\n{DIE}")
    run = train(local, orders, args=["--check-after"])
    run.wait_event(ev.AttemptStopping, group=1, cause="completed")
    orders.give("now", "")
    assert_model_is_right(local, run)
    assert [each.group for each in run.events(ev.AttemptStarted, finale=True)] == [0]


def test_a_group_0_with_no_job_ends_on_a_finished_groups_nodes(local, orders):
    orders.give("0-0-end", "import psutil; psutil.Process().parents()[1].kill(); time.sleep(60)")
    run = train(local, orders, "--max-restarts=0", args=["--mode=local-sgd", "--step-secs=0.01"])
    assert_model_is_right(local, run)
    assert [each.group for each in run.events(ev.AttemptStarted, finale=True)] == [1]


def test_a_group_0_that_is_left_behind_at_the_end_gets_the_final_state(local, orders):
    hook = f"lambda *_: exec({WAIT!r} * (manager.current_step() == 10))"
    orders.give("0-0", f"adam.register_step_post_hook({hook})")
    run = train(local, orders, "--set=recovery.leave_behind_secs=0.3")
    run.wait_event(ev.AttemptStopping, group=1, cause="completed")
    orders.give("now", "")
    assert_model_is_right(local, run)
    assert run.events(ev.LeftBehind, group=0)


def test_a_save_that_keeps_raising_fails_the_run_and_the_state_can_be_exported(local, orders):
    budget = "--set=recovery.max_restarts_without_progress=1"
    run = train(local, orders, budget, out="missing/final.pt")
    assert run.exit_code() == 1
    assert "RuntimeError: Parent directory" in run.output()
    assert f"`ftjobs export {run.id} --to FILE` writes the state of step {STEPS}" in run.output()
    weights = export(local, run)["default"]["model"].values()
    assert logged(run, "done", group=1) == [(STEPS, digest_of(weights))]


def test_a_loop_that_will_not_end_commits_no_extra_step(local, orders):
    for target in ("0-0", "1-0"):  # only these attempts know when to end
        orders.give(target, "args.steps = 10")
    orders.give("0-0-end", DIE)
    run = train(local, orders, "--max-restarts=0")
    assert run.exit_code() == 1
    assert "with the final state it wants to train on" in run.output()
    assert "ftjobs export" in run.output()
    assert max(logged(run, "commit"))[0] == 10
    assert not (local.directory / "final.pt").exists()


WRITE = """
with open(os.devnull, "wb", buffering=0) as sink:
    while not (args.orders / "enough").exists():
        sink.write(bytes(1 << 18))
        time.sleep(0.05)
"""


@pytest.mark.parametrize("writes", [True, False])
def test_the_grace_ends_only_for_a_group_0_that_does_not_write(local, orders, writes):
    orders.give("0-0-end", WRITE if writes else "time.sleep(3600)")
    run = train(local, orders, "--set=recovery.finish_grace_secs=5", args=["--step-secs=0"])
    if writes:
        finished = run.wait_event(ev.AttemptStopping, group=1, cause="completed")
        run.wait(lambda: time.time() > finished.at + 7, "the grace to be over")
        orders.give("enough", "")
        assert_model_is_right(local, run)
    else:
        assert run.exit_code() == 1
        assert "it still ran 5 s after another group had finished" in run.output()
