"""Work that goes on beside its caller."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def in_thread(call: Callable[[], T]) -> Future[T]:
    """For a call that may never return. Unlike a pool's thread, it holds up no exit."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="ftjobs-call", daemon=True).start()
    return result


class Tasks(set[asyncio.Task[None]]):
    """Those that still run. asyncio itself keeps no task from being collected."""

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self.add(task := asyncio.create_task(work))
        task.add_done_callback(self.discard)
        return task


async def wait_at_most(event: asyncio.Event, secs: float) -> None:
    """It sets the event itself when the time is up."""
    timer = asyncio.get_running_loop().call_later(secs, event.set)
    await event.wait()
    timer.cancel()
