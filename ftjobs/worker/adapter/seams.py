"""Makes torchft call the stages of a step. Each of its functions is wrapped once, and only here."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torchft.manager
import torchft.process_group
from torch.distributed import ReduceOp

from ftjobs.worker.adapter import patching
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.adapter.stages import HealPutOff, Quorum, Reduction, Span, Stages, Vote

_ROLES = (
    "heal",
    "recover_src_manager_address",
    "recover_src_replica_rank",
    "recover_dst_replica_ranks",
)


class Seams:
    # torchft's modules are wrapped once for the whole process, and serve its latest Manager.
    _latest: Seams

    def __init__(self, manager: Manager, stages: Stages) -> None:
        self._manager, self._stages = manager, stages
        self._joining: dict[str, Any] = {}
        self._quorum: Quorum | None = None
        # Set while torchft's allreduce runs, if a stage is to start the collective.
        self._start: Callable[[Any], Any] | None = None
        # The arguments of `start_quorum`, until the script makes use of that quorum.
        self._unused_request: object = None
        Seams._latest = self
        self._wrap_manager(manager.public)
        if stages.may_heal:
            self._wrap_heals(manager.public)
        if manager.group.is_torchfts:
            self._wrap_group(manager.group.public)
        if stages.blocking_call:
            self._wrap_blocking_calls()

    def _wrap_manager(self, manager: Any) -> None:
        stages = self._stages
        patching.wrap(manager, "start_quorum", self._start_quorum)
        patching.wrap(manager, "_async_quorum", self._join)
        patching.wrap(manager, "wait_quorum", self._wait_quorum)
        patching.before(manager, "current_step", stages.step_asked)
        patching.before(manager, "batches_committed", stages.step_asked)
        patching.before(manager, "shutdown", stages.finished)
        patching.wrap(manager, "allreduce", self._allreduce)
        self._manager.allreduce = manager.allreduce
        patching.wrap(manager, "should_commit", self._should_commit)
        patching.wrap(manager, "report_error", self._report_error)
        patching.before(manager, "disallow_state_dict_read", stages.before_local_step)
        patching.before(manager, "allow_state_dict_read", stages.after_local_step)
        patching.wrap(manager._checkpoint_transport, "recv_checkpoint", self._fetch)
        manager._client = patching.Patchable(manager._client)
        patching.wrap(manager._client, "_quorum", self._ask)
        patching.wrap(manager._client, "should_commit", self._vote)
        _wrap_synchronize()
        _wrap_destroying()

    def _wrap_heals(self, manager: Any) -> None:
        manager._apply_pending_state_dict = lambda: None  # a stage has loaded it
        patching.wrap(manager, "_manager_state_dict", self._read_for_a_heal)
        if self._manager.heals_are_pulled:
            patching.wrap(manager._checkpoint_transport, "send_checkpoint", self._stage)
        else:  # its send_checkpoint returns only once the healer has the state
            patching.wrap(manager, "_manager_state_dict", self._stage)

    def _wrap_group(self, group: Any) -> None:
        # torchft 0.2.0 calls it `configure`.
        reconfigure = "configure" if hasattr(group, "configure") else "reconfigure"
        patching.around(group, reconfigure, self._stages.reconfiguring)
        patching.wrap(group, "allreduce", self._collective)
        if self._stages.group_error:
            group.errored = self._stages.group_error

    def _wrap_blocking_calls(self) -> None:
        if self._manager.group.is_gloo or self._manager.group.is_nccl:
            patching.wrap(self._manager.group.public, "_create_pg", self._blocking)
        _wrap_connecting()

    def _start_quorum(self, start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        stages, manager = self._stages, self._manager
        if stages.may_heal and self._unused_request == (args, kwargs):
            return  # a second `zero_grad`: the other groups are in the round that the first began
        stages.begin()
        if stages.skips_round and stages.skips_round():
            manager.stand_alone()
            manager.public.report_error(RuntimeError("ftjobs: training is over"))
            return
        stands = not manager.has_async_quorum or (stages.may_heal and stages.may_heal())
        with stages.in_torchft(), manager.script.standing() if stands else contextlib.nullcontext():
            start(*args, **kwargs)
            if stands:
                manager.public.wait_quorum()
        stages.begun()
        self._unused_request = args, kwargs

    def _wait_quorum(self, wait: Callable[[], None]) -> None:
        stages, self._unused_request = self._stages, None
        if self._manager.script.is_on_an_errand:  # a loader asks about the quorum that it is for
            return
        with stages.in_torchft(), stages.waiting_for_groups():
            self._manager.wait_for_quorum(stages.while_waiting)
            wait()

    def _join(self, join: Callable[..., None], **options: Any) -> None:
        self._joining, self._quorum = options, None
        with self._stages.joining():
            self._stages.ask()
            try:
                with contextlib.suppress(HealPutOff):
                    join(**options)
            finally:
                if self._quorum:
                    self._stages.joined(self._quorum)

    def _ask(self, ask: Callable[..., Any], **request: Any) -> Any:
        granted = ask(**request)
        members = granted.replica_world_size
        is_first_sync = granted.max_step == 0 and members > 1 and request["init_sync"]
        self._quorum = quorum = Quorum(
            id=granted.quorum_id,
            step=granted.max_step,
            position=granted.replica_rank,
            members=members,
            store_address=granted.store_address,
            has_healer=self._joining["allow_heal"]
            and (is_first_sync or granted.max_world_size < members),
            roles={name: getattr(granted, name) for name in _ROLES},
            device=self._joining["curr_device"],
        )
        self._stages.granted(quorum)
        vars(granted := patching.Patchable(granted)).update(quorum.roles)
        return granted

    def _read_for_a_heal(self, read: Callable[[], Any]) -> Any:
        self._stages.serve()
        state = self._manager.script.run(read)
        if torch.cuda.is_initialized():  # it is sent in a stream of its own
            torch.cuda.synchronize()
        return state

    def _stage(self, stage: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = stage(*args, **kwargs)
        self._stages.staged()
        return result

    def _fetch(self, fetch: Callable[..., Any], **request: Any) -> Any:
        self._stages.fetch(request["src_rank"])
        is_pulled = self._manager.heals_are_pulled
        state = self._blocking(fetch, **request) if is_pulled else fetch(**request)
        self._stages.fetched(state)
        return state

    def _allreduce(self, reduce: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        reduction, self._unused_request = _reduction(tensor, *args, **kwargs), None
        with self._stages.in_torchft():
            self._stages.reduce(reduction)
            if reduction.start:
                args, kwargs = (), kwargs | {"reduce_op": reduction.operation}
            self._start = reduction.start
            try:
                work = reduce(tensor, *args, **kwargs)
            finally:
                self._start = None
        if hasattr(work, "_work"):  # after an error, it has nothing inside to wait for
            awaited = Span(self._stages.in_torchft, *reduction.while_awaited)
            work._work = _Awaited(work._work, awaited)
        return work

    def _collective(self, own: Callable[..., Any], tensors: Any, opts: Any) -> Any:
        stages = self._stages
        stages.before_collective()
        work = self._start(opts) if self._start else (stages.collective or own)(tensors, opts)
        stages.after_collective()
        return work

    def _should_commit(self, should_commit: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        self._unused_request = None
        with self._stages.in_torchft():
            self._stages.computed()
            committed = should_commit(*args, **kwargs)
            self._stages.ended(committed)
        return committed

    def _vote(
        self, cast: Callable[..., bool], rank: int, step: int, in_favour: bool, timeout: timedelta
    ) -> bool:
        vote, committed = Vote(step + 1, in_favour, timeout), False
        with self._stages.waiting_for_groups():
            self._stages.vote(vote)
            try:
                committed = cast(rank, step, vote.in_favour, timeout=vote.timeout)
            finally:
                self._stages.voted(committed)
        return committed

    def _report_error(self, report: Callable[[Exception], None], e: Exception) -> None:
        self._stages.error(e)
        report(e)

    def _blocking(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_joining = threading.current_thread().name.startswith("async_quorum")
        if is_joining and self._stages.blocking_call:
            return self._stages.blocking_call(lambda: call(*args, **kwargs))
        return call(*args, **kwargs)


class _Awaited(patching.Patchable):
    def __init__(self, work: Any, span: Span) -> None:
        super().__init__(work)
        self._span = span

    def wait(self, *timeout: Any) -> Any:
        with self._span():
            return self._native.wait(*timeout)


def _reduction(
    tensor: Any, should_quantize: bool = False, reduce_op: Any = ReduceOp.AVG, *_: Any, **__: Any
) -> Reduction:
    return Reduction(tensor, reduce_op, should_quantize, getattr(tensor, "contents", None))


@functools.cache
def _wrap_synchronize() -> None:
    def waiting() -> contextlib.AbstractContextManager[None]:
        return Seams._latest._stages.waiting_for_the_gpu()

    for module in (torchft.manager, torchft.process_group):
        patching.around(module, "synchronize", waiting)


@functools.cache
def _wrap_destroying() -> None:
    """A sharded state may need its process groups to be read."""

    def destroy(original: Callable[..., None], group: Any = None) -> None:
        if group is None:
            Seams._latest._stages.finished()
        original(group)

    patching.wrap(torch.distributed, "destroy_process_group", destroy)


@functools.cache
def _wrap_connecting() -> None:
    """Each of these waits for a dead peer until its timeout."""

    def blocking(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return Seams._latest._blocking(call, *args, **kwargs)

    def reach_manager(connect: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        client = patching.Patchable(blocking(connect, *args, **kwargs))
        patching.wrap(client, "_checkpoint_metadata", blocking)
        return client

    patching.wrap(torchft.process_group, "create_store_client", blocking)
    patching.wrap(torchft.process_group._MonitoredPipe, "recv", blocking)
    patching.wrap(torchft.manager, "ManagerClient", reach_manager)
