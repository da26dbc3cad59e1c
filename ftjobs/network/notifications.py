"""Delivers a notification. Each receiver gets a process of its own, so that it can be ended.

URLs and commands can hold secrets, and so can what they print. A problem names neither.
"""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ftjobs.model.config import Notify
from ftjobs.model.errors import UsageError
from ftjobs.model.notifications import Notification

_TIMEOUT_SECS = 20
_APPRISE = """
import json, sys, apprise
url, title, body = json.load(sys.stdin)
receivers = apprise.Apprise(url)
if "overflow=" not in url:  # by default it sends a long text whole, and the service refuses it
    for each in receivers:
        each.overflow_mode = apprise.OverflowMode.SPLIT
sys.exit(not receivers.notify(body, title, body_format=apprise.NotifyFormat.TEXT))
"""


def check_urls(urls: Sequence[str], sent_from_here: bool = True) -> None:
    if not urls or not (sent_from_here or importlib.util.find_spec("apprise")):
        return
    try:
        import apprise
    except ImportError:
        raise UsageError("notify.urls needs Apprise: pip install apprise") from None
    for number, url in enumerate(urls):
        if not apprise.Apprise().add(url):
            raise UsageError(f"notify.urls.{number}: Apprise does not understand this URL")


def deliver(notify: Notify, notification: Notification, directory: str | None) -> list[str]:
    """Returns what went wrong. The command runs in `directory`, if this machine has it."""
    calls = []
    for number, url in enumerate(notify.urls):
        text = json.dumps([url, notification.title, notification.body])
        calls.append((f"notify.urls.{number}", [sys.executable, "-c", _APPRISE], text, "/"))
    if notify.command:
        cwd = directory if directory and os.path.isdir(directory) else "/"
        text = notification.model_dump_json() + "\n"
        calls.append(("notify.command", ["/bin/sh", "-c", notify.command], text, cwd))
    with ThreadPoolExecutor(len(calls) or 1) as pool:
        return list(filter(None, pool.map(lambda call: _run(*call), calls)))


def deliver_test(notify: Notify, sender: str, directory: str | None) -> str | None:
    message = f"this is a test by `ftjobs doctor`, from {sender}"
    test = Notification(event="test", run_id="doctor", name="doctor", message=message)
    return "\n".join(deliver(notify, test, directory)) or None


def _run(key: str, command: list[str], text: str, cwd: str) -> str | None:
    try:
        child = subprocess.Popen(
            command,
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        return f"{key} could not be run: {error.strerror}"
    with child:
        try:
            child.communicate(text.encode(), _TIMEOUT_SECS)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            return f"{key} was ended after {_TIMEOUT_SECS} s"
    if child.returncode and command[0] == sys.executable:
        return f"{key} was not reached; try it with `apprise -vv -b test URL`"
    return f"{key} exited with code {child.returncode}" if child.returncode else None
