"""Tells a script's own output from what torchft prints about failures that it survives."""

import re
from collections.abc import Iterable

from ftjobs.model.terminal import printable

_NOISE = re.compile(
    # A manager's records begin with its id, rank and step, whatever the logging format.
    r"\[\S+/\d+ - step \d+\] "
    r"|\btorchft(\.\w+|::\w+)+\b[]:]? "
    r"|(WARNING|ERROR):torchft\."
    r'|"GET /checkpoint/\d+'
    r"|\[[WE]\d{3,4} [\d:.]+ (socket|TCPStore\w*|ProcessGroup\w+|reducer)\.cpp:\d+\]"
    r"|/(torchft/\S+|torch/distributed/_serialization)\.py:\d+: \w*Warning: "
)
# torch.distributed puts this before each line of an uncaught exception.
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?")
_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_INJECTOR = "ftjobs/worker/step/faults.py"
_FATAL = "Fatal Python error"
_LAST_LINES = 3


class NoiseFilter:
    """Give it one log's lines in order. A record takes the traceback that follows it along."""

    def __init__(self) -> None:
        self._in_noise = self._in_traceback = self._may_trace = False
        self._held: list[str] = []

    def keep(self, lines: Iterable[str], final: bool = True) -> list[str]:
        """Unless `final`, a traceback is held back until its end, which may be in the next read."""
        kept: list[str] = []
        for line in lines:
            if not self.is_noise(line):
                self._held.append(line)
            if not self._in_traceback:
                kept += self._release()
        return kept + self._release() if final else kept

    def _release(self) -> list[str]:
        """The traceback of an injected fault is dropped."""
        held, self._held = self._held, []
        frames = [line for line in held[1:] if '  File "' in line]
        return [] if frames and _INJECTOR in frames[-1] else held

    def is_noise(self, line: str) -> bool:
        line, is_uncaught = _RANK_PREFIX.subn("", line)
        if is_uncaught:  # then it belongs to no record of torchft's
            self._in_noise = self._may_trace = False
        if line.startswith((" ", "frame #", "Exception raised from ", *_CHAINED)) or not line:
            self._may_trace |= self._in_noise and line.startswith(_CHAINED)
        elif line == _TRACEBACK:
            self._in_noise, self._in_traceback, self._may_trace = self._may_trace, True, False
        elif self._in_traceback:  # the exception, which is a traceback's last line
            self._in_traceback = False
        else:
            self._in_noise = bool(_NOISE.search(line))
            self._may_trace = self._in_noise and bool(re.search("(?i)exception|error", line))
        return self._in_noise


def up_to_the_error(log_tail: str) -> str:
    """Cuts what libraries print at exit, from the log of a script that an exception has ended."""
    lines = log_tail.splitlines()
    own = [_RANK_PREFIX.sub("", line) for line in lines]
    noise, start = NoiseFilter(), None
    for number, line in enumerate(lines):
        is_kept = not noise.is_noise(line)
        is_at_exit = number and own[number - 1].startswith("Exception ignored")
        start = number if own[number] == _TRACEBACK and is_kept and not is_at_exit else start
    if start is None or any(_FATAL in line for line in lines[start:]):
        return log_tail
    has_prefix = own[start] != lines[start]
    end = next((n for n in range(start + 1, len(lines)) if own[n][:1].strip()), len(lines)) + 1
    # The exception's message may go on.
    while end < len(lines) and (own[end] != lines[end] if has_prefix else own[end][:1].isspace()):
        end += 1
    return "\n".join(lines[:end])


def last_error(log_tail: str, or_last_words: bool = True) -> list[str]:
    """The lines of the script's last traceback."""
    lines = NoiseFilter().keep(printable(log_tail).splitlines())
    if starts := [i for i, line in enumerate(lines) if _TRACEBACK in line or _FATAL in line]:
        return lines[starts[-1] :]
    return lines[-_LAST_LINES:] if or_last_words else []


def explained(failure: str, log_tail: str) -> str:
    """A script that was killed had no last words, but one that chose to exit may have said why."""
    return "\n    ".join([failure, *last_error(log_tail, "exited with code" in failure)])
