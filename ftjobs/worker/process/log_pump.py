"""A child's output, copied to its log so that a full disk or a flood cannot hurt the child."""

import contextlib
import os
import time
from pathlib import Path

_CHUNK_BYTES = 1 << 16
_TAIL_BYTES = 12_000


class LogPump:
    """With no limit, it copies to standard output instead.

    A second file says where each second begins in the log, which itself stays as it was printed.
    """

    def __init__(self, pipe: int, path: Path, limit_bytes: int | None) -> None:
        os.set_blocking(pipe, False)
        self.pipe = pipe
        self.finished = False
        self._path = path
        self._limit_bytes = limit_bytes
        self._file: int | None = None
        self._size = 0
        self._tail = b""
        self._times = path.with_suffix(".times.log")
        self._second = 0

    @property
    def tail(self) -> str:
        whole_lines = self._tail.partition(b"\n")[2] if len(self._tail) == _TAIL_BYTES else b""
        return (whole_lines or self._tail).decode(errors="replace")

    def pump(self) -> None:
        """Takes what the pipe holds now. One read does it: a pipe holds at most one chunk."""
        try:
            chunk = os.read(self.pipe, _CHUNK_BYTES)
        except BlockingIOError:
            return
        self.finished = not chunk
        self._tail = (self._tail + chunk)[-_TAIL_BYTES:]
        with contextlib.suppress(OSError):
            self._write(chunk)

    def close(self) -> None:
        os.close(self.pipe)
        self._close_file()

    def _write(self, chunk: bytes) -> None:
        if self._limit_bytes is None:
            os.write(1, chunk)
            return
        if self._size + len(chunk) > self._limit_bytes:
            self._close_file()
            self._path.replace(f"{self._path}.1")
            with contextlib.suppress(FileNotFoundError):
                self._times.replace(f"{self._times}.1")
        if self._file is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        if chunk and self._second != (second := int(time.time())):
            self._second = second
            with contextlib.suppress(OSError), self._times.open("a") as times:
                times.write(f"{self._size} {second}\n")
        self._size += os.write(self._file, chunk)

    def _close_file(self) -> None:
        file, self._file, self._size, self._second = self._file, None, 0, 0
        if file is not None:
            with contextlib.suppress(OSError):
                os.close(file)
