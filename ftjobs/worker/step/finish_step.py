"""When a member is gone, the survivors complete the step's allreduces among themselves.

1. The relay says who the survivors are. A thread of each rank stops its round and answers a roll
   call, because the script's own thread may be computing, or waiting for another rank of its group.
2. If all are in the same step, same-numbered ranks form a process group of their own.
3. The results that every rank can get from some survivor are kept, and sent to those that lack
   them. The rest are reduced again.

In any doubt the step fails, as it does in torchft.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed import ReduceOp

from ftjobs.model import worker_messages as messages
from ftjobs.worker import threads
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.adapter.stages import Quorum, Reduction, Vote
from ftjobs.worker.broken_quorums import BrokenQuorums
from ftjobs.worker.step.gloo_work import outlast
from ftjobs.worker.step.interrupts import Interrupts
from ftjobs.worker.step.kept_results import Answer
from ftjobs.worker.step.reductions import Reductions
from ftjobs.worker.step.survivors import ROLL_CALL_SECS, RollCall, SurvivorsGroup

# A broken connection is often seen before the death behind it is reported. The news is worth
# waiting for as long as the step would take to redo, within these bounds.
_MIN_NEWS_SECS, _MAX_NEWS_SECS = 0.5, 3
# A sum is not here, because the script may scale it by a number of groups that is no longer true.
_REPEATABLE = (ReduceOp.AVG, ReduceOp.MAX, ReduceOp.MIN)


@dataclass
class _Round:
    quorum_id: int
    step: int
    device: int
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


class FinishStep:
    def __init__(self, manager: Manager, interrupts: Interrupts) -> None:
        self._manager, self._torchfts, self._group = manager, manager.public, manager.group
        self._interrupts = interrupts
        self._on_gpu = self._group.is_nccl
        self._round: _Round | None = None
        self._spares: list[torch.Tensor] = []
        self._voted_at = time.monotonic()
        self._news = threading.Condition()
        self._heard_of: int | None = None
        self._regrouping = False
        # Quorums that lost a second member. Their step is dropped.
        self._given_up = BrokenQuorums()
        self._line = SimpleNamespace(allreduce=interrupts.allreduce, errored=self._group.errored)

    # The stages of a step, in their order

    def close_round(self) -> None:
        self._spares = []
        if last := self._round:
            with last.reductions.lock:
                if last.over and not last.answered:
                    self._spares = last.reductions.spares()
                last.over = True

    def open_round(self, quorum: Quorum) -> None:
        # Only now has every survivor of the last round read all that was sent to it.
        if self._round and self._round.survivors:
            self._round.survivors.close([])
        manager, spares, self._spares = self._manager, self._spares, []
        groups, contributes = manager.contributors, manager.contributes
        reductions = Reductions(self._line, groups, self._on_gpu, spares, self._after_error)
        with self._news:
            self._round = _Round(quorum.id, quorum.step, quorum.device, reductions, contributes)
            self._news.notify_all()

    def keep_a_copy(self, reduction: Reduction) -> None:
        if not self._torchfts.errored():
            self._torchfts.wait_quorum()
        round_, tensor, copy = self._round, reduction.tensor, None
        if self._torchfts.errored() or round_ is None or round_.over:
            return
        if not reduction.is_quantized and _can_be_repeated(tensor, reduction.operation):
            with contextlib.suppress(RuntimeError):  # no memory
                copy = round_.reductions.make_copy(tensor)
        if copy is None:
            # If the survivors have regrouped already, it fails on the connections that were cut.
            round_.in_doubt = True
            return
        # torchft would divide by the groups that began the step, so it is asked for a sum.
        if averaged := reduction.operation == ReduceOp.AVG:
            reduction.operation = ReduceOp.SUM
        reduction.start = functools.partial(
            round_.reductions.start, tensor, copy, averaged, reduction.contents
        )

    def group_error(self) -> Exception | None:
        """An aborted NCCL group says so, which must not fail a step that no longer needs it."""
        error: Exception | None = self._group.errored()
        if error:
            with self._news:
                self._news.wait_for(lambda: not self._regrouping)
        return None if self._round and self._round.survivors else error

    def complete(self, vote: Vote) -> None:
        if (round_ := self._round) is None or round_.over:
            return
        if error := self._why_incomplete(round_):
            self._torchfts.report_error(error)
            vote.in_favour = False
        if vote.in_favour and round_.survivors:
            # A rank that voted before the roll call learns its outcome from one that had not.
            self._manager.store.set(_contributors_key(round_), str(round_.contributors))

    def end_round(self, committed: bool) -> None:
        if (round_ := self._round) is None or round_.over:
            return
        with round_.reductions.lock:
            round_.over = True
        self._voted_at = time.monotonic()
        if loose_ends := round_.reductions.let_go():
            self._interrupts.interrupt(messages.GiveUpQuorum(round_.quorum_id))
            outlast(self._group.native, loose_ends)
        if round_.survivors and not committed:
            round_.survivors.close(loose_ends)
        store, key = self._manager.store, _contributors_key(round_)
        if committed and round_.answered and store.check([key]):
            self._manager.contributors = int(store.get(key))

    def _after_error(self) -> None:
        """Cuts this rank's connections first, or its neighbours would see the error in turn."""
        round_ = self._round
        if round_ is None or self._torchfts.errored():
            return
        self._interrupts.interrupt(messages.GiveUpQuorum(round_.quorum_id))
        patience = min(max(time.monotonic() - self._voted_at, _MIN_NEWS_SECS), _MAX_NEWS_SECS)
        with self._news:
            self._news.wait_for(lambda: self._heard_of == round_.quorum_id, patience)
            self._news.wait_for(lambda: not self._regrouping)

    def _why_incomplete(self, round_: _Round) -> Exception | None:
        reductions, error = round_.reductions, None
        forgotten = [] if self._torchfts.errored() else reductions.not_waited_for()
        try:
            for number in forgotten:
                # If the script never called `wait()`, torchft does not divide the sum by the number
                # of groups. Keep that behaviour.
                reductions.deliver(number, divide=False)
        except Exception as failure:
            error = failure
        with reductions.lock:
            round_.voted = True
        if round_.survivors and (forgotten or round_.in_doubt):
            error = RuntimeError("ftjobs: this step has an allreduce that cannot be done again")
        if round_.kept and not self._ranks_made_as_many_allreduces(round_):
            error = RuntimeError("ftjobs: this step cannot be finished alike on all ranks")
        return round_.veto or error

    def _ranks_made_as_many_allreduces(self, round_: _Round) -> bool:
        """If they did not, one number may stand for different tensors on different ranks."""
        key, count = f"ftjobs/allreduces/{round_.quorum_id}", len(round_.reductions)
        return int(self._manager.store.compare_set(key, "", str(count))) == count

    # The relay's orders

    def hear(self, order: messages.GiveUpQuorum) -> None:
        """An order can come twice. A second death comes as an order with no `regroup`."""
        with self._news:
            if order.regroup is None:
                self._give_up(order)
            elif order.quorum_id != self._heard_of:
                self._regrouping = True
                threads.start(self._regroup, order)
            self._heard_of = order.quorum_id
            self._news.notify_all()

    def _give_up(self, order: messages.GiveUpQuorum) -> None:
        self._given_up.add(order.quorum_id)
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
                    if not (round_.over or round_.in_doubt or self._torchfts.errored()):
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
            if contributors < max(1, self._manager.min_groups):
                return None
            if self._on_gpu:  # a new thread starts on GPU 0, and in the script's stream
                torch.cuda.set_device(round_.device)
                torch.cuda.set_stream(torch.cuda.Stream())
            group = SurvivorsGroup(
                self._group, roll_call.meeting_place(), regroup, lambda: quorum_id in self._given_up
            )
            counts = [min(each.results, kept) for each in answers]
            return group, contributors, kept, group.catch_up(counts, results[:kept], blank)

        try:
            if met := self._given_up.abandonable(quorum_id, meet):
                round_.survivors, round_.contributors, round_.kept, _ = met
                reductions.move_to(*met)
        except Exception as error:  # the others may go on, so this rank cannot commit on its own
            round_.veto = error

    def _roll_call(self, quorum_id: int, regroup: messages.Regroup) -> RollCall:
        return RollCall(quorum_id, regroup, self._manager.rank, self._manager.ranks)


def _contributors_key(round_: _Round) -> str:
    return f"ftjobs/contributors/{round_.quorum_id}"


def _can_be_repeated(tensor: torch.Tensor, operation: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_sparse
    is_valid = tensor.is_floating_point() or operation != ReduceOp.AVG
    return is_plain and is_valid and any(operation == each for each in _REPEATABLE)
