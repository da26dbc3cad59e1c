"""The others go on without a group that keeps them waiting, and nobody is killed for it."""

import json
import signal

import psutil

from ftjobs.model import events as ev
from tests.harness import NO_TIMEOUT, Orders

PATIENCE = ["--set=recovery.leave_behind_secs=1", "--set=recovery.hang_timeout_secs=3600"]
# Between two steps, the lighthouse would drop the group before anybody waited for it.
FREEZE_IN_THE_NEXT_STEP = """
def freeze(*_):
    hook.remove()
    manager.wait_quorum()
    os.kill(os.getpid(), signal.SIGSTOP)
hook = model.register_forward_pre_hook(freeze)
"""


def stay_until(gate):
    return f"while not Path({str(gate)!r}).exists(): time.sleep(0.05)"


def wait_left_behind(run, group):
    run.wait(lambda: run.status().groups[group].state == "behind", f"group {group} to be behind")
    run.wait_steps()
    return run.events(ev.LeftBehind, group=group)[-1]


def test_a_group_that_is_busy_frozen_or_slow_to_start_is_left_behind_and_heals(local):
    orders = Orders(local)
    flags = ["--replica-count=3", "--nproc-per-node=2", "--verify", "--set=verify_every=5"]
    run = local.train(*flags, *PATIENCE, "--", NO_TIMEOUT, orders.flag)
    run.wait_training()

    # One rank evaluates alone.
    orders.give("1-1", stay_until(gate := local.directory / "evaluated"))
    assert wait_left_behind(run, 1).rank == 1
    shown = json.loads(local.cli("status", run.id, "--json").stdout)["groups"][1]
    assert "rank 1 kept the others waiting" in shown["detail"]
    gate.touch()
    run.wait_training()
    assert not run.events(ev.StepFailed)

    # The frozen rank's neighbour may still reduce, and then the others must drop that one step.
    pid = int(run.lines(2, attempt=0, rank=0)[0].removeprefix("pid "))
    orders.give("2-0", FREEZE_IN_THE_NEXT_STEP)
    assert wait_left_behind(run, 2).rank == 0
    psutil.Process(pid).send_signal(signal.SIGCONT)
    run.wait_training()
    assert run.restarts() == [0, 0, 0] and len(run.events(ev.StepFailed)) <= 1

    # A restarted group compiles in its first step, after it has joined the quorum.
    gate = local.directory / "compiled"
    before_forward = "torch.nn.modules.module.register_module_forward_pre_hook"
    for rank in (0, 1):
        orders.give(f"0-{rank}-start", f"{before_forward}(lambda *_: exec({stay_until(gate)!r}))")
    run.punish("kill_one", "--group=0", "--fault=sigkill")
    assert wait_left_behind(run, 0).attempt == 1
    gate.touch()
    run.wait_training()
    assert run.restarts() == [1, 0, 0]

    run.assert_equal_weights(rank=0)
    run.assert_equal_weights(rank=1)
    run.stop()
    report = run.report()
    assert report["verdict"]["result"] == "pass"
    absences = report["left_behind"]
    assert {each["group"] for each in absences} == {0, 1, 2}
    assert all(each["came_back"] and each["secs"] > 0 for each in absences)
    assert "Left behind: group 1 at step" in local.cli("report", run.id).stdout


def test_a_joint_pause_is_waited_out_and_a_slow_group_is_not_dropped_for_ever(local):
    orders = Orders(local)
    run = local.train("--replica-count=3", *PATIENCE, "--", NO_TIMEOUT, orders.flag)
    run.wait_training()

    at = orders.give_for_one_step(
        ["0-0", "1-0", "2-0"],
        "plain_step = inner.step\n"
        "inner.step = lambda: (plain_step(), time.sleep(3 * (step == STEP)))",
    )
    run.wait(lambda: run.status().step > at + 5, "the pause to be over")
    assert not run.events(ev.LeftBehind)

    # Its first slow step lasts until it is noticed. One that was missed would count as its pace.
    held = stay_until(gate := local.directory / "noticed")
    orders.give(
        "2-0", f"args.step_secs = 1.8; model.register_forward_pre_hook(lambda *_: exec({held!r}))"
    )
    run.wait_event(ev.LeftBehind, group=2)
    gate.touch()
    run.wait_training(steps=4)
    assert len(run.events(ev.LeftBehind)) <= 2 and run.restarts() == [0, 0, 0]
    run.assert_equal_weights()


def test_a_laggard_finishes_its_save_although_the_others_have_ended(local):
    orders = Orders(local)
    run = local.train("--replica-count=2", *PATIENCE, "--", NO_TIMEOUT, orders.flag)
    run.wait_training()
    orders.give("1-0", f"{stay_until(gate := local.directory / 'written')}\nprint('saved')")
    wait_left_behind(run, 1)
    orders.give("0-0", "args.steps = 0")
    run.wait_event(ev.JobEnded, group=0)
    gate.touch()
    assert run.exit_code() == 0
    assert "saved" in run.lines(1) and "group 1 was left behind" in run.status().message


def test_overlapping_kills_hangs_and_pauses_never_make_the_groups_differ(local):
    settings = ["--set=recovery.leave_behind_secs=0.5", "--set=recovery.hang_timeout_secs=5"]
    flags = ["--replica-count=4", "--nproc-per-node=2", "--verify", "--set=verify_every=3"]
    budget = "--set=recovery.max_restarts_without_progress=100"
    run = local.train(*flags, *settings, budget, "--", NO_TIMEOUT)
    run.wait_training()
    loop = ["ftjobs", "punish", "kill_loop", "--run", run.id, "--duration-secs=15"]
    punishers = [
        local.spawn(*loop, "--mtbf-secs=1.5", "--fault=sigkill", "--seed=1"),
        local.spawn(
            *loop, "--mtbf-secs=3", "--fault=pause=3,deadlock=1", "--fault-secs=4", "--seed=2"
        ),
    ]
    assert [punisher.wait(120) for punisher in punishers] == [0, 0]
    run.wait_training(steps=10)
    assert len(run.events(ev.FaultDelivered)) >= 5
    run.assert_equal_weights(rank=0)
    run.assert_equal_weights(rank=1)
    run.stop()
    assert run.report()["verdict"]["result"] == "pass"
