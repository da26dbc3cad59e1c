"""The loop's torchft Manager, and its line to ftjobs if that has started the script."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torchft import process_group

from ftjobs.model.worker_messages import HookSettings, Message

_PROCESS_GROUPS: dict[str, Callable[..., process_group.ProcessGroup]] = {
    "gloo": process_group.ProcessGroupGloo,
    "nccl": process_group.ProcessGroupNCCL,
    "baby-gloo": process_group.ProcessGroupBabyGloo,
    "baby-nccl": process_group.ProcessGroupBabyNCCL,
}
# Below the minimum number of groups, a quorum has to wait out a scheduler's queue.
_QUORUM_TIMEOUT = timedelta(days=1)


class GroupsManager(torchft.Manager):
    def __init__(self, group: int, device: torch.device, timeout_secs: float) -> None:
        kind = os.environ.get("FTJOBS_PROCESS_GROUP") or ("gloo", "nccl")[device.type == "cuda"]
        if kind.endswith("nccl") and device.type != "cuda":
            raise ValueError(f"--process-group {kind} needs the model on a GPU, not on {device}")
        timeout = timedelta(seconds=timeout_secs)
        self._between_groups = _PROCESS_GROUPS[kind](timeout=timeout)
        self._settings: HookSettings | None = None
        self.tell: Callable[[Message], None] = lambda message: None
        # The hooks time a rank only in rounds in which no other group had more to do.
        self.has_the_longest_share = True
        # The leader may evaluate and save between steps, so they do not leave it behind for that.
        self.leads_between_steps = False
        # `ftjobs check` then compares the bits.
        self.is_exact = False
        super().__init__(
            pg=self._between_groups,
            load_state_dict=None,
            state_dict=None,
            min_replica_size=int(os.environ.get("FTJOBS_MIN_REPLICAS", 1)),
            use_async_quorum=False,  # a share depends on who is present
            timeout=timeout,
            connect_timeout=timeout,
            quorum_timeout=_QUORUM_TIMEOUT,
            rank=dist.get_rank(),
            world_size=dist.get_world_size(),
            replica_id=f"group_{group}",
        )

    def meet_ftjobs(self, send: Callable[[Message], None], settings: HookSettings) -> None:
        """The hooks call it, and know the loop's Manager by it."""
        self.tell, self._settings = send, settings

    @property
    def first_group_count(self) -> int:
        """How many groups the run had when this process started."""
        if self._settings:  # reading the variable would make `ftjobs scale` restart every group
            return self._settings.replica_count
        return int(os.environ.get("NUM_REPLICA_GROUPS", 1))

    @property
    def final_step(self) -> int | None:
        """It is set if training is over, and this process is only to run the script's end."""
        return self._settings.final_step if self._settings else None

    @property
    def overlaps_on_a_gpu(self) -> bool:
        return bool(self._settings and self._settings.overlap_allreduces)

    def start_allreduce(self, tensor: torch.Tensor, operation: Any) -> Callable[[], None]:
        """Returns what waits for it. After that, `errored` says whether it has worked."""
        work = self.allreduce(tensor, reduce_op=operation)

        def wait() -> None:
            work.wait()
            if error := self._between_groups.errored():  # NCCL's wait tells of no failure
                self.report_error(error)

        return wait

    def shutdown(self, wait: bool = False) -> None:
        super().shutdown(wait)
        self._between_groups.shutdown()
