"""Reading the workers' logs, as they grow."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ftjobs.history.run_dir import RunDir

# This includes the logs of the store and the lighthouse. It is relative to the run's directory.
ALL_LOGS = "logs/*/*/*.log"

_MAX_LINE_BYTES = 1 << 16


@dataclass(frozen=True)
class LogLine:
    group: int
    attempt: int
    rank: int
    text: str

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
    ) -> None:
        self._run = run
        numbers = ["*" if number is None else number for number in (group, attempt, rank)]
        chosen = "logs/group-{}/attempt-{}/rank-{}.log".format(*numbers)
        self.pattern = ALL_LOGS if numbers == ["*"] * 3 else chosen
        # Offsets are kept by inode, so that a log is not read again after it has been rotated.
        self._offsets: dict[tuple[Path, int], int] = {}

    def read(self, final: bool = False, at_most_bytes: int | None = None) -> Iterator[LogLine]:
        """`final` includes a last line with no end. `at_most_bytes` skips ahead in each file."""
        found = {}
        for path in self._run.path.glob(self.pattern):
            if match := re.search(r"group-(\d+)/attempt-(\d+)/rank-(\d+)\.log$", str(path)):
                found[int(match[1]), int(match[2]), int(match[3])] = path
        for numbers, path in sorted(found.items()):
            for part in (Path(f"{path}.1"), path):
                with contextlib.suppress(FileNotFoundError):
                    for text in self._new_lines(path, part, final, at_most_bytes):
                        yield LogLine(*numbers, text)

    def _new_lines(
        self, log: Path, part: Path, final: bool, at_most_bytes: int | None
    ) -> Iterator[str]:
        with part.open("rb") as file:
            status = os.fstat(file.fileno())
            key = (log, status.st_ino)
            offset = self._offsets.get(key, 0)
            if offset > status.st_size:  # the inode of a part that was dropped
                offset = 0
            if at_most_bytes is not None:
                offset = max(offset, status.st_size - at_most_bytes)
            self._offsets[key] = file.seek(offset)
            while file.tell() < status.st_size and (line := file.readline(_MAX_LINE_BYTES)):
                if not (final or line.endswith(b"\n") or len(line) == _MAX_LINE_BYTES):
                    break
                self._offsets[key] = file.tell()
                yield line.decode(errors="replace").rstrip("\r\n")
