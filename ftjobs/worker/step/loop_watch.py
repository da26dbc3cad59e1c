"""Notices a script that counts its steps itself, and so trains past its end after a restart."""

import inspect
import traceback

from ftjobs.model import worker_messages as messages
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.step.counted_loops import find_counted_loop, is_the_scripts, scripts_frames

_ROUNDS_TO_ASK = 3


class LoopWatch:
    def __init__(self, manager: Manager, link: AgentLink) -> None:
        self._manager, self._link = manager, link
        self._made_at = [(frame.f_code, line) for frame, line in scripts_frames()]
        self._rounds, self._has_found_one = 0, False
        self._has_asked = manager.rank > 0
        # The round in which the run was first ahead of this process.
        self._behind_since: int | None = None

    def note_question(self) -> None:
        """Someone asks the Manager for its step. It may be torchft or ftjobs."""
        if not self._has_asked:
            frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
            next(frame for frame in frames if frame.f_code.co_name == "wrapped")
            self._has_asked = is_the_scripts(next(frames))

    def check(self) -> None:
        if self._manager.rank > 0:
            return
        step = self._manager.public.state_dict()["step"]
        falls_behind = self._behind_since is None and step > self._rounds
        if falls_behind:
            self._behind_since = self._rounds
        # A script that calls `zero_grad` after its step has made the first call before its loop.
        is_due = falls_behind or (self._rounds < 2 and not self._has_found_one)
        if is_due and (loop := find_counted_loop(self._made_at)):
            self._has_found_one = True
            self._link.send(messages.CountsSteps(0 if self._behind_since is None else step, *loop))
        if self._behind_since == self._rounds - _ROUNDS_TO_ASK and not self._has_asked:
            self._link.send(messages.CountsSteps(step))
        self._rounds += 1
