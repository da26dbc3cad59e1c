"""Brings a job's runner back when it dies. It imports little, since it only waits."""

import signal
import subprocess
import sys
import time
from pathlib import Path

from ftjobs.worker.processes import die_with_parent

CRASHED = 70

_MAX_QUICK_CRASHES = 5
_QUICK_SECS = 10


def supervise(run_dir: Path) -> int | None:
    """The runner's exit code, or None if it keeps crashing."""
    command = [sys.executable, "-m", "ftjobs.runner", f"--run-dir={run_dir}", "--supervised"]
    child: subprocess.Popen[bytes] | None = None
    signalled = False

    def pass_on(number: int, frame: object) -> None:
        nonlocal signalled
        signalled = True
        if child:
            child.send_signal(number)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, pass_on)
    quick_crashes = 0
    while quick_crashes < _MAX_QUICK_CRASHES:
        started = time.monotonic()
        child = subprocess.Popen(command, cwd=run_dir, preexec_fn=die_with_parent)
        code = child.wait()
        if signalled or (code >= 0 and code != CRASHED):
            return abs(code)
        is_quick = code == CRASHED and time.monotonic() - started < _QUICK_SECS
        quick_crashes = quick_crashes + 1 if is_quick else 0
    return None
