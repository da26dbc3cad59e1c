"""A Manager and its process group, with what torchft keeps private under names of our own."""

from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any

from torch.distributed import ReduceOp, Store
from torchft.checkpointing import HTTPTransport
from torchft.process_group import (
    ProcessGroup,
    ProcessGroupBaby,
    ProcessGroupGloo,
    ProcessGroupNCCL,
    ProcessGroupWrapper,
)

from ftjobs.worker.adapter.script_thread import ScriptThread


class Group:
    """A process group between replica groups. `allreduce` and `errored` go through no stage."""

    def __init__(self, group: Any) -> None:
        self.public = group
        self.is_torchfts = isinstance(group, ProcessGroup)
        self.is_gloo = isinstance(group, ProcessGroupGloo)
        self.is_nccl = isinstance(group, ProcessGroupNCCL)
        self.is_baby = isinstance(group, ProcessGroupBaby)
        self.allreduce = group.allreduce
        self.errored: Any = group.errored if self.is_torchfts else None

    @property
    def timeout(self) -> timedelta | None:
        timeout = getattr(self.public, "_timeout", None)
        return timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout

    @property
    def native(self) -> Any:
        """torch's group for the current quorum."""
        return self.public._pg

    @property
    def child(self) -> Any:
        """The process in which a Baby group runs its collectives, if there is one."""
        return getattr(self.public, "_p", None)

    def abort(self) -> None:
        if isinstance(self.public, ProcessGroupWrapper):
            self.public.abort(errored=False)
        elif self.child:
            self.child.kill()

    def sibling(self, store: Store, rank: int, size: int) -> "Group":
        """Another Gloo or NCCL group like this one, among those that meet in `store`."""
        kind: Any = ProcessGroupGloo if self.is_gloo else ProcessGroupNCCL
        group = kind(timeout=self.timeout)
        group._pg = group._create_pg(store, rank, size)
        return Group(group)


class Manager:
    """One rank's. `public` is torchft's own object, for its public methods."""

    def __init__(self, manager: Any) -> None:
        self.public = manager
        self.rank: int = manager._group_rank
        self.ranks: int = manager._group_world_size
        self.min_groups: int = manager._min_replica_size
        self.timeout: timedelta = manager._timeout
        # The one that the ranks of this replica group share.
        self.store: Any = manager._store
        self.group = Group(innermost_group(manager))
        self.script = ScriptThread()
        # `ftjobs.loop` has made it.
        self.is_the_loops = hasattr(manager, "meet_ftjobs")
        # With the seams, and without whatever the script puts around it later.
        self.allreduce = manager.allreduce
        transport = manager._checkpoint_transport
        self.has_our_transport = getattr(transport, "is_ftjobs", False)
        # A source only offers its state, and the healer fetches it when it is ready.
        self.heals_are_pulled = self.has_our_transport or isinstance(transport, HTTPTransport)

    @property
    def has_plain_group(self) -> bool:
        """It is Gloo or NCCL, and no wrapper or subclass has a hand in its allreduces."""
        group, is_known = self.public._pg, self.group.is_gloo or self.group.is_nccl
        is_own = type(group).allreduce is ProcessGroupGloo.allreduce
        return is_known and is_own and group is self.group.public

    @property
    def quorum_id(self) -> int:
        return int(self.public._quorum_id)

    @property
    def failed_commits(self) -> int:
        """In a row."""
        return int(self.public._commit_failures)

    @property
    def had_the_longest_share(self) -> bool:
        """In this round. The loop may deal one group a micro-batch more than another."""
        return not self.is_the_loops or bool(self.public.has_the_longest_share)

    @property
    def is_exact(self) -> bool:
        return self.is_the_loops and bool(self.public.is_exact)

    @property
    def leads_between_steps(self) -> bool:
        return self.is_the_loops and bool(self.public.leads_between_steps)

    @property
    def has_async_quorum(self) -> bool:
        return bool(self.public._use_async_quorum)

    # torchft's own methods for the next two wait for the quorum, so its thread cannot call them.

    @property
    def contributes(self) -> bool:
        return self.public._participating_replica_rank is not None

    @property
    def contributors(self) -> int:
        return int(self.public._participating_replica_world_size)

    @contributors.setter
    def contributors(self, count: int) -> None:
        self.public._participating_replica_world_size = count

    @property
    def has_unloaded_state(self) -> bool:
        """It has a heal's step, but not yet its weights."""
        return self.public._pending_state_dict is not None

    def wait_for_quorum(self, when_idle: Callable[[], None]) -> None:
        if quorum := self.public._quorum_future:
            self.script.wait_for(quorum, when_idle)

    def reduce_to_largest(self, tensor: Any) -> None:
        """An allreduce of our own, through the stages of a step."""
        self.allreduce(tensor, reduce_op=ReduceOp.MAX).wait()

    def stand_alone(self) -> None:
        """As if it had been granted a quorum of one."""
        self.public._quorum_future = futures.Future()
        self.public._quorum_future.set_result(None)
        self.public._participating_replica_rank, self.contributors = 0, 1

    def take_fetched_state(self) -> dict[str, Any]:
        """By the keys that the script has registered. torchft will not load it."""
        fetched, self.public._pending_state_dict = self.public._pending_state_dict, None
        return dict(fetched["user"])


def innermost_group(manager: Any) -> Any:
    """The process group that owns the connections. Aborting a wrapper would detach the two."""
    group = manager._pg
    while isinstance(getattr(group, "_pg", None), ProcessGroup):
        group = group._pg
    return group
