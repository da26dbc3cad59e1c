"""Staying with a run until it ends, and telling what happens.

One `_Story` does the telling. Its events come from a runner in this process or, on a remote
platform, from the history.
"""

import collections
import contextlib
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ftjobs.api._stopping import request_stop
from ftjobs.control import fold
from ftjobs.control.narration import CalmNarrator, stamped
from ftjobs.control.state import RunState
from ftjobs.control.status import describe, last_words
from ftjobs.history.rank_logs import LogReader
from ftjobs.history.records import HistoryReader, telling_of_progress
from ftjobs.history.run_dir import RunDir, has_ended
from ftjobs.model.client_messages import RunStatus
from ftjobs.model.errors import UnreachableError
from ftjobs.model.events import Outcome
from ftjobs.model.noise import NoiseFilter
from ftjobs.model.terminal import last_redraw, printable
from ftjobs.platforms.access import Access

Say = Callable[[str], object]
Show = Callable[[RunStatus], object]

_REFRESH_SECS = 0.25
_RETRY_SECS = 2
_SILENCE_SECS = 3
_STALL_SECS = 5
_MAX_LOG_BYTES_PER_REFRESH = 16_000


class Ending(NamedTuple):
    outcome: Outcome
    message: str
    # The last lines of the worker that made the run fail.
    log_tail: str
    # By SIGINT or SIGTERM to this process.
    interrupted: bool
    # The run compared its groups' state, so its report has a verdict worth reading.
    verified: bool
    # The runner itself has found the model to be wrong.
    has_wrong_model: bool = False


def attend(
    access: Access, status: Callable[[], RunStatus], say: Say, show: Show | None
) -> Ending | None:
    with _Story(access.run, say, show) as story, telling_of_progress(story.note):
        if access.can_host_runner:
            state, interrupted = _host(access, story)
        else:
            state, interrupted = _follow(access, status, story)
    if ending := ending_of(state, interrupted):
        access.clean_up()
    return ending


def ending_of(state: RunState, interrupted: bool = False) -> Ending | None:
    if (end := state.ending) is None or not state.ended:
        return None
    checks = bool(state.plan.verify), bool(state.verification.failure)
    return Ending(end.outcome, last_words(state, end), end.log_tail, interrupted, *checks)


class _Story:
    """It speaks from a thread of its own, so that a blocked terminal cannot hold up a restart."""

    def __init__(self, run: RunDir, say: Say, show: Show | None) -> None:
        self._run, self._followed = run, 0
        self._logs = {0: LogReader(run, group=0, rank=0)}
        self._stall: tuple[int, str] | None = None
        self.lines: collections.deque[str] = collections.deque(maxlen=10_000)
        self._say = say
        self._show = show
        self._status: RunStatus | None = None
        self._last_note = ""
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._speak, daemon=True)

    @property
    def log(self) -> LogReader:
        return self._logs[self._followed]

    def __enter__(self) -> "_Story":
        collections.deque(self.log.read(at_most_bytes=0), maxlen=0)  # skips a resumed run's past
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join()

    def narrator(self, state: RunState) -> CalmNarrator:
        return CalmNarrator(state, self.lines.append, progress=self._show is None)

    def update(self, state: RunState, status: Callable[[], RunStatus]) -> None:
        if self._show and self._status is None:
            self._status = status()
        if (group := _group_to_follow(state, self._followed)) != self._followed:
            self._logs.setdefault(group, LogReader(self._run, group=group, rank=0))
            self._followed = group
        if state.step_at and not state.ending and time.time() - state.step_at > _STALL_SECS:
            self._tell_of_a_stall(status())

    def _tell_of_a_stall(self, status: RunStatus) -> None:
        """Once for each cause."""
        stall = status.step, re.sub(r" for \d+ s", "", status.waiting_for)
        if status.waiting_for and stall != self._stall:
            self._stall = stall
            self.note(
                f"no commit for {status.secs_since_commit:.0f} s; waiting for {status.waiting_for}"
            )

    def note(self, line: str) -> None:
        if line != self._last_note:
            self._last_note = line
            self.lines.append(stamped(time.time(), printable(line)))

    def _speak(self) -> None:
        final, noise, group = False, NoiseFilter(), 0
        with contextlib.suppress(OSError):
            while not final:
                final = self._closing.wait(_REFRESH_SECS)
                moves = (followed := self._followed) != group
                log = self._logs[group].read(final, _MAX_LOG_BYTES_PER_REFRESH)
                own = noise.keep(
                    (printable(last_redraw(each.text)) for each in log), final or moves
                )
                news = [f"[group {group}] {text}" for text in own]
                if moves:
                    noise, group = NoiseFilter(), followed
                if moves and group:  # what group 0 has printed as it came back is still news
                    collections.deque(
                        self._logs[group].read(at_most_bytes=_MAX_LOG_BYTES_PER_REFRESH), maxlen=0
                    )
                while self.lines:
                    news.append(self.lines.popleft())
                if news:
                    self._say("\n".join(news))
                if self._show and self._status:
                    self._show(self._status)
                    self._status = None


