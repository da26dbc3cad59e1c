"""Installs the kit, runs the GPU tests and the NCCL benchmark, and writes results.txt."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import sysconfig
import time
import uuid
import venv
from pathlib import Path

KIT = Path(__file__).resolve().parent.parent
RESULTS = KIT / "results.txt"
VENV = KIT / "venv"
PYTHON = VENV / "bin" / "python"
PYTEST = ["-m", "pytest", "-p", "pytest_timeout", "-p", "gpu_kit.failures", "-vv", "--tb=short"]
PYTEST += ["--no-header", "--no-summary", "--color=no", "-o", "console_output_style=times"]
# The tests must end by this part of the time limit, so that the benchmark gets the rest.
TESTS_SHARE = 0.65
# Agents and workers start sessions of their own, so a variable marks what the kit started.
MARK = f"FTJOBS_GPU_KIT_{uuid.uuid4().hex}"
# These would change what is installed or tested. The venv lists PYTHONPATH's entries itself.
_DROPPED = re.compile(r"(PIP|PYTEST)_.*|PYTHON(PATH|DONTWRITEBYTECODE)|FTJOBS_TEST_REHEARSE_ON_CPU")


def say(text: str) -> None:
    with RESULTS.open("a") as results:
        print(text, file=results)
    print(text, flush=True)


def environment(cpu: bool) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not _DROPPED.fullmatch(name)}
    if cpu:
        env |= {"FTJOBS_TEST_REHEARSE_ON_CPU": "1", "CUDA_VISIBLE_DEVICES": ""}
    elif "CUDA_VISIBLE_DEVICES" not in env:
        # In this order, CUDA and nvidia-smi agree on which GPU is the first.
        env |= {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return env | {
        MARK: "1",
        "CUDA_VISIBLE_DEVICES": env["CUDA_VISIBLE_DEVICES"].split(",")[0],
        "PIP_CONFIG_FILE": os.devnull,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPYCACHEPREFIX": str(KIT / "bytecode"),  # or Python would write into the image
        "PYTHONUNBUFFERED": "1",
    }


def create_venv() -> None:
    """It lists the image's paths: `system_site_packages` would miss torch in an image's venv."""
    venv.create(VENV, clear=True, symlinks=True)
    packages = VENV / "lib" / f"python{sysconfig.get_python_version()}" / "site-packages"
    (packages / "image.pth").write_text("\n".join(sys.path[1:]))


def kill_marked() -> bool:
    found = False
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if MARK.encode() in environ.read_bytes():
                os.kill(int(environ.parent.name), signal.SIGKILL)
                found = True
    return found


def stage(name: str, command: list[str | Path], env: dict[str, str], deadline: float) -> bool:
    say(f"\n== {name}")
    started = time.monotonic()
    with RESULTS.open("ab") as results, RESULTS.open(errors="replace") as echo:
        echo.seek(0, os.SEEK_END)
        process = subprocess.Popen(
            command, cwd=KIT, env=env, stdin=subprocess.DEVNULL, stdout=results, stderr=results
        )
        try:
            while (code := process.poll()) is None and time.monotonic() < deadline:
                print(echo.read(), end="", flush=True)
                time.sleep(0.2)
        finally:
            # A process that is stuck in the driver may never die.
            give_up = time.monotonic() + 5
            while kill_marked() and time.monotonic() < give_up:
                time.sleep(0.1)
        print(echo.read(), end="")
    outcome = "ran out of time" if code is None else f"exit code {code}"
    say(f"\n-- {name}: {outcome} after {time.monotonic() - started:.0f} s")
    return code == 0


def check(cpu: bool, repeats: int, limit_secs: int) -> list[str]:
    """Returns what went wrong."""
    started = time.monotonic()
    tests_end, end = started + TESTS_SHARE * limit_secs, started + limit_secs
    env = environment(cpu)
    create_venv()
    probe: list[str | Path] = [PYTHON, "-m", "gpu_kit.probe", "cpu" if cpu else "gpu"]
    if not stage("Versions", probe, env, tests_end):
        return ["this machine cannot run the kit, so nothing was tested"]

    wheels = sorted(KIT.glob("wheels/*.whl"))
    pip = next(KIT.glob("wheels/pip-*.whl")) / "pip"
    flags = ["--quiet", "--no-index", "--no-deps", "--ignore-installed", "--no-compile"]
    if not stage("Install", [PYTHON, pip, "install", *flags, *wheels], env, tests_end):
        return ["the install failed, so nothing was tested"]

    problems = []
    if not stage("Tests", [PYTHON, *PYTEST, "-m", "gpu", "tests/e2e/test_nccl.py"], env, tests_end):
        problems.append("the tests did not pass")
    elif not re.search(r"^=+ \d+ passed", RESULTS.read_text(errors="replace"), re.MULTILINE):
        problems.append("every test was skipped")

    benchmark = ["-m", "benchmarks.process_groups", f"--repeats={repeats}"]
    benchmark += ["gloo", "baby-gloo"] if cpu else []
    if not stage("Benchmark", [PYTHON, *benchmark], env, end):
        problems.append("the benchmark did not pass")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse on Gloo, with no GPU")
    parser.add_argument("--repeats", type=int, default=3, help="of each fault in the benchmark")
    parser.add_argument("--limit-secs", type=int, default=580, help="for everything together")
    options = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    what = "Gloo on the CPU, a rehearsal that says nothing about NCCL"
    what = what if options.cpu else "NCCL on one GPU"
    RESULTS.write_text("")
    say(f"ftjobs GPU kit: {what}\nCommit: {(KIT / 'COMMIT').read_text().strip()}")
    say(f"Started: {time.strftime('%Y-%m-%d %H:%M:%S %z')}")
    try:
        problems = check(options.cpu, options.repeats, options.limit_secs)
    except KeyboardInterrupt:
        problems = ["interrupted"]
    passed = f"{'REHEARSED' if options.cpu else 'PASS'}: {what}"
    say(f"\nRESULT: {'FAIL: ' + '; '.join(problems) if problems else passed}")
    sys.exit(1 if problems else 0)


if __name__ == "__main__":
    main()
