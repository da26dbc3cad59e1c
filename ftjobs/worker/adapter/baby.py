"""Corrections to torchft's Baby process groups, which run their collectives in a child process.

Each reconfigure replaces the child.
"""

import contextlib
import functools
import multiprocessing.spawn
import os
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torchft.process_group

from ftjobs.worker.adapter import patching
from ftjobs.worker.adapter.manager import innermost_group
from ftjobs.worker.adapter.torch_internals import is_cuda_spoilt

_CHILD_NAME = "torchft-baby"
_EVENT_POLL_SECS = 0.0002
_CHILD_DIED = "the process group's child process has died"


def is_used(manager: Any) -> bool:
    return isinstance(innermost_group(manager), torchft.process_group.ProcessGroupBaby)


def correct(manager: Any) -> None:
    group = innermost_group(manager)
    _Corrections(group)
    # A class of the script's own can only be found by a child that imports the script.
    if type(group).__module__ == torchft.process_group.__name__:
        _fork_children_from_a_server()


class _Corrections:
    def __init__(self, group: Any) -> None:
        self._group = group
        # Operations are numbered across all children. This is the first of the current child's.
        self._first_operation = 0
        patching.wrap(group, "reconfigure", self._reconfigure)
        patching.before(group, "shutdown", self._kill_child)
        patching.wrap(group, "_del", self._forget)
        patching.wrap(group, "_future_handler", self._answer_futures)
        patching.wrap(group, "errored", self._errored)

    def _reconfigure(self, reconfigure: Callable[..., Any], options: Any) -> Any:
        group = self._group
        self._first_operation = group._next_op_id
        work = reconfigure(options)
        for pipe in (group._pipe, group._future_pipe):
            # The connection itself, because a thread is already waiting in the pipe's own `recv`.
            pipe._pipe = _Answers(pipe._pipe, group._p)
        return work

    def _kill_child(self) -> None:
        """torchft closes its pipes first, and the child then logs that as a crash."""
        if self._group._p:
            self._group._p.kill()

    def _forget(self, forget: Callable[[int], None], operation: int) -> None:
        """A failed work lives on in its exception's traceback, until the garbage collector runs.

        By then there may be a new child, which would crash on an operation that it never had.
        """
        if operation >= self._first_operation:
            forget(operation)

    def _answer_futures(self, answer: Callable[[Any], None], pipe: Any) -> None:
        """Once the child is gone, torchft would leave its futures to time out."""
        futures, lock = self._group._futures, self._group._futures_lock
        answer(pipe)
        with lock:
            unanswered = [each.future for each in futures.values()]
        for future in unanswered:
            with contextlib.suppress(ConnectionError):  # a callback may raise it again
                future.set_exception(ConnectionError(_CHILD_DIED))

    def _errored(self, errored: Callable[[], Exception | None]) -> Exception | None:
        child = self._group._p
        return RuntimeError(_CHILD_DIED) if child and not child.is_alive() else errored()


class _Answers(patching.Patchable):
    """A child's answers. On a GPU, each ends in an event that fires when its collective is done.

    torchft makes the script's stream wait for that event, which never fires if the child dies.
    So an answer is held back until its event has fired.
    """

    def __init__(self, connection: Any, child: Any) -> None:
        super().__init__(connection)
        self._child = child

    def recv(self) -> Any:
        try:
            answer = self._native.recv()
        except EOFError:
            raise ConnectionError(_CHILD_DIED) from None
        event = answer[-1] if isinstance(answer, tuple) else None
        while event is not None and not event.query():
            if not self._child.is_alive():
                raise ConnectionError(_CHILD_DIED)
            time.sleep(_EVENT_POLL_SECS)
        return answer


@functools.cache
def _fork_children_from_a_server() -> None:
    """torchft starts a new interpreter, and every group waits for seconds while it imports torch.

    The server imports torch once. That happens now, while no other group waits for this one.
    """
    server: Any = torch.multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(["ftjobs.worker.process.baby_server"])
    patching.wrap(multiprocessing.spawn, "get_preparation_data", _without_the_script)

    def make_child(target: Callable[..., None], args: Any = (), daemon: bool = True) -> Any:
        arguments = dict(os.environ), target, args
        return server.Process(target=_run, args=arguments, name=_CHILD_NAME, daemon=daemon)

    probe = make_child(_exit_if_cuda_is_spoilt)
    probe.start()
    probe.join()
    if probe.exitcode == 0:
        context = SimpleNamespace(Pipe=server.Pipe, Process=make_child)
        vars(torchft.process_group)["mp"] = SimpleNamespace(get_context=lambda _: context)


def _without_the_script(prepare: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
    """multiprocessing would import the script again in each child."""
    data = prepare(name)
    if name == _CHILD_NAME:
        data.pop("init_main_from_name", None)
        data.pop("init_main_from_path", None)
    return data


def _run(env: dict[str, str], target: Callable[..., None], args: Any) -> None:
    os.environ.clear()
    os.environ.update(env)
    target(*args)


def _exit_if_cuda_is_spoilt() -> None:
    sys.exit(int(is_cuda_spoilt()))
