"""The survivors of a broken quorum agree to finish its step, and connect to each other."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import DistStoreError, PrefixStore, Store, Work

from ftjobs.model.worker_messages import Regroup
from ftjobs.worker.adapter.manager import Group
from ftjobs.worker.state.heal_board import connect
from ftjobs.worker.step import sockets
from ftjobs.worker.step.gloo_work import AbandonableWork, outlast
from ftjobs.worker.step.kept_results import Answer, results_to_keep

# A rank answers from a thread, however busy it is. One that has not by now is in trouble too.
ROLL_CALL_SECS = 5


class RollCall:
    """All ranks of all survivors go on, or none does. The first verdict in the store stands."""

    def __init__(self, quorum_id: int, regroup: Regroup, rank: int, ranks: int) -> None:
        self._regroup, self._rank, self._ranks = regroup, rank, ranks
        prefix = f"ftjobs/{quorum_id}/without/{regroup.gone}"
        self._store = PrefixStore(prefix, connect(regroup.store))

    def decline(self) -> None:
        self._propose(None)

    def answer(self, answer: Answer) -> tuple[int, list[Answer]] | None:
        """Returns how many results to keep and the answers of the same-numbered ranks.

        None means that the step is dropped.
        """
        store, regroup = self._store, self._regroup
        store.set(f"{regroup.position}/{self._rank}", json.dumps(answer))
        if store.add(f"present/{regroup.step}", 1) == regroup.size * self._ranks:
            self._propose(results_to_keep([self._answers(rank) for rank in range(self._ranks)]))
        with contextlib.suppress(DistStoreError):
            store.wait(["verdict"], timedelta(seconds=ROLL_CALL_SECS))
        kept = self._propose(None)
        return None if kept is None else (kept, self._answers(self._rank))

    def meeting_place(self) -> Store:
        return PrefixStore(f"group/{self._rank}", self._store)

    def _answers(self, rank: int) -> list[Answer]:
        keys = [f"{position}/{rank}" for position in range(self._regroup.size)]
        return [Answer(*json.loads(value)) for value in self._store.multi_get(keys)]

    def _propose(self, kept: int | None) -> int | None:
        verdict: int | None = json.loads(self._store.compare_set("verdict", "", json.dumps(kept)))
        return verdict


class SurvivorsGroup:
    """A process group beside torchft's own, for the rest of one step."""

    def __init__(
        self, like: Group, store: Store, regroup: Regroup, is_lost: Callable[[], bool]
    ) -> None:
        self._is_gloo, self._position, self._is_lost = like.is_gloo, regroup.position, is_lost
        open_before = sockets.open_sockets()
        self._group = like.sibling(store, regroup.position, regroup.size)
        self._connections = sockets.opened_by(self._group, open_before) if like.is_gloo else set()

    def catch_up(
        self, counts: list[int], own: list[torch.Tensor], blank: Callable[[int], torch.Tensor]
    ) -> list[torch.Tensor]:
        """Whoever has the most results sends them. Returns those that this rank lacked."""
        sender, received = counts.index(max(counts)), []
        for number in range(min(counts), max(counts)):
            if self._position == sender:
                result = own[number]
            else:
                result = torch.empty_like(own[number]) if number < len(own) else blank(number)
            result = result if self._is_gloo else result.cuda()
            self._group.public.broadcast_one(result, sender).wait()
            if error := self.errored():
                raise error
            received.append(result)
        return received[len(own) - min(counts) :]

    def allreduce(self, tensors: list[torch.Tensor], options: Any) -> Work:
        work: Work = self._group.allreduce(tensors, options)
        return AbandonableWork(work, self._group, self._is_lost) if self._is_gloo else work

    def errored(self) -> Exception | None:
        error: Exception | None = self._group.errored()
        return error

    def cut(self) -> None:
        sockets.cut(self._connections)
        if not self._is_gloo:
            self._group.abort()

    def close(self, loose_ends: list[Work]) -> None:
        self.cut()
        outlast(self._group.native, loose_ends)
        self._group.public.shutdown()
