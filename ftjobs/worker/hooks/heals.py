"""Lets a heal take as long as it needs, and makes it count for all of a group's ranks or none.

torchft starts its timeouts while a heal is still under way: the healer's as the source gathers
its state, and everyone else's in their first collective. Here the members wait for each other
before those clocks start, on counters in the quorum's store:

1. Before the reconfigure, which all members go through together, a source raises `staging/N`,
   and a healer raises `fetching` and `loading`.
2. A healer fetches once its source has lowered `staging/N`.
3. Nobody leaves the quorum call until `fetching` is 0.
4. Nobody goes on until `loading` is 0. With an asynchronous quorum a healer loads at the commit,
   so this wait comes before the next quorum, from which a slow healer would be left out.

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
from datetime import timedelta
from typing import Any

from ftjobs.worker.hooks import patching
from ftjobs.worker.hooks.doom import DoomedQuorums
from ftjobs.worker.hooks.heal_board import Board, connect
from ftjobs.worker.hooks.transfers import Transfers, over_http

_PULSE_SECS = 0.5
# A group's ranks see the same heals in the same order, so they count alike.
_HEAL_NUMBERS = itertools.count()
# The fields of a quorum that say who heals from whom.
_ROLES = (
    "heal",
    "recover_src_manager_address",
    "recover_src_replica_rank",
    "recover_dst_replica_ranks",
)


class WholeHeals:
    def __init__(
        self,
        manager: Any,
        doomed: DoomedQuorums,
        transfers: Transfers,
        patience_secs: Callable[[], float],
    ) -> None:
        patching.require(manager, "_store", "_init_sync", "_pending_state_dict", "_quorum_future")
        patching.require(manager, "_async_quorum", "_apply_pending_state_dict", "_use_async_quorum")
        patching.require(manager, "_manager_state_dict", "_group_world_size", "_group_rank")
        self._manager = manager
        self._doomed = doomed
        self._transfers = transfers
        self._patience_secs = patience_secs
        self._may_heal = True
        self._heal: _Heal | None = None
        self._counters: dict[str, int] = {}

        transport = manager._checkpoint_transport
        if over_http(manager):
            transfers.serve_patiently(transport)
            patching.wrap(transport, "send_checkpoint", self._stage)
        else:  # its send_checkpoint returns only once the healer has the state
            patching.wrap(manager, "_manager_state_dict", self._stage)
        patching.wrap(transport, "recv_checkpoint", self._fetch)
        manager._client = patching.Patchable(manager._client)
        patching.wrap(manager._client, "_quorum", self._ask_for_quorum)
        patching.wrap(manager._client, "should_commit", self._vote)
        patching.wrap(manager, "_async_quorum", self._join_quorum)
        patching.wrap(manager, "_apply_pending_state_dict", self._load)
        patching.wrap(manager, "start_quorum", self._start_round)
        # A healer with no collective in its step would otherwise commit without loading.
        patching.before(manager, "should_commit", manager.num_participants)

    def _start_round(self, start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        start(*args, **kwargs)
        if self._heal and not self._manager._use_async_quorum:  # healers load before they compute
            self._heal.wait_for_loads()

    def _join_quorum(self, join: Callable[..., None], **options: Any) -> None:
        if self._heal:
            self._heal.wait_for_loads()
        self._heal, self._may_heal = None, options["allow_heal"]
        try:
            join(**options)
        finally:
            if self._heal:
                self._finish(self._heal)

    def _ask_for_quorum(self, ask: Callable[..., Any], **request: Any) -> Any:
        quorum = ask(**request)
        if quorum.heal and 0 < quorum.max_step == self._manager._step:
            # The relay has set this group back. It must stay behind if the heal fails.
            self._manager._step -= 1
        self._counters = self._manager.state_dict()
        some_are_behind = quorum.max_world_size < quorum.replica_world_size
        first_sync = quorum.max_step == 0 and quorum.replica_world_size > 1 and request["init_sync"]
        if self._may_heal and (some_are_behind or first_sync):
            prefix = f"heal/{next(_HEAL_NUMBERS)}"
            quorum = self._with_rank_zeros_source(quorum, prefix)
            self._heal = _Heal(
                self._manager, quorum, prefix, self._doomed, self._transfers, self._patience_secs
            )
        return quorum

    def _with_rank_zeros_source(self, quorum: Any, prefix: str) -> Any:
        """torchft gives each rank of a group another source, which can make the ranks differ.

        At step 0 only the source's gradients count, and under LocalSGD each has other weights.
        """
        manager = self._manager
        if manager._group_world_size == 1:
            return quorum
        key = f"ftjobs/{prefix}/roles"
        if manager._group_rank == 0:
            manager._store.set(key, json.dumps({name: getattr(quorum, name) for name in _ROLES}))
        shared = patching.Patchable(quorum)
        vars(shared).update(json.loads(manager._store.get(key)))
        return shared

    def _stage(self, stage: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = stage(*args, **kwargs)
        if self._heal:
            self._heal.members.release(self._heal.staging)
        return result

    def _fetch(self, fetch: Callable[..., Any], **request: Any) -> Any:
        assert self._heal is not None
        self._heal.wait_for_source(request["src_rank"])
        state = fetch(**request)
        self._heal.lacks_state = False
        return state

    def _finish(self, heal: _Heal) -> None:
        if heal.finish() or not heal.members.holds("loading"):
            return
        heal.members.release("loading")
        if not heal.lacks_state:
            # A group's step is that of the rank that asks last. So if this rank kept its shard,
            # the rank that got none could pass for healed and train on with stale weights.
            self._manager._pending_state_dict = None
            self._manager.load_state_dict(self._counters)
            self._manager.report_error(RuntimeError("another rank of this group did not heal"))

    def _load(self, load: Callable[[], None]) -> None:
        assert self._heal is not None
        with self._heal.loading():
            load()

    def _vote(self, vote: Callable[..., bool], *args: Any, timeout: timedelta) -> bool:
        """The vote waits for all of the group's ranks, and one may still be loading."""
        if self._heal:
            timeout = max(timeout, timedelta(seconds=self._patience_secs()))
        return vote(*args, timeout=timeout)


