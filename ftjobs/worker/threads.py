"""Threads that call torch. One that is still in such a call as Python ends aborts the process."""

import atexit
import threading
from collections.abc import Callable

_NAME = "ftjobs-task"
_EXIT_SECS = 2

# A thread that would run for long looks at this, and ends.
exiting = threading.Event()


def start(call: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=call, args=args, name=_NAME, daemon=True)
    thread.start()
    return thread


@atexit.register
def _wait_for_them() -> None:
    exiting.set()
    for thread in threading.enumerate():
        if thread.name == _NAME:
            thread.join(_EXIT_SECS)
