"""The survivors of a doomed quorum agree to finish its step, and connect to each other."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from dataclasses import astuple, dataclass
from datetime import timedelta
from typing import Any

import torch
import torchft
from torch.distributed import DistStoreError, PrefixStore, Store, Work

from ftjobs.model.worker_messages import Regroup
from ftjobs.worker.hooks import sockets
from ftjobs.worker.hooks.gloo_work import AbandonableWork, outlast
from ftjobs.worker.hooks.heal_board import connect

# A rank answers from a thread, however busy it is. One that has not by now is in trouble too.
ROLL_CALL_SECS = 5


@dataclass
class Answer:
    results: int
    contributes: bool


class RollCall:
    """All ranks of all survivors go on, or none does. The first verdict in the store stands."""

    def __init__(self, quorum_id: int, regroup: Regroup, rank: int, ranks: int) -> None:
        self._regroup, self._rank, self._ranks = regroup, rank, ranks
        prefix = f"ftjobs/{quorum_id}/without/{regroup.gone}"
        self._store = PrefixStore(prefix, connect(regroup.store))

    def decline(self) -> None:
        self._propose("drop")

    def answer(self, answer: Answer, has_voted: bool) -> list[Answer] | None:
        """The answers of the survivors' same-numbered ranks, or None if the step is dropped.

        A group whose ranks have all voted may be committing right now, so that drops it too.
        """
        store, regroup = self._store, self._regroup
        store.set(f"{self._rank}/{regroup.position}", json.dumps(astuple(answer)))
        if not has_voted and store.add(f"undecided/{regroup.position}", 1) == 1:
            store.add("undecided", 1)
        if store.add(f"present/{regroup.step}", 1) == regroup.size * self._ranks:
            self._propose("finish" if store.add("undecided", 0) == regroup.size else "drop")
        with contextlib.suppress(DistStoreError):
            store.wait(["verdict"], timedelta(seconds=ROLL_CALL_SECS))
        if self._propose("drop") == b"drop":
            return None
        keys = [f"{self._rank}/{position}" for position in range(regroup.size)]
        return [Answer(*json.loads(value)) for value in store.multi_get(keys)]

    def meeting_place(self) -> Store:
        return PrefixStore(f"group/{self._rank}", self._store)

    def _propose(self, verdict: str) -> bytes:
        return self._store.compare_set("verdict", "", verdict)


class SurvivorsGroup:
    """A process group beside torchft's own, for the rest of one step."""

    def __init__(
        self, like: Any, store: Store, regroup: Regroup, is_lost: Callable[[], bool]
    ) -> None:
        self._is_gloo = isinstance(like, torchft.ProcessGroupGloo)
        self._position, self._is_lost = regroup.position, is_lost
        kind = torchft.ProcessGroupGloo if self._is_gloo else torchft.ProcessGroupNCCL
        self._group: Any = kind(timeout=like._timeout)
        open_before = sockets.open_sockets()
        self._group._pg = self._group._create_pg(store, regroup.position, regroup.size)
        opened = sockets.open_sockets().keys() - open_before
        self._connections = sockets.of_gloo(opened, like._timeout) if self._is_gloo else set()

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
            self._group.broadcast_one(result, sender).wait()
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
            self._group.abort(errored=False)

    def close(self, loose_ends: list[Work]) -> None:
        self.cut()
        outlast(self._group._pg, loose_ends)
        self._group.shutdown()
