"""What the runner leaves on disk for those who cannot ask it, and what it clears away there.

Agents that are cut off read which lighthouse is the latest. Workers, and runs that continue this
one, read which saves lead nowhere and which are verified.
"""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from ftjobs.control.journal import Journal
from ftjobs.history.run_dir import RunDir
from ftjobs.history.saved_states import SavedStates
from ftjobs.model import events as ev
from ftjobs.model.dead_ends import DeadEnd

_RETRY_SECS = 10
_NEWS = (ev.AttemptStarted, ev.StateSaved, ev.StateCompared)


class Marks:
    def __init__(self, journal: Journal, run: RunDir, persist: Callable[[], bool]) -> None:
        """`persist` puts the history on disk, and says whether all of it is there."""
        self._state, self._run, self._persist = journal.state, run, persist
        self._own = SavedStates(run.state_for(self._state.plan))
        self._news = asyncio.Event()
        # What the disk says so far.
        self._generation = self._verified_step = 0
        self._dead_ends: list[DeadEnd] = []
        self._has_cleared_earlier_runs = False
        journal.listeners.append(self._note)

    async def keep_current(self) -> None:
        while True:
            self._news.clear()
            try:
                await self._catch_up()
            except OSError:  # the workers tell of a disk that fails
                await asyncio.sleep(_RETRY_SECS)
            else:
                await self._news.wait()

    async def clear_after_the_end(self) -> None:
        """One save stays. If the model may have gone wrong, so does the last that was right."""
        with contextlib.suppress(OSError):
            await self._catch_up()
            if not self._state.saves.in_doubt:
                await asyncio.to_thread(self._own.keep_the_newest)

    def _note(self, event: ev.Event) -> None:
        if self._dead_ends is not self._state.saves.dead_ends or isinstance(event, _NEWS):
            self._news.set()

    async def _catch_up(self) -> None:
        state, saves = self._state, self._state.saves
        # A mark that the history lacks would stop the groups of a lighthouse that is in use.
        is_new = (generation := state.lighthouse()[1]) > self._generation
        if is_new and await asyncio.to_thread(self._persist):
            await asyncio.to_thread(self._run.mark_lighthouse, generation)
            self._generation = generation
        ends = saves.dead_ends
        if ends and ends is not self._dead_ends and state.plan.recovery.checkpoints:
            await asyncio.to_thread(self._own.write_dead_ends, ends)
        self._dead_ends = ends
        if (step := saves.step) != self._verified_step and step <= saves.verified_step:
            await asyncio.to_thread(self._own.mark_verified, step)
            self._verified_step = step
        if saves.has_own and not self._has_cleared_earlier_runs:
            for folder in state.plan.earlier_states or []:
                await asyncio.to_thread(SavedStates(Path(folder)).clear)
            self._has_cleared_earlier_runs = True
