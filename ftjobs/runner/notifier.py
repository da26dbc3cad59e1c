"""Sends the run's notifications from threads, so that a slow receiver holds up nothing."""

import asyncio
import contextlib
import json
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ftjobs.control.alerts import Alerts
from ftjobs.control.journal import Journal
from ftjobs.history.run_dir import RunDir
from ftjobs.model import events as ev
from ftjobs.model.background import Tasks
from ftjobs.model.client_messages import RunStatus
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import EXIT_DIVERGED
from ftjobs.model.notifications import Notification
from ftjobs.network.notifications import deliver

_REPORT_SECS = 300
_REJUDGE_SECS = 60


class Notifier:
    def __init__(self, journal: Journal, run: RunDir, config: RunConfig) -> None:
        self._journal, self._run = journal, run
        self._workspace = config.workspace_dir
        self.notify = config.notify
        self._alerts = Alerts(journal.state)
        # Not the loop's own threads, which the scheduler's calls need.
        self._threads = ThreadPoolExecutor(8)
        self._tasks = Tasks()
        self._had_ended = journal.state.ended
        # Only the report can give a verdict. It is asked after a sign of trouble, and at the end.
        self._in_doubt = self._verdict_told = False
        self._judged_at = 0.0
        self._late_problems: list[str] | None = None
        journal.listeners.append(self._note)

    def tick(self, status: Callable[[], RunStatus]) -> None:
        now = self._journal.now()
        if self.notify.wants("stall") and self._alerts.may_be_stalled(now):
            self._alerts.note_status(status())
        if self._in_doubt and now - self._judged_at > _REJUDGE_SECS:
            self._in_doubt, self._judged_at = False, now
            self._tasks.start(self._judge())
        self._send(self._alerts.take_due(now))

    async def close(self, ending: ev.RunEnding | None) -> list[str]:
        """Sends all that waits. Returns the problems, which the history can no longer take."""
        self._late_problems = []
        if ending and not self._had_ended:
            self._alerts.note_end(ending)
            self._tasks.start(self._judge())
        self._send(self._alerts.take_due(self._journal.now(), everything=True))
        while self._tasks:
            await asyncio.wait(self._tasks)
            self._send(self._alerts.take_due(self._journal.now(), everything=True))
        self._threads.shutdown()
        return self._late_problems

    def _note(self, event: ev.Event) -> None:
        self._alerts.note(event)
        differs = isinstance(event, ev.StateCompared) and bool(event.diverged)
        self._in_doubt |= differs or isinstance(event, ev.StateNotFinite)
        if isinstance(event, ev.ModelFailed):
            self._tell_verdict(event.message)

    def _send(self, due: list[Notification]) -> None:
        for notification in due:
            if self.notify.wants(notification.event):
                self._tasks.start(self._deliver(notification))

    async def _deliver(self, notification: Notification) -> None:
        sending = self._threads.submit(deliver, self.notify, notification, self._workspace)
        for problem in await asyncio.wrap_future(sending):
            message = f"a notification was not delivered: {problem}"
            if self._late_problems is None:
                self._journal.notice(message)
            else:
                self._late_problems.append(message)

    async def _judge(self) -> None:
        if self.notify.wants("verdict") and not self._verdict_told:
            reason = await asyncio.wrap_future(
                self._threads.submit(why_the_verdict_fails, self._run)
            )
            if reason:
                self._tell_verdict(reason)

    def _tell_verdict(self, reason: str) -> None:
        if not self._verdict_told:
            self._verdict_told = True
            self._alerts.add("verdict", f"the verdict is a fail: {reason}")


def why_the_verdict_fails(run: RunDir) -> str | None:
    """Asks another process, because reading a long history would keep this one busy."""
    command = [sys.executable, "-m", "ftjobs", "report", str(run.path), "--json"]
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        report = subprocess.run(command, cwd=run.path, capture_output=True, timeout=_REPORT_SECS)
        if report.returncode == EXIT_DIVERGED:
            return str(json.loads(report.stdout)["verdict"]["reason"])
    return None
