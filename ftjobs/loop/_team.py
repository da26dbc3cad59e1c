"""All the ranks that are present: this group's, and the other groups' if there is a lighthouse."""

import os
import secrets
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ftjobs.loop._plan import Seat

# In `Team.largest`, what a rank gives where it has nothing to say.
NOTHING = torch.iinfo(torch.int64).min


class Alone:
    """Stands in for `GroupsManager` under `python` and plain torchrun."""

    first_group_count = 1
    final_step = None
    overlaps_on_a_gpu = False

    def __init__(self) -> None:
        self._error: Exception | None = None

    def register_state_dict_fn(self, *_: object) -> None:
        pass

    def start_quorum(self) -> None:
        self._error = None

    def current_step(self) -> int:
        return 0

    def participating_rank(self) -> int:
        return 0

    def num_participants(self) -> int:
        return 1

    def start_allreduce(self, tensor: torch.Tensor, operation: Any) -> Callable[[], None]:
        return lambda: None

    def report_error(self, error: Exception) -> None:
        self._error = error

    def errored(self) -> Exception | None:
        return self._error

    def should_commit(self) -> bool:
        return self._error is None

    def tell(self, message: object) -> None:
        pass

    def shutdown(self) -> None:
        pass


class Team:
    def __init__(self, device: torch.device, is_sharded: bool, timeout_secs: float) -> None:
        self.device, self.is_sharded = device, is_sharded
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.manager: Any = Alone()
        self.group = 0
        if os.environ.get("TORCHFT_LIGHTHOUSE"):
            from ftjobs.loop._manager import GroupsManager

            # Groups that were started by hand may have no number, and must still have one leader.
            self.group = int(os.environ.get("REPLICA_GROUP_ID") or 1 + secrets.randbits(48))
            self.manager = GroupsManager(self.group, device, timeout_secs)

    @property
    def seat(self) -> Seat:
        groups = self.manager.participating_rank(), self.manager.num_participants()
        return Seat(*groups, self.rank, self.ranks, self.is_sharded)

    def largest(self, numbers: torch.Tensor) -> torch.Tensor | None:
        """Each int64 at its largest over all ranks, or None if the round has failed.

        The ranks of a group always get the same answer, so they go on alike.
        """
        self.manager.start_allreduce(numbers := numbers.to(self.device), dist.ReduceOp.MAX)()
        numbers = torch.cat([numbers, numbers.new_tensor([bool(self.manager.errored())])])
        if self.ranks > 1:
            dist.all_reduce(numbers, dist.ReduceOp.MAX)
        if numbers[-1]:
            self.fail("another rank of this group has failed")
            return None
        return numbers[:-1]

    def fail(self, why: str) -> None:
        if not self.manager.errored():
            self.manager.report_error(RuntimeError(why))
