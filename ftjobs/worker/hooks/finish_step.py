"""When a member is gone, the survivors complete the step's allreduces among themselves.

1. The relay says who the survivors are. A thread of each rank stops its round and answers a roll
   call, because the script's own thread may be computing, or waiting for another rank of its group.
2. If all are in the same step, same-numbered ranks form a process group of their own.
3. The results that every rank can get from some survivor are kept, and sent to those that lack
   them. The rest are reduced again.

In any doubt the step fails, as it does in torchft. Import this only once torch is loaded.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torchft
from torch.distributed import ReduceOp

from ftjobs.model import guarantees
from ftjobs.model import worker_messages as messages
from ftjobs.worker.hooks import patching
from ftjobs.worker.hooks.doom import DoomedQuorums
from ftjobs.worker.hooks.gloo_work import outlast
from ftjobs.worker.hooks.reductions import Reductions
from ftjobs.worker.hooks.survivors import ROLL_CALL_SECS, Answer, RollCall, SurvivorsGroup

# A broken connection is often seen before the death behind it is reported. The news is worth
# waiting for as long as the step would take to redo, within these bounds.
_MIN_NEWS_SECS, _MAX_NEWS_SECS = 0.5, 3
# A sum is not here, because the script may scale it by a number of groups that is no longer true.
_REPEATABLE = (ReduceOp.AVG, ReduceOp.MAX, ReduceOp.MIN)


@dataclass
class _Round:
    quorum_id: int
    step: int
    reductions: Reductions
    contributes: bool
    # It has an allreduce that cannot be done again.
    in_doubt: bool = False
    voted: bool = False
    over: bool = False
    answered: bool = False
    survivors: SurvivorsGroup | None = None
    contributors: int = 0
    # The first this many allreduces have the lost group's share in them.
    kept: int = 0
    # Why this rank must vote against the step, whatever its allreduces did.
    veto: Exception | None = None


def require_a_fitting_group(manager: Any, setting: bool | None) -> None:
    patching.require_torchfts_group(manager)
    group = manager._pg
    is_known = isinstance(group, torchft.ProcessGroupGloo | torchft.ProcessGroupNCCL)
    if not is_known or type(group).allreduce is not torchft.ProcessGroupGloo.allreduce:
        raise patching.UnsuitedError(guarantees.NOT_A_PLAIN_GROUP)
    if isinstance(group, torchft.ProcessGroupNCCL) and not setting:
        raise patching.UnsuitedError(guarantees.NEVER_RUN_ON_NCCL)


class FinishStep:
    def __init__(self, manager: Any, interrupt: Callable[[messages.GiveUpQuorum], None]) -> None:
        patching.require(manager, "_participating_replica_world_size", "_min_replica_size")
        inspect.signature(manager.allreduce).bind(None, should_quantize=False, reduce_op=None)
        self._manager, self._group, self._interrupt = manager, manager._pg, interrupt
        self._on_gpu = isinstance(self._group, torchft.ProcessGroupNCCL)
        self._device = -1
        self._round: _Round | None = None
        self._granted: Any = None
        self._voted_at = time.monotonic()
        self._news = threading.Condition()
        self._heard_of: int | None = None
        self._regrouping = False
        # Quorums whose step cannot be finished by its survivors either.
        self._hopeless = DoomedQuorums()
        # Set while torchft's allreduce calls the process group's on our behalf.
        self._start_kept: Callable[[Any], Any] | None = None
        self._line = SimpleNamespace(allreduce=self._group.allreduce, errored=self._group.errored)

        manager._client = patching.Patchable(manager._client)
        patching.wrap(manager._client, "_quorum", self._ask_for_quorum)
        patching.wrap(manager._client, "should_commit", self._vote)
        patching.wrap(manager, "_async_quorum", self._begin_round)
        patching.wrap(manager, "allreduce", self._allreduce)
        patching.wrap(self._group, "allreduce", self._divert)
        patching.wrap(self._group, "errored", self._errored)

    def hear(self, order: messages.GiveUpQuorum) -> None:
        """An order can come twice. A second death comes as an order with no `regroup`."""
        with self._news:
            if order.regroup is None:
                self._give_up(order)
            elif order.quorum_id != self._heard_of:
                self._regrouping = True
                threading.Thread(target=self._regroup, args=[order], daemon=True).start()
            self._heard_of = order.quorum_id
            self._news.notify_all()
        self._interrupt(order)

    # The script's side

    def _ask_for_quorum(self, ask: Callable[..., Any], **request: Any) -> Any:
        self._granted = ask(**request)
        return self._granted

    def _begin_round(self, join: Callable[..., None], **options: Any) -> None:
        manager, last, spares = self._manager, self._round, []
        if last:
            with last.reductions.lock:
                spares = last.reductions.spares() if last.over and not last.answered else []
                last.over = True
        join(**options)
        if last and last.survivors:  # only now has every survivor read all that was sent to it
            last.survivors.close([])
        contributors = manager._participating_replica_world_size
        reductions = Reductions(self._line, contributors, self._on_gpu, spares, self._after_error)
        with self._news:
            self._device = options["curr_device"]
            quorum, contributes = self._granted, manager._participating_replica_rank is not None
            self._round = _Round(quorum.quorum_id, quorum.max_step, reductions, contributes)
            self._news.notify_all()

    def _allreduce(
        self,
        allreduce: Callable[..., Any],
        tensor: torch.Tensor,
        should_quantize: bool = False,
        reduce_op: Any = ReduceOp.AVG,
    ) -> Any:
        if not self._manager.errored():
            self._manager.wait_quorum()
        round_, copy = self._round, None
        if self._manager.errored() or round_ is None or round_.over:
            return allreduce(tensor, should_quantize=should_quantize, reduce_op=reduce_op)
        if not should_quantize and _can_be_repeated(tensor, reduce_op):
            with contextlib.suppress(RuntimeError):  # no memory
                copy = round_.reductions.make_copy(tensor)
        if copy is None:
            # If the survivors have regrouped already, it fails on the connections that were cut.
            round_.in_doubt = True
            return allreduce(tensor, should_quantize=should_quantize, reduce_op=reduce_op)
        # torchft would divide by the groups that began the step, so it is asked for a sum.
        averaged, start = reduce_op == ReduceOp.AVG, round_.reductions.start
        self._start_kept = lambda options: start(tensor, copy, options, averaged)
        try:
            return allreduce(tensor, reduce_op=ReduceOp.SUM if averaged else reduce_op)
        finally:
            self._start_kept = None

    def _divert(self, reduce: Callable[..., Any], tensors: Any, opts: Any) -> Any:
        return self._start_kept(opts) if self._start_kept else reduce(tensors, opts)

    def _after_error(self) -> None:
        """Cuts this rank's connections first, or its neighbours would see the error in turn."""
        round_ = self._round
        if round_ is None or self._manager.errored():
            return
        self._interrupt(messages.GiveUpQuorum(round_.quorum_id))
        patience = min(max(time.monotonic() - self._voted_at, _MIN_NEWS_SECS), _MAX_NEWS_SECS)
        with self._news:
            self._news.wait_for(lambda: self._heard_of == round_.quorum_id, patience)
            self._news.wait_for(lambda: not self._regrouping)

    def _errored(self, errored: Callable[[], Exception | None]) -> Exception | None:
        """An aborted NCCL group says so, which must not fail a step that no longer needs it."""
        if error := errored():
            with self._news:
                self._news.wait_for(lambda: not self._regrouping)
        return None if self._round and self._round.survivors else error

    def _vote(
        self, vote: Callable[..., bool], rank: int, step: int, in_favour: bool, **options: Any
    ) -> bool:
        round_, manager = self._round, self._manager
        if round_ is None or round_.over:
            return vote(rank, step, in_favour, **options)
        # A rank that voted before the roll call learns its outcome from one that had not.
        key = f"ftjobs/contributors/{round_.quorum_id}"
        in_favour = self._is_complete(round_) and in_favour
        if in_favour and round_.survivors:
            manager._store.set(key, str(round_.contributors))
        committed = False
        try:
            committed = vote(rank, step, in_favour, **options)
        finally:
            self._end(round_, committed)
        if committed and round_.answered and manager._store.check([key]):
            manager._participating_replica_world_size = int(manager._store.get(key))
        return committed

    def _is_complete(self, round_: _Round) -> bool:
        """torchft leaves a sum that the script never waited for undivided, and so do we."""
        reductions, error = round_.reductions, None
        forgotten = [] if self._manager.errored() else reductions.not_waited_for()
        try:
            for number in forgotten:
                reductions.deliver(number, divide=False)
        except Exception as failure:
            error = failure
        with reductions.lock:
            round_.voted = True
        if round_.survivors and (forgotten or round_.in_doubt):
            error = RuntimeError("ftjobs: this step has an allreduce that cannot be done again")
        if round_.kept and not self._ranks_made_as_many_allreduces(round_):
            error = RuntimeError("ftjobs: this step cannot be finished alike on all ranks")
        if error := round_.veto or error:
            self._manager.report_error(error)
        return error is None

    def _ranks_made_as_many_allreduces(self, round_: _Round) -> bool:
        """If they did not, one number may stand for different tensors on different ranks."""
        key, count = f"ftjobs/allreduces/{round_.quorum_id}", len(round_.reductions)
        return int(self._manager._store.compare_set(key, "", str(count))) == count

    def _end(self, round_: _Round, committed: bool) -> None:
        with round_.reductions.lock:
            round_.over = True
        self._voted_at = time.monotonic()
        if loose_ends := round_.reductions.let_go():
            self._interrupt(messages.GiveUpQuorum(round_.quorum_id))
            outlast(self._group._pg, loose_ends)
        if round_.survivors and not committed:
            round_.survivors.close(loose_ends)

    # The side of the relay's orders

    def _give_up(self, order: messages.GiveUpQuorum) -> None:
        self._hopeless.add(order.quorum_id)
        if (round_ := self._round) and round_.quorum_id == order.quorum_id:
            if order.left_out:
                round_.veto = RuntimeError("ftjobs: the other groups have gone on without this one")
            if round_.survivors:
                round_.survivors.cut()

    def _regroup(self, order: messages.GiveUpQuorum) -> None:
        assert order.regroup is not None
        wanted = order.quorum_id, order.regroup.step

        def has_begun() -> bool:
            return self._round is not None and (self._round.quorum_id, self._round.step) >= wanted

        try:
            with self._news:
                self._news.wait_for(has_begun, ROLL_CALL_SECS)
                round_ = self._round
            if round_ and (round_.quorum_id, round_.step) == wanted:
                with round_.reductions.lock:
                    if not (round_.over or round_.in_doubt or self._manager.errored()):
                        self._take_part(round_, order.regroup)
                        return
        finally:
            with self._news:
                self._regrouping = False
                self._news.notify_all()
        with contextlib.suppress(RuntimeError):
            self._roll_call(order.quorum_id, order.regroup).decline()

    def _take_part(self, round_: _Round, regroup: messages.Regroup) -> None:
        reductions, quorum_id = round_.reductions, round_.quorum_id
        results, blank = reductions.results(), reductions.blanks()
        answer = Answer(len(results), reductions.delivered(), round_.contributes, round_.voted)
        round_.answered = True

        def meet() -> tuple[SurvivorsGroup, int, int, list[torch.Tensor]] | None:
            roll_call = self._roll_call(quorum_id, regroup)
            kept, answers = roll_call.answer(answer) or (0, [])
            contributors = sum(each.contributes for each in answers)
            if contributors < max(1, self._manager._min_replica_size):
                return None
            if self._on_gpu:  # a new thread starts on GPU 0, and in the script's stream
                torch.cuda.set_device(self._device)
                torch.cuda.set_stream(torch.cuda.Stream())
            group = SurvivorsGroup(
                self._group, roll_call.meeting_place(), regroup, lambda: quorum_id in self._hopeless
            )
            counts = [min(each.results, kept) for each in answers]
            return group, contributors, kept, group.catch_up(counts, results[:kept], blank)

        try:
            if met := self._hopeless.abandonable(quorum_id, meet):
                round_.survivors, round_.contributors, round_.kept, _ = met
                reductions.move_to(*met)
        except Exception as error:  # the others may go on, so this rank cannot commit on its own
            round_.veto = error

    def _roll_call(self, quorum_id: int, regroup: messages.Regroup) -> RollCall:
        manager = self._manager
        return RollCall(quorum_id, regroup, manager._group_rank, manager._group_world_size)


def _can_be_repeated(tensor: torch.Tensor, operation: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_sparse
    is_valid = tensor.is_floating_point() or operation != ReduceOp.AVG
    return is_plain and is_valid and any(operation == each for each in _REPEATABLE)
