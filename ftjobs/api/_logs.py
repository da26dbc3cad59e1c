"""Reading a run's logs and its story, to their present end or to the run's."""

import collections
import time
from collections.abc import Callable, Iterator

from ftjobs.control.narration import line_for
from ftjobs.history.rank_logs import ALL_LOGS, LogLine, LogReader
from ftjobs.history.records import HistoryReader
from ftjobs.model import events as ev
from ftjobs.model.client_messages import RunStatus
from ftjobs.model.errors import require_group
from ftjobs.model.terminal import date_and_time, printable
from ftjobs.platforms.access import Access

_FOLLOW_SECS = 0.5


def workers_lines(
    access: Access,
    status: Callable[[], RunStatus],
    chosen: tuple[int | None, int | None, int | None],
    follow: bool,
    tail: int | None,
    timestamps: bool,
) -> Iterator[LogLine]:
    reader = LogReader(access.run, *chosen, timestamps)
    group, count, found = chosen[0], status().replica_count, tail == 0
    while True:
        final = not follow or status().ended
        access.refresh(logs=reader.pattern)
        if timestamps and reader.pattern != ALL_LOGS:
            access.refresh(logs=reader.times_pattern)
        if tail is not None:
            reader.skip_to_tail(tail)
            tail = None
        for line in reader.read(final):
            found = True
            yield line
        if not found and group is not None:
            require_group(group, count)
        if final:
            return
        time.sleep(_FOLLOW_SECS)


def runners_lines(access: Access, follow: bool, tail: int | None) -> Iterator[str]:
    """Told from the history, so that it is the same wherever the run's runners were."""
    reader, ending = HistoryReader(access.run.history), None
    while True:
        access.refresh()
        lines: collections.deque[str] = collections.deque(maxlen=tail)
        for event in reader.read():
            line = None if type(event) is ev.StepCommitted else line_for(event)
            if isinstance(event, ev.RunEnding):
                ending = ending or event
            elif isinstance(event, ev.RunEnded) and ending:
                line, follow = printable(f"{ending.outcome}: {ending.message}"), False
            if line:
                lines.append(f"{date_and_time(event.at)} {line}")
        yield from lines
        if not follow:
            return
        tail = None
        time.sleep(_FOLLOW_SECS)
