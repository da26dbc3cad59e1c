"""The servers that live beside an attempt's workers, each in a process of its own."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from ftjobs.model import worker_messages as messages
from ftjobs.model.urls import LOOPBACK, join_host_port
from ftjobs.network import gate, tls
from ftjobs.worker.adapter.listeners import host_store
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
        except (OSError, RuntimeError) as error:
            failure = error
    sys.exit(f"the {task['run']} found no port to listen on: {failure}")


def _start_store(task: Task, port: int) -> tuple[Any, int]:
    """Each attempt gets a new store. An old one would give ranks the dead manager's address."""
    store = host_store(task["host"], port)
    return store, store.port


def _start_lighthouse(task: Task, port: int) -> tuple[Any, int]:
    """Given an identity, it listens on loopback, and other nodes reach it through a gate."""
    os.environ.setdefault("RUST_LOG", "warn")  # at `info` it logs every quorum in full
    host = task["host"]
    bind = join_host_port(host, port)
    if identity := task["identity"]:
        listener, bind = tls.listen(host, port), join_host_port(LOOPBACK, 0)
    server = torchft_extension().LighthouseServer(bind=bind, **task["options"])
    port = int(server.address().rpartition(":")[2])
    if identity:
        threading.Thread(target=gate.serve, args=[listener, identity, port], daemon=True).start()
        port = listener.getsockname()[1]
    return server, port


def _start_watchdog(task: Task, port: int) -> tuple[Any, int]:
    """torchrun's watchdog, which kills a worker that misses a deadline that it set itself."""
    from torch.distributed.elastic.timer import FileTimerServer

    server = FileTimerServer(task["file"], task["run_id"], max_interval=0.1)
    server.start()
    return server, port
