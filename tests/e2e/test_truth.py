"""What `status` and the report say about bad gradients, stragglers, stalls and early exits."""

import json

from ftjobs.model import events as ev
from tests.harness import NO_SAVES, NO_TIMEOUT, SCRIPTS, Orders

ALWAYS_NAN = "model[2].bias.register_hook(lambda gradient: gradient * float('nan'))"


def live_status(run):
    return json.loads(run.site.cli("status", run.id, "--json").stdout)


def test_bad_gradients_are_kept_out_and_their_cause_is_found(local):
    orders = Orders(local)
    flags = ["--replica-count=3", "--nproc-per-node=2", "--verify", "--set=verify_every=5"]
    run = local.train(*flags, "--", NO_TIMEOUT, orders.flag)
    run.wait_training()

    run.punish("kill_one", "--group=1", "--rank=1", "--fault=nan")
    bad = run.wait_event(ev.BadGradients)
    run.wait_training()
    assert [event.step for event in run.events(ev.StepFailed)] == [bad.step]
    assert run.restarts() == [0, 0, 0]

    orders.give("2-0", ALWAYS_NAN)
    run.wait_rejoined(group=2, attempt=1)
    assert run.restarts() == [0, 0, 1]

    run.punish("kill_one", "--group=0", "--rank=1", "--fault=spike")
    spike = run.wait_event(ev.GradientSpiked)
    assert spike.dropped and run.wait_event(ev.StepFailed, step=spike.step)

    # As when the model has diverged. The groups begin in one step, so that none looks guilty.
    diverge = "model[2].bias.register_hook(lambda g: g / (manager.current_step() < STEP))"
    orders.give_for_one_step(["0-0", "1-0", "2-0"], diverge)
    assert run.exit_code() == 1
    assert "so the model or its data is at fault" in run.output()
    assert run.restarts() == [0, 0, 1]
    run.assert_equal_weights(rank=0)

    report, host = run.report(code=1), run.events(ev.AgentConnected)[0].host
    assert report["verdict"]["result"] == "pass"
    keys = ("cause", "fault", "group", "rank", "host", "restarted", "recovered")
    assert [tuple(map(incident.get, keys)) for incident in report["incidents"][:2]] == [
        ("bad-gradients", "nan", 1, 1, host, False, True),
        ("bad-gradients", None, 2, 0, host, True, True),
    ]
    assert (report["spikes"][0]["group"], report["spikes"][0]["rank"]) == (0, 1)
    assert local.cli("report", run.id, code=1).stdout.startswith("THE RUN FAILED: every group")


def test_equal_weights_fail_the_verdict_if_they_are_not_finite(local):
    """The run ends before its next comparison."""
    orders = Orders(local)
    flags = ["--verify", "--set=verify_every=10000", "--set=recovery.assist=false"]
    run = local.train(*flags, "--", orders.flag)
    run.wait_training(steps=6)
    orders.give("1-0", ALWAYS_NAN)
    orders.wait_taken("1-0")
    orders.give_for_one_step(["0-0", "1-0"], "args.steps = STEP")
    assert run.exit_code() == 4
    assert "verdict: fail: the state is not finite: default.model." in run.output()
    run.assert_equal_weights()


def test_a_loss_scaler_skips_its_own_steps(local):
    run = local.start(SCRIPTS / "loss_scaling.py", *local.lean_flags())
    assert run.exit_code() == 0
    # Its gradients overflow until the scale has been halved from 2**20 to 2**15.
    scales = [line for line in run.lines(0) if line.startswith("scale")]
    assert scales == [f"scale {2.0 ** max(19 - step, 15)}" for step in range(10)]
    assert not run.events(ev.StepFailed) and not run.report()["incidents"]


def test_a_straggler_a_stall_and_an_early_exit_are_named(local):
    orders = Orders(local)
    flags = ["--replica-count=3", "--detach", "--set=recovery.leave_behind_secs=3600"]
    flags += ["--set=recovery.finish_grace_secs=5", r"--set=curves.step=commit (\d+)"]
    run = local.train(*flags, "--", NO_TIMEOUT, orders.flag)
    run.wait_training(steps=30)
    host = run.events(ev.AgentConnected)[0].host

    orders.give("1-0", "args.step_secs *= 3")
    run.wait_event(ev.Straggling, group=1)
    assert f"group 1 on {host} is a straggler" in live_status(run)["warnings"][0]
    orders.give("1-0", "args.step_secs /= 3")
    run.wait_event(ev.StragglingEnded, group=1)

    gate = local.directory / "gate"
    orders.give("2-0", f"while not Path({str(gate)!r}).exists(): time.sleep(0.05)")
    run.wait(lambda: live_status(run)["state"] == "stalled", "the stall to show")
    stalled = live_status(run)
    assert stalled["secs_since_commit"] >= 5
    assert stalled["waiting_for"].startswith(f"group 2, whose rank 0 on {host} has been busy")
    assert "waiting for group 2" in local.cli("status", run.id).stdout
    gate.touch()

    orders.give("1-0", "raise SystemExit(0)")
    left = run.wait_event(ev.LeftEarly, group=1)
    run.punish("kill_one", "--group=0", "--fault=sigkill")
    run.wait_event(ev.StateHeld, group=0, attempt=1)
    run.wait(lambda: run.events(ev.StepCommitted)[-1].at > left.at + 5, "the grace to be over")
    last = orders.give_for_one_step(["0-0", "2-0"], "args.steps = STEP")
    assert run.wait_ended().state == "succeeded"
    assert f"at step {last} on 2 of 3 groups" in run.status().message

    report = run.report()
    quit_at = run.commits(1)[-1].step
    assert [(each["group"], each["step"]) for each in report["left_early"]] == [(1, quit_at)]
    slow = next(each for each in report["stragglers"] if each["group"] == 1)
    assert slow["host"] == host and slow["slowdown"] > 1.5 and slow["cost_secs"] > 0
    assert report["goodput"] < 1
    # This curve is the step itself. A busy machine may read two steps' lines at once.
    curve = report["curves"]["step"]
    assert sum(step == value for step, value in curve) > last / 2


def test_a_run_fails_if_too_few_are_left_by_an_early_exit(local):
    orders = Orders(local)
    run = local.train("--min-replicas=2", "--", NO_TIMEOUT, orders.flag)
    run.wait_training()
    orders.give("1-0", "raise SystemExit(0)")
    assert run.exit_code() == 1
    assert "group 1: it exited with code 0 at step" in run.status().message


def test_a_checkpoint_that_lacks_the_managers_state_is_named(local):
    orders = Orders(local)
    run = local.train(NO_SAVES, "--replica-count=1", "--", orders.flag)
    run.wait_training()
    orders.give("0-0-start", "torch.load('weights.pt')")
    orders.give("0-0", "torch.save(state_dict(), 'weights.pt'); os._exit(1)")
    assert run.exit_code() == 1
    assert "loaded weights.pt but came back at step 0: its checkpoint lacks" in run.output()
