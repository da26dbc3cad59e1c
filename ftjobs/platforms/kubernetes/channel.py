"""The client's end of a bridge, through the API server."""

from __future__ import annotations

import base64
import contextlib
import math
import re
import time
from concurrent import futures
from pathlib import Path

from ftjobs.model.background import in_thread
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import FtjobsError, UnreachableError
from ftjobs.platforms.kubernetes import bridge, layout
from ftjobs.platforms.kubernetes.cluster import Cluster, RefusedError

_OPEN_SECS = 10
_ANSWER_SECS = 20
_CHORE_SECS = 500
_PART_BYTES = 1 << 20
_NOT_ALLOWED = (401, 403)


class BrokenChannelError(UnreachableError):
    """The pod or its node has gone, or is not ready. Another try may well work."""


class Channel:
    def __init__(self, cluster: Cluster, config: RunConfig, run_id: str, pod: str) -> None:
        self._pod = pod
        self._silent_at = -math.inf
        code = f"from {bridge.__name__} import main; main()"
        command = [config.python or "python", "-c", code, run_id]
        # The client has no timeout for this, and a dead node never answers.
        opened = in_thread(lambda: cluster.execute(pod, layout.CONTAINER, command))
        try:
            self._streams = opened.result(_OPEN_SECS)
        except futures.TimeoutError:
            raise self._broken(f"no answer in {_OPEN_SECS} s") from None
        except FtjobsError as error:
            if isinstance(error, RefusedError) and error.status in _NOT_ALLOWED:
                raise
            raise self._broken(error) from None

    def fell_silent(self) -> bool:
        """Whether a request has just timed out. If so, a new channel would only wait as long."""
        return time.monotonic() - self._silent_at < _OPEN_SECS

    def is_open(self) -> bool:
        with contextlib.suppress(Exception):
            self._streams.update(timeout=0)
            return bool(self._streams.is_open())
        return False

    def ask(self, question: bridge.Question) -> bridge.Answer:
        try:
            self._streams.write_stdin(question.model_dump_json() + "\n")
            line = self._read_line(time.monotonic() + _ANSWER_SECS + question.timeout_secs)
            return bridge.Answer.model_validate_json(line)
        except BaseException as error:
            self.close()  # or a late answer would be taken for the next one
            if isinstance(error, Exception):  # websocket-client's errors have no common base
                raise self._broken(error) from None
            raise

    def order(self, chore: bridge.Question) -> bridge.Answer:
        answer = self.ask(chore.model_copy(update={"timeout_secs": _CHORE_SECS}))
        if answer.error:
            raise FtjobsError(answer.error)
        return answer

    def send_snapshot(self, number: int, archive: bytes) -> None:
        for offset in range(0, len(archive), _PART_BYTES):
            part = bridge.SnapshotPart(
                number=number,
                offset=offset,
                base64=base64.b64encode(archive[offset : offset + _PART_BYTES]).decode(),
                is_last=offset + _PART_BYTES >= len(archive),
            )
            self.order(bridge.Question(snapshot=part))

    def fetch_saves(self, folder: Path) -> None:
        for path in self.ask(bridge.Question(saves=True)).paths or []:
            copy = folder.joinpath(*Path(path).parts[-2:])
            if not re.fullmatch(r"step-[\d.]+/[\w.-]+", str(copy.relative_to(folder))):
                raise FtjobsError(f"{path!r} is not a file of a save")
            copy.parent.mkdir(exist_ok=True)
            with copy.open("wb") as file:
                while part := self.ask(bridge.Question(read=(path, file.tell()))).base64:
                    file.write(base64.b64decode(part))

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._streams.close(timeout=0)

    def _read_line(self, deadline: float) -> str:
        parts = [""]
        while not parts[-1].endswith("\n"):
            if not self._streams.is_open():
                last_words = self._streams.read_stderr(timeout=0).strip().rpartition("\n")[2]
                raise ConnectionError(last_words or "the connection was closed")
            if time.monotonic() > deadline:
                self._silent_at = time.monotonic()
                raise TimeoutError("no answer in time")
            self._streams.sock.settimeout(_ANSWER_SECS)
            parts.append(self._streams.read_stdout(timeout=1))
        return "".join(parts)

    def _broken(self, why: object) -> BrokenChannelError:
        return BrokenChannelError(f"cannot talk to pod {self._pod}: {why}")
