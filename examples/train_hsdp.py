"""Hybrid sharding: FSDP2 inside each group, fault-tolerant gradient averaging between groups."""

from typing import Any

import torch
import torchft
from byte_lm import build_model
from flags import common_flags
from replica import Replica
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor


class Shards:
    """This rank's part of the weights and the optimizer's state.

    A DTensor from another group names that group's device mesh, so only its values are loaded.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._weights = {n: p for n, p in model.named_parameters() if isinstance(p, DTensor)}
        self._optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {"weight": weight.detach(), **self._optimizer.state.get(weight, {})}
            for name, weight in self._weights.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, weight in self._weights.items():
            saved = dict(state[name])
            _local(weight).copy_(_local(saved.pop("weight")))
            self._optimizer.state[weight] = {
                key: value if key == "step" else _shard_like(weight, value)
                for key, value in saved.items()
            }


def _local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _shard_like(weight: DTensor, values: Tensor) -> Tensor:
    shard = torch.empty_like(weight)
    _local(shard).copy_(_local(values))
    return shard


def main() -> None:
    # Healing replaces the shards, so it has to finish before the forward pass gathers them.
    replica = Replica(common_flags(__doc__).parse_args(), async_quorum=False)
    if replica.world_size == 1:
        raise SystemExit("sharding needs several ranks per group; with one, use train_ddp.py")

    def average_between_groups(gradient_shard: Tensor) -> None:
        replica.manager.allreduce(gradient_shard).wait()

    model = build_model().to(replica.device)
    mesh = init_device_mesh(replica.device.type, (replica.world_size,))
    sharded: FSDPModule = fully_shard(model, mesh=mesh)
    sharded.set_all_reduce_hook(average_between_groups)
    adamw = torch.optim.AdamW(model.parameters(), lr=3e-3)
    replica.register("shards", Shards(model, adamw))

    optimizer = torchft.Optimizer(replica.manager, adamw)
    for batch in replica.batches():
        optimizer.zero_grad()  # waits for a quorum, and heals
        replica.loss(model, batch).backward()
        optimizer.step()  # does nothing unless the step commits
    replica.finish(_local(weight) for weight in model.parameters())


if __name__ == "__main__":
    main()
