"""What a newcomer sees of a live run, and the commands as they first type them."""

import json
import re
import urllib.request

from ftjobs.model import events as ev
from tests.harness import ROOT, Orders, wait_for

HOLD_BACK = "while not os.path.exists('wake'): time.sleep(0.05)"


def test_the_console_status_and_metrics_follow_a_run_through_the_loss_of_group_0(local):
    orders = Orders(local)
    punisher = local.spawn(
        "ftjobs", "punish", "kill_one", "--group=0", "--fault=SIGKILL", "--at-step=20"
    )
    wait_for(lambda: "waiting: for a run to start" in punisher.log.read_text(), "the punisher")
    orders.give("0-0-at-10", f"(args.orders / '0-0-start').write_text({HOLD_BACK!r})")
    flags = [*local.lean_flags(), "--set=metrics_port=0", "--set=scheduler=Local"]
    script = local.trainer().with_name("looped.py")
    run = local.start(script, *flags, "--", orders.flag, "--micro-secs=0.02")
    run.wait(lambda: '[group 1] {"step"' in run.output(), "group 1's lines")
    (local.directory / "wake").touch()
    back = r"group 0: back at step \d+, after [\d.]+ s; that cost the run [\d.]+ s"
    run.wait(lambda: re.search(back, run.output()), "word of its return")
    assert punisher.wait() == 0

    run.wait_training(steps=10)
    status = json.loads(local.cli("status", "--json").stdout)
    assert status["curves"].keys() == {"loss", "norm"} and status["losses"][0][0] == 1
    assert status["step_secs"] > 0.08 and 0 < status["goodput"] <= 1
    assert [(each["group"], each["back_after_secs"] > 0) for each in status["incidents"]] == [
        (0, True)
    ]
    url = re.search(r"metrics at (\S+)", run.output())[1]
    metrics = urllib.request.urlopen(url).read().decode()
    assert re.search(r'ftjobs_curve{name="loss"} \d', metrics)
    assert re.search(r"ftjobs_goodput \d", metrics) and re.search(r"_step_seconds \d", metrics)

    local.cli("set", "recovery.pause_at_step=1")
    run.wait(lambda: "waiting for recovery.pause_at_step" in run.output(), "word of the stall")
    run.stop()
    watched = local.cli("status", "--watch").stdout
    assert re.search(r"s a step, goodput [\d.]+%, ", watched)
    assert re.search(r"loss [\d.]+ [▁-█]{10,} [\d.]+", watched)
    assert "group 0: rank 0 was killed by SIGKILL; back after" in watched


NOISY = """
import atexit, os, sys, accelerate
class Leak:
    def __del__(self):
        raise OSError("a library's trouble at exit")
leak = Leak()
atexit.register(lambda: print("\\n".join(f"leaked object {n}" for n in range(99)), file=sys.stderr))
print("".join(f"\\r{n}%" for n in range(101)))
print("x" * 3_000_000 + "end", flush=True)
raise ValueError("the true cause")
"""


def test_a_failure_shows_its_exception_and_reading_commands_take_the_latest_run(local):
    (local.directory / "noisy.py").write_text(NOISY)
    (local.directory / "fine.py").write_text("")
    local.cli("run", "fine.py", "--scheduler=local", "--replica-count=1", *local.lean_flags())
    run = local.start("noisy.py", "--replica-count=1", "--max-restarts=0")
    assert run.exit_code() == 1 and not run.events(ev.Notice)
    assert run.output().splitlines()[-2] == "ValueError: the true cause"

    report = local.cli("report", code=1)
    assert f"this is the latest, {run.id}" in report.stderr
    assert "| ValueError: the true cause" in report.stdout and "leaked" not in report.stdout
    tail = local.cli("logs", "--tail=200").stdout.splitlines()
    assert tail[0].endswith("] 100%") and tail[1].endswith("xend") and len(tail[1]) < 5000
    assert "several runs fit" in local.cli("continue", code=2).stderr


def test_torchx_run_names_a_missing_script_in_one_sentence(local):
    command = ["torchx", "run", "-s", "local_cwd", f"{ROOT}/components/__init__.py:train"]
    refused = local.execute(*command, "--script=missing.py", code=2)
    assert "missing.py" in refused.stderr and "Traceback" not in refused.stderr
