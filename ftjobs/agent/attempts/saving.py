"""Has an attempt's ranks save their state, for a request to stop or before they are ended."""

import asyncio
from collections.abc import Callable
from typing import Any

from ftjobs.agent.attempts.fork_client import Child
from ftjobs.agent.relay.server import Relay
from ftjobs.model import worker_messages as messages

# The number of the order before an attempt's end. Those of requests to stop count from 1.
LAST_ORDER = 0
# A rank that waits in an allreduce for a group that hangs would never come to save.
_STEP_SECS = 2


class SaveOrders:
    def __init__(self, broadcast: Callable[[messages.Message], None], relay: Relay | None) -> None:
        self._broadcast, self._relay = broadcast, relay
        self._number: int | None = None
        self._settled: dict[int, asyncio.Future[None]] = {}
        self._impatience: asyncio.TimerHandle | None = None

    def give(self, number: int | None) -> None:
        """None takes the order back."""
        if number == self._number or self._number == LAST_ORDER:
            return
        self._number = number
        self._broadcast(messages.SaveNow(number))
        self.note_progress()
        if number is not None and self._relay:
            give_up = self._relay.rules.give_up_last_quorum
            self._impatience = asyncio.get_running_loop().call_later(_STEP_SECS, give_up)

    def note_progress(self) -> None:
        if self._impatience:
            self._impatience.cancel()

    def note_settled(self, rank: int, answer: messages.Settled) -> None:
        self.note_progress()
        settled = self._settled.get(rank)
        if settled and answer.number == LAST_ORDER and not settled.done():
            settled.set_result(None)

    async def save_before_the_end(self, workers: dict[int, Child], secs: float) -> None:
        """Returns once every rank has answered, or one has exited, or the time is up."""
        if self._relay:
            self._relay.pause(True)
        self._settled = {rank: asyncio.Future() for rank in workers}
        self.give(LAST_ORDER)
        either: list[asyncio.Future[Any]] = [each.exit for each in workers.values()]
        either.append(asyncio.gather(*self._settled.values()))
        await asyncio.wait(either, timeout=secs, return_when=asyncio.FIRST_COMPLETED)
        self.note_progress()
