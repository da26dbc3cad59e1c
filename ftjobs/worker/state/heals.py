"""Makes a heal happen between two steps, take as long as it needs, and count for all ranks or none.

A script's thread waits in `start_quorum` whenever someone may have to heal, and reads or loads the
state there. After a surprise, the healer sits the round out, and all wait in the next one.

torchft starts its timeouts while a heal is still under way: the healer's as the source gathers
its state, and everyone else's in their first collective. Here the members wait for each other
before those clocks start, on counters in the quorum's store:

1. Before the reconfigure, which all members go through together, a source raises `staging/N`,
   and a healer raises `fetching` and `loading`.
2. A healer fetches once its source has lowered `staging/N`.
3. Nobody leaves the quorum call until `fetching` is 0.
4. Nor until `loading` is 0.

Each rank heals from the same-numbered rank of its source, so after 3 and 4 a group's ranks also
wait for each other. A wait lasts only while some rank is at work. Then torchft's timeouts apply.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ftjobs.model.worker_messages import HookSettings
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.adapter.stages import HealPutOff, Quorum, Vote
from ftjobs.worker.adapter.torch_internals import unseen_by_autograd
from ftjobs.worker.broken_quorums import BrokenQuorums
from ftjobs.worker.state.heal_board import Board, connect
from ftjobs.worker.state.registered import RegisteredState
from ftjobs.worker.state.traffic import Traffic

_PULSE_SECS = 0.5
# A group's ranks see the same heals in the same order, so they count alike.
_HEAL_NUMBERS = itertools.count()


class WholeHeals:
    """Its methods are stages of a step, and stand in their order."""

    def __init__(
        self,
        manager: Manager,
        state: RegisteredState,
        broken: BrokenQuorums,
        traffic: Traffic,
        settings: Callable[[], HookSettings],
    ) -> None:
        self._manager, self._state, self._settings = manager, state, settings
        self._broken, self._traffic = broken, traffic
        self._heal: _Heal | None = None
        self._counters: dict[str, int] = {}
        self._is_complete = self._has_committed = False

    def may_heal(self) -> bool:
        """Unless every group has just committed a step together with this one."""
        is_calm = self._is_complete and self._has_committed
        self._has_committed = False
        return not is_calm or self._manager.quorum_id in self._broken

    def plan(self, quorum: Quorum) -> None:
        manager, self._heal = self._manager, None
        self._is_complete = quorum.members >= self._settings().replica_count
        self._counters = manager.public.state_dict()
        if quorum.heals and 0 < quorum.step == self._counters["step"]:
            # The relay has set this group back. It must stay behind if the heal fails.
            self._counters["step"] -= 1
            manager.public.load_state_dict(self._counters)
        if quorum.has_healer:
            self._is_complete, stands = False, manager.script.stands
            prefix = f"heal/{next(_HEAL_NUMBERS)}"
            if manager.ranks > 1:
                self._take_rank_zeros_roles(quorum, f"ftjobs/{prefix}/roles")
                stands = self._all_ranks_stand(f"ftjobs/{prefix}/stands")
            patience_secs = self._settings().hang_timeout_secs
            self._heal = _Heal(
                manager, quorum, prefix, self._broken, self._traffic, patience_secs, stands
            )

    def _all_ranks_stand(self, prefix: str) -> bool:
        manager = self._manager
        manager.store.set(f"{prefix}/{manager.rank}", str(manager.script.stands))
        keys = [f"{prefix}/{rank}" for rank in range(manager.ranks)]
        return b"False" not in manager.store.multi_get(keys)

    def _take_rank_zeros_roles(self, quorum: Quorum, key: str) -> None:
        """torchft gives each rank of a group another source, which can make the ranks differ.

        At step 0 only the source's gradients count, and under LocalSGD each has other weights.
        """
        if self._manager.rank == 0:
            self._manager.store.set(key, json.dumps(quorum.roles))
        quorum.roles = json.loads(self._manager.store.get(key))

    def put_off_after_a_surprise(self, *_: object) -> None:
        """For both ends, because a transport may send only while the healer receives."""
        if self._heal and self._heal.is_put_off:
            raise HealPutOff

    def announce_staged(self) -> None:
        if self._heal:
            self._heal.members.release(self._heal.staging)

    def wait_for_source(self, source: int) -> None:
        assert self._heal is not None
        self._heal.wait_for_source(source)

    def note_fetched(self, state: Any) -> None:
        assert self._heal is not None
        self._heal.lacks_state = False

    def load_if_all_ranks_fetched(self, quorum: Quorum) -> None:
        if (heal := self._heal) is None:
            return
        manager, is_whole = self._manager, heal.finish()
        with heal.loading():
            if manager.has_unloaded_state and is_whole:
                manager.script.run(self._load)
            elif manager.has_unloaded_state:
                # A group's step is that of the rank that asks last. So if this rank kept its shard,
                # the rank that got none could pass for healed and train on with stale weights.
                manager.take_fetched_state()
                manager.public.load_state_dict(self._counters)
                manager.public.report_error(RuntimeError("another rank of this group did not heal"))

    def _load(self) -> None:
        """The forward pass may have run, in a script that calls `zero_grad` after it.

        Its backward pass then gives nonsense. That is harmless with an asynchronous quorum, where
        torchft discards a healer's gradients.
        """
        manager = self._manager
        if torch.cuda.is_initialized():  # it was received in a stream of its own
            torch.cuda.synchronize()
        with unseen_by_autograd() if manager.has_async_quorum else contextlib.nullcontext():
            self._state.load(manager.take_fetched_state())
        self._state.healed_at = manager.public.state_dict()["step"]

    def wait_for_quorum(self) -> None:
        """A healer with no collective in its step would otherwise vote before it has a quorum."""
        self._manager.public.num_participants()

    def veto_if_not_healed(self, vote: Vote) -> None:
        if self._heal and self._heal.lacks_state:
            vote.in_favour = False

    def note_round(self, committed: bool) -> None:
        self._has_committed = committed


class _Heal:
    """This rank's part in one quorum that has a healer, be it source, healer or bystander."""

    def __init__(
        self,
        manager: Manager,
        quorum: Quorum,
        group_prefix: str,
        broken: BrokenQuorums,
        traffic: Traffic,
        patience_secs: float,
        stands: bool,
    ) -> None:
        self._stands = stands
        self._traffic = traffic
        self._patience_secs = patience_secs
        self._ranks = manager.ranks
        self._resting = threading.Event()
        self.lacks_state = quorum.heals
        self.staging = f"staging/{quorum.position}"
        # The same-numbered ranks of all members, and then the ranks of this group.
        prefix = f"{quorum.id}/{quorum.step}/{manager.rank}"
        self.members = Board(lambda: connect(quorum.store_address), prefix, broken, quorum.id)
        self._group = Board(lambda: manager.store, group_prefix, broken, None)
        if (quorum.serves or quorum.heals) and not stands:
            self.members.add("surprised")
        if quorum.serves:
            self.members.hold(self.staging)
        if quorum.heals:
            self.members.hold("fetching")
            self.members.hold("loading")
        self._start_pulsing()

    @property
    def is_put_off(self) -> bool:
        return not self._stands or self.members.read("surprised") > 0

    def wait_for_source(self, source: int) -> None:
        self._wait_for_members(f"staging/{source}")
        if self.members.read(f"staging/{source}/failed"):
            raise RuntimeError("the source could not hand over its state")
        self._start_pulsing()

    def finish(self) -> bool:
        """Waits until nobody fetches. True if no rank of this group still lacks the state."""
        if self.members.holds(self.staging):
            self.members.add(f"{self.staging}/failed")
            self.members.release(self.staging)
        self.members.release("fetching")
        self._wait_for_members("fetching")
        if self._ranks == 1:
            return not self.lacks_state
        self._group.add("current", not self.lacks_state)
        self._meet_own_ranks("fetched")
        return self._group.agree("whole", self._group.read("current") == self._ranks)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """At its end, it waits for all who load."""
        if self.members.holds("loading"):
            self._start_pulsing()
        try:
            yield
        finally:
            self._resting.set()
            self.members.release("loading")
        self._wait_for_members("loading")
        self._meet_own_ranks("loaded")

    def _wait_for_members(self, name: str) -> None:
        self._resting.set()
        self.members.wait(name, on_pulse=self._group.pulse)

    def _meet_own_ranks(self, name: str) -> None:
        """A rank that went ahead would wait for the others in a call that has a timeout."""
        if self._ranks > 1:
            self._group.add(name)
            self._group.wait(name, self._ranks)

    def _start_pulsing(self) -> None:
        self._resting = threading.Event()
        threading.Thread(target=self._pulse, args=[self._resting], daemon=True).start()

    def _pulse(self, resting: threading.Event) -> None:
        """Only a transfer shows progress, so other work is trusted for a limited time."""
        received, moved_at = self._traffic.bytes_received, time.monotonic()
        while not resting.wait(_PULSE_SECS):
            if received != self._traffic.bytes_received:
                received, moved_at = self._traffic.bytes_received, time.monotonic()
            if time.monotonic() - moved_at < self._patience_secs:
                self.members.pulse()
                self._group.pulse()
