"""Reading the workers' logs, as they grow."""

import bisect
import contextlib
import mmap
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ftjobs.history.run_dir import RunDir

# This includes the logs of the store and the lighthouse. It is relative to the run's directory.
ALL_LOGS = "logs/*/*/*.log"

_MAX_LINE_BYTES = 1 << 16
_MAX_TAIL_LINE_BYTES = 4096


@dataclass(frozen=True)
class LogLine:
    group: int
    attempt: int
    rank: int
    text: str
    # Unix time to the second, on its node's clock, if that was asked for and is known.
    at: int | None = None

    def __str__(self) -> str:
        return f"[group {self.group} attempt {self.attempt} rank {self.rank}] {self.text}"


class LogReader:
    """Each `read` yields the lines added since the last, by group, attempt and rank."""

    def __init__(
        self,
        run: RunDir,
        group: int | None = None,
        attempt: int | None = None,
        rank: int | None = None,
        timestamps: bool = False,
    ) -> None:
        self._run = run
        self._timestamps = timestamps
        numbers = ["*" if number is None else number for number in (group, attempt, rank)]
        chosen = "logs/group-{}/attempt-{}/rank-{}.log".format(*numbers)
        self.pattern = ALL_LOGS if numbers == ["*"] * 3 else chosen
        self.times_pattern = chosen.removesuffix(".log") + ".times.log"
        # Offsets are kept by inode, so that a log is not read again after it has been rotated.
        self._offsets: dict[tuple[Path, int], int] = {}
        # Where each tail ended. What is written meanwhile is left for the read after the next.
        self._tail_ends: dict[tuple[Path, int], int] = {}
        self._is_a_tail = False

    def read(self, final: bool = False, at_most_bytes: int | None = None) -> Iterator[LogLine]:
        """`final` includes a last line with no end. `at_most_bytes` skips ahead in each file."""
        for numbers, log, part in self._parts():
            with contextlib.suppress(FileNotFoundError):
                time_at = None
                for offset, text in self._new_lines(log, part, final, at_most_bytes):
                    time_at = time_at or (_times_of(log, part) if self._timestamps else None)
                    yield LogLine(*numbers, text, time_at(offset) if time_at else None)

    def skip_to_tail(self, lines: int) -> None:
        """Leaves this many lines unread for each rank, counted across its attempts.

        From then on, a line is only its end, and only the last redraw of a progress bar.
        """
        self._is_a_tail = True
        wanted: dict[tuple[int, int], int] = {}
        for (group, _, rank), log, part in reversed(self._parts()):
            with contextlib.suppress(FileNotFoundError), part.open("rb") as file:
                status, count = os.fstat(file.fileno()), wanted.setdefault((group, rank), lines)
                key = (log, status.st_ino)
                self._offsets[key], found = _last_lines(file, status.st_size, count)
                self._tail_ends[key] = status.st_size
                wanted[group, rank] -= found

    def _parts(self) -> list[tuple[tuple[int, int, int], Path, Path]]:
        found = {}
        for path in self._run.path.glob(self.pattern):
            if match := re.search(r"group-(\d+)/attempt-(\d+)/rank-(\d+)\.log$", str(path)):
                found[int(match[1]), int(match[2]), int(match[3])] = path
        return [
            (numbers, log, part)
            for numbers, log in sorted(found.items())
            for part in (Path(f"{log}.1"), log)
        ]

    def _new_lines(
        self, log: Path, part: Path, final: bool, at_most_bytes: int | None
    ) -> Iterator[tuple[int, str]]:
        with part.open("rb") as file:
            status = os.fstat(file.fileno())
            key = (log, status.st_ino)
            offset = self._offsets.get(key, 0)
            if offset > status.st_size:  # the inode of a part that was dropped
                offset = 0
            if at_most_bytes is not None:
                offset = max(offset, status.st_size - at_most_bytes)
            self._offsets[key] = file.seek(offset)
            end = self._tail_ends.pop(key, status.st_size)
            while file.tell() < end and (line := file.readline(_MAX_LINE_BYTES)):
                if not (final or line.endswith(b"\n") or len(line) == _MAX_LINE_BYTES):
                    break
                if self._is_a_tail:
                    line = _end_of_the_line(line, file)
                offset, self._offsets[key] = self._offsets[key], file.tell()
                yield offset, line.decode(errors="replace").rstrip("\r\n")


def _end_of_the_line(start: bytes, file: BinaryIO) -> bytes:
    line = start
    while not line.endswith(b"\n") and (more := file.readline(_MAX_LINE_BYTES)):
        line = line[-_MAX_LINE_BYTES:] + more
    line = line.rstrip(b"\r\n").rpartition(b"\r")[2]
    return b"..." + line[-_MAX_TAIL_LINE_BYTES:] if len(line) > _MAX_TAIL_LINE_BYTES else line


def _last_lines(file: BinaryIO, size: int, count: int) -> tuple[int, int]:
    """Where the last `count` lines begin, and how many of them there are."""
    if not (size and count):
        return size, 0
    with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as content:
        offset, found = size, 0
        while offset and found < count:
            offset, found = content.rfind(b"\n", 0, offset - 1) + 1, found + 1
    return offset, found


def _times_of(log: Path, part: Path) -> Callable[[int], int | None]:
    """Gives the time at which an offset of the part was written."""
    marks = []
    with contextlib.suppress(FileNotFoundError):
        name = part.name.replace(log.name, f"{log.stem}.times.log")
        marks = re.findall(rb"(\d+) (\d{1,11})\n", part.with_name(name).read_bytes())

    def time_at(offset: int) -> int | None:
        index = bisect.bisect_right(marks, offset, key=lambda mark: int(mark[0]))
        return int(marks[index - 1][1]) if index else None

    return time_at