class _Heal:
    """This rank's part in one quorum that has a healer, be it source, healer or bystander."""

    def __init__(
        self,
        manager: Any,
        quorum: Any,
        group_prefix: str,
        doomed: DoomedQuorums,
        transfers: Transfers,
        patience_secs: Callable[[], float],
    ) -> None:
        self._transfers = transfers
        self._patience_secs = patience_secs
        self._ranks = manager._group_world_size
        self._resting = threading.Event()
        self._loaded = False
        self.lacks_state: bool = quorum.heal
        self.staging = f"staging/{quorum.replica_rank}"
        # The same-numbered ranks of all members, and then the ranks of this group.
        prefix = f"{quorum.quorum_id}/{quorum.max_step}/{manager._group_rank}"
        self.members = Board(
            lambda: connect(quorum.store_address), prefix, doomed, quorum.quorum_id
        )
        self._group = Board(lambda: manager._store, group_prefix, doomed, None)
        if quorum.recover_dst_replica_ranks:
            self.members.hold(self.staging)
        if quorum.heal:
            self.members.hold("fetching")
            self.members.hold("loading")
        self._start_pulsing()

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
        self._start_pulsing()
        try:
            yield
        finally:
            self._resting.set()
            self.members.release("loading")

    def wait_for_loads(self) -> None:
        if not self._loaded:
            self._loaded = True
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
        received, moved_at = self._transfers.bytes_received, time.monotonic()
        while not resting.wait(_PULSE_SECS):
            if received != self._transfers.bytes_received:
                received, moved_at = self._transfers.bytes_received, time.monotonic()
            if time.monotonic() - moved_at < self._patience_secs():
                self.members.pulse()
                self._group.pulse()
