"""What one rank of a plain torchft script does whatever the algorithm: join, draw batches and log.

There is no code for checkpoints. ftjobs saves and loads what is registered with the Manager.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from byte_lm import Batches
from output import log_step, log_weights, say
from torch import Tensor, nn
from torchft import Manager, process_group

PROCESS_GROUPS: dict[str, Callable[..., process_group.ProcessGroup]] = {
    "gloo": process_group.ProcessGroupGloo,
    "nccl": process_group.ProcessGroupNCCL,
    "baby-gloo": process_group.ProcessGroupBabyGloo,
    "baby-nccl": process_group.ProcessGroupBabyNCCL,
}
# Below the minimum number of groups, a quorum has to wait out a scheduler's queue.
QUORUM_TIMEOUT = timedelta(days=1)


class Data(Protocol):
    def at(self, position: int) -> tuple[Tensor, Tensor]:
        """Inputs and their targets. A position always yields the same batch."""


class Progress:
    """The last committed step and the data position there, which all groups agree on."""

    def __init__(self, batches_per_step: int) -> None:
        self.batches_per_step = batches_per_step
        self.step = 0
        self.data_position = 0

    def advance(self) -> None:
        self.step += 1
        self.data_position += self.batches_per_step

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step, "data_position": self.data_position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step, self.data_position = state["step"], state["data_position"]


class ReadableManager(Manager):
    """Lets the script read what torchft's own classes register, such as DiLoCo's global weights."""

    def __init__(self, **options: Any) -> None:
        self.readers: dict[str, Callable[[], Any]] = {}
        super().__init__(load_state_dict=None, state_dict=None, **options)

    def register_state_dict_fn(
        self, key: str, load_state_dict: Callable[[Any], Any], state_dict: Callable[[], Any]
    ) -> None:
        super().register_state_dict_fn(key, load_state_dict, state_dict)
        self.readers[key] = state_dict


class Replica:
    """One rank of one replica group. A step is one commit of the manager."""

    def __init__(
        self, flags: argparse.Namespace, *, async_quorum: bool, batches_per_step: int = 1
    ) -> None:
        self.group = int(os.environ.get("REPLICA_GROUP_ID", 0))
        self.rank = int(os.environ["RANK"])
        self.world_size = int(os.environ["WORLD_SIZE"])
        self.device = _claim_device()
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        if self.world_size > 1:
            dist.init_process_group(backend)

        timeout = timedelta(seconds=flags.timeout_secs)
        self._between_groups = PROCESS_GROUPS[os.environ.get("FTJOBS_PROCESS_GROUP") or backend](
            timeout=timeout
        )
        self.manager = ReadableManager(
            pg=self._between_groups,
            replica_id=f"group_{self.group}",
            min_replica_size=int(os.environ.get("FTJOBS_MIN_REPLICAS", 1)),
            use_async_quorum=async_quorum,
            init_sync=False,  # the model is seeded
            timeout=timeout,
            connect_timeout=timeout,
            quorum_timeout=QUORUM_TIMEOUT,
        )
        self._flags = flags
        self.data: Data = Batches(self.group, self.rank)
        self._loss = torch.zeros(())
        self._progress = Progress(batches_per_step)
        self.register("progress", self._progress)

    def register(self, key: str, owner: Any) -> None:
        """Heal and save anything that has `state_dict` and `load_state_dict`."""
        self.manager.register_state_dict_fn(key, owner.load_state_dict, owner.state_dict)

    def batches(self, on_commit: Callable[[], None] | None = None) -> Iterator[list[Tensor]]:
        """Yields until the last step. A step that fails gets its batches again."""
        progress = self._progress
        if step := self.manager.current_step():
            say(f"resumed step {step} data position {progress.data_position}")
        while self._flags.steps is None or progress.step < self._flags.steps:
            for offset in range(progress.batches_per_step):
                batch = self.data.at(progress.data_position + offset)
                yield [tensor.to(self.device) for tensor in batch]
            self._check_ranks_agree()
            # Healing moves both counters, a commit only the manager's.
            if self.manager.current_step() > progress.step:
                progress.advance()
                if on_commit:
                    on_commit()
                log_step(progress.step, self._loss.item(), self._flags.log_every)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        """The forward pass, padded to --step-secs."""
        deadline = time.monotonic() + self._flags.step_secs
        inputs, targets = batch
        loss = nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
        self._loss = loss.detach()
        time.sleep(max(0, deadline - time.monotonic()))
        return loss

    def average_gradients_in_group(self, model: nn.Module) -> None:
        """Keeps the ranks of a group equal when each holds the whole model."""
        if self.world_size == 1:
            return
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / self.world_size
        dist.all_reduce(flat)
        for gradient, mean in zip(
            gradients, flat.split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(mean.view_as(gradient))

    def finish(self, shared_weights: Iterable[Tensor]) -> None:
        log_weights(self._progress.step, shared_weights)
        self.manager.shutdown(wait=False)
        self._between_groups.shutdown()
        if dist.is_initialized():
            dist.destroy_process_group()

    def _check_ranks_agree(self) -> None:
        # Ranks heal one by one, but the group reports a single step. If a source dies midway,
        # the rank left behind could pass for up to date.
        steps = [self.manager.current_step()] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(steps, steps[0])
        if len(set(steps)) > 1:
            raise RuntimeError(f"only some ranks healed (steps {steps}): restart this group")


def _claim_device() -> torch.device:
    if not torch.cuda.is_available():
        torch.set_num_threads(1)  # on a model this small, more threads only fight other groups
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device
