"""Starting interpreters, and making sure that no descendant is left behind."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Collection

import psutil

# These make faulthandler print stacks. Scripts often use USR1 and USR2 themselves.
DUMP_MAIN_STACK = signal.SIGRTMIN + 7
# It reads the other threads while they run, which can crash the process.
DUMP_ALL_STACKS = signal.SIGRTMIN + 8

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def interpreter_command(module: str, function: str) -> list[str]:
    """A command that calls the function. `-m` would let the workspace shadow our imports."""
    code = f"import sys; sys.path[:] = filter(None, sys.path); import {module} as m; m.{function}()"
    return [sys.executable, "-u", "-c", code]


def set_title(title: str) -> None:
    """For `ps`. It is cut to the length of the original command."""
    os.environ["SPT_NOENV"] = "1"  # or /proc/PID/environ would be overwritten to make room
    import setproctitle

    setproctitle.setproctitle(title)
    del os.environ["SPT_NOENV"]


def adopt_orphans() -> None:
    """Even a descendant that daemonised itself then stays in this process's tree."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def signal_main_thread(pid: int, number: int) -> None:
    ctypes.CDLL(None).tgkill(pid, pid, number)


def signal_descendants(number: int, spare: Collection[int] = ()) -> list[int]:
    """Returns the pids that it found, zombies included."""
    found = [child for child in psutil.Process().children(recursive=True) if child.pid not in spare]
    for child in found:
        with contextlib.suppress(psutil.Error):
            child.send_signal(number)
    return [child.pid for child in found]
