"""Every bundled workload survives the punisher, and DiLoCo matches its closed form."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from ftjobs.model import events as ev
from tests.harness import ROOT, SCRIPTS
from tests.scripts.diloco_closed_form import expected_lines

# The script, the flags that must select it, and its faults. The demo below runs train_ddp.py.
WORKLOADS = {
    "hsdp": (["--nproc-per-node=2"], ["sigkill", "collective-error"]),
    "local_sgd": (["--semi-sync-method=local_sgd"], ["sigkill", "collective-error"]),
    "diloco": (["--enable-semi-sync=true", "--num-fragments=3"], ["sigkill", "collective-error"]),
}


@pytest.mark.smoke
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_bundled_workload_survives_and_passes(local, name):
    flags, faults = WORKLOADS[name]
    assert f"train_{name}.py" in local.cli("run", "--scheduler=local", "--dry-run", *flags).stdout
    flags = flags if name == "hsdp" else [*flags, *local.lean_flags()]
    run = local.start("--verify", *flags, "--", "--step-secs=0.04", "--timeout-secs=3600")
    run.wait_training(steps=6)
    for number, fault in enumerate(faults):
        run.punish("kill_one", "--group=1", f"--fault={fault}")
        if fault == "sigkill":
            run.wait_rejoined(group=1, attempt=1)
        else:
            run.wait_event(ev.FaultSurvived, fault=number)
            run.wait_training()
    assert run.restarts() == [0, faults.count("sigkill")]
    run.stop()
    report = run.report()
    assert report["verdict"]["result"] == "pass"
    assert all(0 < loss < 10 for _, loss in report["curves"]["loss"])
    if name == "diloco":  # the collective error lost that sync and nothing else
        since = run.events(ev.FaultInjected)[-1].at
        assert len([event for event in run.events(ev.StepFailed) if event.at > since]) == 1
        assert not [event for event in run.events(ev.HealStarted) if event.at > since]


def diloco_lines(run, group, attempt=0):
    return [json.loads(line) for line in run.lines(group, attempt) if line.startswith("{")]


def test_diloco_reproduces_its_closed_form(local):
    """One run for all six cases, since starting a run costs more than a case."""
    cases = [(delay, alpha) for delay in (0, 1) for alpha in (0, 0.5, 1)]
    script = local.directory / "all_cases.py"
    script.write_text(
        "import runpy, sys\n"
        f"for n, (delay, alpha) in enumerate({cases}):\n"
        "    sys.argv[1:] = [f'--delay={delay}', f'--alpha={alpha}', f'--first-sync={4 * n}']\n"
        f"    runpy.run_path({str(SCRIPTS / 'constant_diloco.py')!r}, run_name='__main__')\n"
    )
    run = local.start(script, *local.lean_flags(), "--min-replicas=2")
    assert run.exit_code() == 0
    expected = [line for delay, alpha in cases for line in expected_lines(delay, alpha, 4)]
    assert diloco_lines(run, 0) == diloco_lines(run, 1) == expected


def test_diloco_ends_equal_after_a_kill_and_a_long_interval_is_no_hang(local):
    run = local.start(
        *(
            SCRIPTS / "constant_diloco.py",
            *local.lean_flags(),
            "--min-replicas=2",
            "--set=recovery.hang_timeout_secs=0.8",
        ),
        *("--", "--delay=1", "--alpha=0.5", "--syncs=4", "--step-secs=0.4", "--die-at-second-sync"),
    )
    assert run.exit_code() == 0
    assert run.restarts() == [0, 1] and not run.events(ev.HangDetected)
    ends = [diloco_lines(run, 0)[-1], diloco_lines(run, 1, attempt=1)[-1]]
    assert ends[0]["global"] == ends[1]["global"] and ends[0]["syncs"] == 4


@pytest.fixture(scope="session")
def stable_torchft(tmp_path_factory):
    """First on PYTHONPATH, it hides the nightly."""
    target = tmp_path_factory.mktemp("torchft-stable")
    pip_install(target, "torchft==0.2.0")
    return target


def test_survivors_live_on_stable_torchft(local, stable_torchft):
    local.env["PYTHONPATH"] = str(stable_torchft)
    run = local.start("--verify", "--replica-count=3", "--", "--timeout-secs=3600")
    run.wait_training(steps=6)
    for attempt in (1, 2, 3):
        run.punish("kill_one", "--group=2", "--fault=sigkill")
        run.wait_rejoined(group=2, attempt=attempt)
    assert run.restarts() == [0, 0, 3] and not run.events(ev.Notice)
    run.stop()
    report = run.report()
    assert (report["versions"]["torchft"], report["verdict"]["result"]) == ("0.2.0", "pass")


def pip_install(target, source):
    install = ["pip", "install", "--no-deps", "--no-build-isolation", f"--target={target}", source]
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    return {path.relative_to(target) for path in (target / "ftjobs").rglob("*") if path.is_file()}


def test_the_demo_runs_from_a_wheel_and_a_git_install_is_the_same(local):
    clone = local.directory / "clone"
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT).split(b"\0")[:-1]
    clone.mkdir()
    subprocess.run(["cp", "--parents", "--no-dereference", *tracked, clone], cwd=ROOT, check=True)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        subprocess.run(["git", *command], cwd=clone, check=True, capture_output=True)
    # By way of an sdist, which is what `build` does.
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", clone], check=True, capture_output=True
    )
    installed = local.directory / "installed"
    from_wheel = pip_install(installed, next(clone.glob("dist/*.whl")))
    assert from_wheel == pip_install(local.directory / "from-git", f"git+file://{clone}")

    local.env["PYTHONPATH"] = str(installed)
    demo = [sys.executable, installed / "bin" / "ftjobs", "demo"]
    assert f"{installed}/ftjobs/examples/train_ddp.py" in local.execute(*demo, "--dry-run").stdout
    summary = local.execute(*demo).stdout
    assert "4 recovered" in summary and "Verdict: PASS" in summary
    first, last = map(float, summary.split("The loss went from ")[1].split(".\n")[0].split(" to "))
    assert last < first - 1
    (run_id,) = os.listdir(local.home)
    done = [line for line in local.cli("logs", run_id).stdout.splitlines() if " done step " in line]
    assert len(done) == 3 and len({line.split()[-1] for line in done}) == 1


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_readmes_commands_work_twice_in_a_row_from_a_wheel(local):
    clone, installed = local.directory / "clone", local.directory / "installed"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    pip_install(installed, clone)
    shutil.copytree(clone / "examples", local.directory / "examples")
    local.env |= {"PYTHONPATH": str(installed), "PATH": f"{installed}/bin:{local.env['PATH']}"}
    block = (ROOT / "README.md").read_text().split("```")[1].splitlines()
    commands = [line for line in block if line.startswith("ftjobs ")]
    for command in commands * 2:
        output = local.execute("sh", "-c", command, timeout=400).stdout
    assert len(commands) == 6 and "Verdict: PASS" in output