def _group_to_follow(state: RunState, followed: int) -> int:
    """The one that scripts let print and save, and another one while that is away."""
    if state.finale:
        return state.finale.group
    attempts = [group.attempt for group in state.holders() if group.attempt]
    groups = [each.group for each in attempts]
    wanted = (each.group for each in attempts if each.saves_the_model)
    return next(
        wanted, followed if followed in groups or state.finished or not groups else groups[0]
    )


def _host(access: Access, story: _Story) -> tuple[RunState, bool]:
    from ftjobs.runner.in_process import host, run_runner
    from ftjobs.runner.main_loop import Runner

    def prepare(runner: Runner) -> None:
        runner.journal.listeners.append(story.narrator(runner.state))
        runner.on_tick.append(lambda: story.update(runner.state, runner.status))

    return host(run_runner(access.backend, prepare, story.lines.append))


def _follow(
    access: Access, status: Callable[[], RunStatus], story: _Story
) -> tuple[RunState, bool]:
    """SIGINT and SIGTERM stop the run. A lost terminal or network leaves it training."""
    reader = HistoryReader(access.run.history)
    state = fold.replay(*reader.read_from_start())
    narrate, heard_at, stop_sent = story.narrator(state), time.monotonic(), False
    asked: RunStatus | None = None  # while the history is silent, only the runner can say why
    with _interruptions() as interrupted:
        while not state.ended:
            given_up = False
            try:
                if interrupted.is_set() and not (stop_sent and status().runner_alive):
                    request_stop(access)
                    stop_sent = True
                # A run that never had a runner has no logs, and may have no way to read any.
                never_ran = state.generation == 0 and has_ended(access.run)
                access.refresh(logs=None if never_ran else story.log.pattern)
                if time.monotonic() - heard_at > _SILENCE_SECS:
                    heard_at, asked = time.monotonic(), status()
                    if not (asked.runner_alive or asked.ended):
                        given_up = not (why := access.why_no_runner())
                        story.note(why or "its runner has been deleted")
            except UnreachableError as error:
                story.note(f"warning: {error}")
                given_up = interrupted.is_set()
                interrupted.wait(_RETRY_SECS)
            for event in reader.read():
                fold.apply(state, event)
                narrate(event)
                heard_at, asked = time.monotonic(), None
            story.update(state, lambda: asked or describe(state, runner_alive=True))  # noqa: B023
            if given_up and not state.ended:
                run_id = access.run.run_id
                raise UnreachableError(f"{run_id} has not ended; run `ftjobs stop {run_id}`")
            time.sleep(_REFRESH_SECS)
    return state, interrupted.is_set()


@contextlib.contextmanager
def _interruptions() -> Iterator[threading.Event]:
    interrupted = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, lambda *_: interrupted.set()) for number in numbers}
    try:
        yield interrupted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
