"""The servers that live beside an attempt's workers, each in a process of its own."""

import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from ftjobs.model import worker_messages as messages
from ftjobs.worker.adapter.torch_internals import torchft_extension
from ftjobs.worker.agent_link import AgentLink

Task = dict[str, Any]


def run(task: Task) -> NoReturn:
    start = {"store": _start_store, "lighthouse": _start_lighthouse, "watchdog": _start_watchdog}
    _server, port = _on_first_free_port(start[task["run"]], task)
    AgentLink(task["socket"], rank=0).send(messages.Listening(task["run"], port))
    while True:
        signal.pause()


def _on_first_free_port(
    start: Callable[[Task, int], tuple[Any, int]], task: Task
) -> tuple[Any, int]:
    failure = None
    for port in task["ports"]:
        try:
            return start(task, port)
        except RuntimeError as error:
            failure = error
    sys.exit(f"the {task['run']} found no port to listen on: {failure}")


def _start_store(task: Task, port: int) -> tuple[Any, int]:
    """Each attempt gets a new store. An old one would give ranks the dead manager's address."""
    from torch.distributed import TCPStore

    store = TCPStore("localhost", port, is_master=True, wait_for_workers=False)
    return store, store.port


def _start_lighthouse(task: Task, port: int) -> tuple[Any, int]:
    os.environ.setdefault("RUST_LOG", "warn")  # at `info` it logs every quorum in full
    server = torchft_extension().LighthouseServer(bind=f"{task['host']}:{port}", **task["options"])
    return server, int(server.address().rpartition(":")[2])


def _start_watchdog(task: Task, port: int) -> tuple[Any, int]:
    """torchrun's watchdog, which kills a worker that misses a deadline that it set itself."""
    from torch.distributed.elastic.timer import FileTimerServer

    server = FileTimerServer(task["file"], task["run_id"], max_interval=0.1)
    server.start()
    return server, port
