"""Tells a script that has come to its end from one that was cut short."""

import inspect
import signal
import sys
import traceback
from collections.abc import Callable


def if_orderly(action: Callable[[], None]) -> Callable[[], None]:
    """A script may shut down in a `finally` or a signal's handler, with its state half updated."""

    def check_and_act() -> None:
        error = sys.exc_info()[1]
        is_failing = error and not (isinstance(error, SystemExit) and not error.code)
        if not (is_failing or _has_interrupted_the_script(error)):
            action()

    return check_and_act


def _has_interrupted_the_script(error: BaseException | None) -> bool:
    """Whether a signal's handler is running, or has raised `error`."""
    handlers = {getattr(signal.getsignal(each), "__code__", None) for each in signal.Signals}
    raised = traceback.walk_tb(error.__traceback__ if error else None)
    return any(
        frame.f_code in handlers
        for frame, _ in (*traceback.walk_stack(inspect.currentframe()), *raised)
    )
