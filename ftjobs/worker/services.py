"""The servers that live beside an attempt's workers, each in a process of its own."""

import importlib.machinery
import importlib.util
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from ftjobs.model import worker_messages as messages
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
    server = _torchft_extension().LighthouseServer(bind=f"{task['host']}:{port}", **task["options"])
    return server, int(server.address().rpartition(":")[2])


def _start_watchdog(task: Task, port: int) -> tuple[Any, int]:
    """torchrun's watchdog, which kills a worker that misses a deadline that it set itself."""
    from torch.distributed.elastic.timer import FileTimerServer

    server = FileTimerServer(task["file"], task["run_id"], max_interval=0.1)
    server.start()
    return server, port


def _torchft_extension() -> Any:
    """torchft's compiled module alone. Its package would first import torch, for seconds."""
    package = importlib.util.find_spec("torchft")
    places = package.submodule_search_locations if package else None
    spec = importlib.machinery.PathFinder.find_spec("torchft._torchft", places) if places else None
    if spec is None or spec.loader is None:
        sys.exit(f"torchft is not installed for {sys.executable}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
