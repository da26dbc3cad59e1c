"""One group goes wrong in silence. The run repairs it, or says that it could not."""

import json

import torch

from ftjobs.model import events as ev
from tests.habit_run import finish, start, tell
from tests.harness import Orders
from tests.plain_run import digest_of, export, logged

FLIP = "model.head.weight.data[1, 2] += 0.5"
# That step is not one of the regular comparisons.
FLIP_IN_THE_LAST_STEP = f"""
args.steps = STEP // 10 * 10 + 15
if group == 0:
    each_step.append(lambda step: step == args.steps - 1 and exec({FLIP!r}))
    (args.orders / "0-0-start").write_text("args.steps = %d" % args.steps)
"""
LAST_BITS = """
def round_otherwise(step):
    for weight in model.parameters():
        weight.data = weight.data.nextafter(torch.randn_like(weight))
each_step.append(round_otherwise)
"""


def differing_steps(run):
    by_step = {}
    for step, digest in logged(run, "commit"):
        by_step.setdefault(step, set()).add(digest)
    return sorted(step for step, found in by_step.items() if len(found) > 1)


def spike(run, groups, times, factor):
    """Returns the step in whose first `times` tries those groups' loss is that much larger."""
    code = f"tries = iter([{factor}] * {times})\n"
    code += "factor = lambda step: next(tries, 1) if step == STEP - 1 else 1"
    step = run.orders.give_for_one_step([f"{group}-0" for group in groups], code)
    run.wait(lambda: run.status().step > step + 8, "the steps after the spike")
    return step


def test_spikes_are_dropped_and_a_corrupt_group_is_healed(local):
    told = local.directory / "told"
    flags = ["--replica-count=3", f"--set=notify.command=cat >> {told}", "--set=verify_every=10"]
    run = start(local, "pg-transport", flags=flags)
    run.wait_training(steps=12)

    lone = spike(run, [1], times=1, factor=1e12)
    assert [each.step for each in run.events(ev.StepFailed)] == [lone]
    hard, shared = spike(run, [1], 1, factor=50), spike(run, [0, 1, 2], 1, factor=1e5)
    assert not run.events(ev.StepFailed, step=hard) + run.events(ev.StepFailed, step=shared)
    again = spike(run, [2], times=9, factor=1e5)
    assert len(run.events(ev.StepFailed, step=again)) == 1
    spikes = [(each.group, each.step, each.dropped) for each in run.events(ev.GradientSpiked)]
    assert [each for each in spikes if each[1] != hard] == [
        (1, lone, True),
        (2, again, True),
        (2, again, False),
    ]
    assert not differing_steps(run)

    run.punish("kill_one", "--group=0", "--fault=corrupt")
    found = run.wait_event(ev.StateDiffered)
    assert (found.suspects, found.entries) == ([0], ["default.model.blocks.0.weight"])
    run.wait(lambda: told.exists() and told.read_text(), "a notification")
    assert json.loads(told.read_text())["event"] == "differs"
    run.wait(lambda: "group 0: default.model.blocks.0.weight differs" in run.output(), "a line")
    run.wait_training()

    # Group 0 goes wrong once more in the very last step, and has saved its model by then.
    run.orders.give("0-0-end", "while not (args.orders / 'saved').exists(): time.sleep(0.05)")
    chosen = run.orders.give_for_one_step(["0-0", "1-0", "2-0"], FLIP_IN_THE_LAST_STEP)
    last = chosen // 10 * 10 + 15
    run.wait_event(ev.StateSaved, step=last)  # by another group
    run.orders.give("saved", "")
    assert run.exit_code() == 0, run.output()
    right = logged(run, "done", group=1)[0]
    saved = torch.load(local.directory / "final.pt")
    assert (saved["step"], digest_of(saved["weights"].values())) == right
    assert digest_of(export(local, run)["default"]["model"].values()) == right[1]

    report, (*touched, final) = run.report(), differing_steps(run)
    repair = report["incidents"][0]
    assert (repair["cause"], repair["fault"], repair["group"]) == ("diverged", "corrupt", 0)
    assert repair["host"] and repair["recovered"] and not repair["restarted"]
    first, until = map(int, repair["detail"].rpartition(" steps ")[2].split(" to "))
    assert first <= min(touched) and max(touched) <= until and final == last
    assert report["verdict"]["result"] == "pass" and report["spikes"][0]["dropped"]


def test_last_bits_are_only_reported_and_a_tie_ends_as_one_model_that_fails(local):
    run = start(local, flags=["--set=verify_every=5"])
    run.wait_training()
    tell(run, [1], LAST_BITS)
    run.wait(lambda: len(run.events(ev.StateCompared, last_bits=True)) > 3, "some comparisons")
    assert differing_steps(run) and not run.events(ev.StateDiffered)
    assert "it differs in its last bits" in run.report()["verdict"]["reason"]

    tell(run, [1], f"each_step.clear(); {FLIP}")
    assert run.wait_event(ev.StateDiffered).why == "undecided"
    run.wait_event(ev.HealStarted)
    run.wait_training()
    finish(run)
    assert run.exit_code() == 4 and "nothing tells which is right" in run.output()
    assert logged(run, "done", group=0) == logged(run, "done", group=1)


def test_what_group_0_does_to_its_model_after_training_is_no_difference(local):
    local.orders = Orders(local)
    local.orders.give("0-0-end", "for weight in model.parameters(): weight.data.mul_(0.5)")
    local.orders.give("1-0-end", "torch.no_grad()(lambda: model.head.bias.zero_())()")
    run = start(local, steps=20)
    assert run.exit_code() == 0 and "verdict: pass" in run.output()
    assert logged(run, "done", group=0) != logged(run, "done", group=1)
    assert not run.events(ev.StateDiffered)
