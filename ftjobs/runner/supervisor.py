"""Brings a job's runner back when it dies. It imports little, since it only waits."""

import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from ftjobs.model.terminal import say
from ftjobs.worker.process.processes import die_with_parent

CRASHED = 70

_MAX_BACKOFF_SECS = 60
_QUICK_SECS = 10


def supervise(run_dir: Path) -> int:
    """The runner's exit code. A first crash is repaired at once, and repeats wait 1, 2, 4... s."""
    command = [sys.executable, "-m", "ftjobs.runner", f"--run-dir={run_dir}", "--supervised"]
    child: subprocess.Popen[bytes] | None = None
    signalled = threading.Event()

    def pass_on(number: int, frame: object) -> None:
        signalled.set()
        if child:
            child.send_signal(number)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, pass_on)
    backoff_secs = 0
    while True:
        started = time.monotonic()
        child = subprocess.Popen(command, cwd=run_dir, preexec_fn=die_with_parent)
        code = child.wait()
        if signalled.is_set() or (code >= 0 and code != CRASHED):
            return abs(code)
        if time.monotonic() - started > _QUICK_SECS:
            backoff_secs = 0
        if backoff_secs:
            say(f"the runner keeps crashing; it starts again in {backoff_secs} s")
        if signalled.wait(backoff_secs):
            return abs(code)
        backoff_secs = min(2 * backoff_secs or 1, _MAX_BACKOFF_SECS)
