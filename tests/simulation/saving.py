"""What a simulated worker does with the state on disk. A save has only its real manifest."""

import asyncio
import errno

from ftjobs.history.saved_states import Save, SavedStates, Shard
from ftjobs.model import worker_messages as messages

_INTERVAL_SECS = 25
_WRITE_SECS = 0.5
_STALL_SECS = 20


class Saver:
    """One for each team. Its first node writes, and all of its nodes answer the agent."""

    def __init__(self, world, team):
        self._world, self._team = world, team
        self._states = SavedStates(world.run.state)
        self.order = self._answered = None
        self.links = []
        self._due_at = 0.0

    async def restore(self):
        saves = await asyncio.to_thread(self._states.usable)
        self._first().tell(0, messages.FoundSave(saves[0].step if saves else 0))
        return (saves[0].step, saves[0].shards[0].crc32) if saves else None

    def save_if_due(self):
        if self._world.loop.now >= self._due_at:
            self._due_at = self._world.loop.now + _INTERVAL_SECS
            asyncio.create_task(self.save())  # noqa: RUF006

    async def obey(self):
        """Between two steps, or while it waits for a quorum."""
        if self.order is not None and self._answered != (self.order, self._team.step):
            self._answered = self.order, self._team.step
            await self.save(self.order)

    async def save(self, order=None):
        team, error = self._team, None
        step, weights = team.step, team.weights
        if team.committed:
            await asyncio.sleep(_WRITE_SECS)
            writing = asyncio.ensure_future(asyncio.to_thread(self._write, step, weights))
            await asyncio.wait([writing], timeout=_STALL_SECS)
            if not writing.done() or writing.exception():
                error = "the disk is full or has stalled"
                self._first().tell(0, messages.CouldNotSave(step, error))
            elif writing.result():
                self._first().tell(0, messages.Saved(step, 1, 0, _WRITE_SECS))
        for links in self.links:
            links.tell(links.node, messages.Settled(order, step * team.committed, error))

    def _first(self):
        return min(self.links, key=lambda links: links.node)

    def _write(self, step, weights):
        if self._states.has(step):
            return False
        if not (draft := self._states.claim(step, self._states.drafts(step))):
            raise OSError(errno.EEXIST, "another group has claimed it")
        team, shards = self._team, [Shard("weights", 0, weights)]
        Save(draft, step, team.group, team.attempt, shards, self._world.loop.now, 0).publish()
        self._world.state_checkers.saved(team, step, weights)
        self._states.prune()
        return True
