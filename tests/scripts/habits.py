"""A torchft script with the habits of real ones. Each rank logs its weights' digest at each commit.

A batch depends only on the group, the rank and the step, so a test can work out the right weights.
"""

import argparse
import hashlib
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

HABITS = {
    "scaler": "mixed precision with a GradScaler that grows quickly",
    "skipped-layers": "each group leaves out layers of its own choosing, and one is never used",
    "late-zero-grad": "zero_grad comes between the forward and the backward pass",
    "local-state": "BatchNorm, a data position, random state and averaged weights are registered",
    "counted": "the loop counts its own steps",
    "fsdp": "FSDP2 inside a group, with an asynchronous quorum",
    "tensor-parallel": "DTensor's tensor parallelism inside a group",
    "own-shards": "each rank has an output of its own, from equal first weights",
    "pg-transport": "heals go through the process group, as in torchft's own examples",
    "sharded-data": "it reads the number of groups",
}


class Net(nn.Module):
    def __init__(self, habits):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.norm = nn.BatchNorm1d(8) if "local-state" in habits else nn.Identity()
        self.head = nn.Linear(8, 2)
        self.skips = "skipped-layers" in habits

    def forward(self, x, chance):
        for block, draw in zip(self.blocks, [*chance, 0], strict=True):
            if draw > 0.4 or not self.skips:
                x = x + block(x).tanh()
        return self.head(self.norm(x))


def first_model(habits):
    torch.manual_seed(0)
    return Net(habits)


def batch(group, rank, step):
    data = torch.manual_seed(1000 * step + 10 * group + rank)
    x = torch.randn(32, 8, generator=data)
    return x, torch.rand(2, generator=data).tolist(), x[:, :2].sin()


def local(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


def digest(tensors):
    return hashlib.sha256(b"".join(local(t).numpy().tobytes() for t in tensors)).hexdigest()[:12]


def obey(when=""):
    """Runs the Python in this rank's order file, once. It can add to `each_step`."""
    order = args.orders and args.orders / f"{group}-{rank}{when}"
    if order and order.exists():
        code = order.read_text()
        order.unlink()
        exec(code, globals())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def state_dict():
    return {name: owner.state_dict() for name, owner in owners.items()} | own_state


def load_state_dict(state):
    for name, owner in owners.items():
        owner.load_state_dict(state[name])


def train_step():
    obey()
    step, is_late = manager.current_step(), "late-zero-grad" in habits
    for action in each_step:
        action(step)
    if not is_late:
        optimizer.zero_grad()
        step = manager.current_step()
    x, chance, target = batch(group, rank * ("tensor-parallel" not in habits), step)
    loss = (net(x, chance) - target).pow(2).mean() * factor(step)
    if "own-shards" in habits:
        dist.all_gather([torch.empty_like(x) for _ in range(dist.get_world_size())], x)
    if is_late:
        optimizer.zero_grad()
    time.sleep(args.step_secs)
    if leaves_the_round(step):
        return
    scaler.scale(loss).backward()
    for weight in model.parameters() if net is model else ():
        manager.allreduce(local(weight.grad)).wait()
    if dist.is_initialized():
        dist.all_reduce(loss.detach().clone())  # for a log
    stepped.clear()
    scaler.step(optimizer)
    scaler.update()
    if stepped and "local-state" in habits:
        owners["average"].update_parameters(model)
        own_state.update(position=100 * group + step, random=torch.manual_seed(group).get_state())
    if stepped:
        print(f"commit {manager.current_step()} {digest(model.parameters())} {time.time():.4f}")
        print(f"loss {manager.current_step()} {loss.item():.4f}")


def train_by_count():
    for _ in range(args.steps):
        train_step()


if __name__ == "__main__":
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    parser = argparse.ArgumentParser()
    parser.add_argument("habits", nargs="*")
    parser.add_argument("--steps", type=int, default=10**6)
    parser.add_argument("--step-secs", type=float, default=0.05)
    parser.add_argument("--out", type=Path, help="group 0 saves the model there")
    parser.add_argument("--orders", type=Path)
    args = parser.parse_args()
    habits = set(args.habits)
    assert habits <= HABITS.keys()
    group, rank = int(os.environ["REPLICA_GROUP_ID"]), int(os.environ["RANK"])
    if "sharded-data" in habits:
        print("shards", os.environ["NUM_REPLICA" + "_GROUPS"])  # as a library would read it
    if int(os.environ["WORLD_SIZE"]) > 1:
        dist.init_process_group("gloo")

    model = first_model(habits)
    if "fsdp" in habits:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    if "tensor-parallel" in habits:
        from torch.distributed.tensor import Replicate, parallel

        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        plan = {f"blocks.{n}": parallel.ColwiseParallel(output_layouts=Replicate()) for n in (0, 1)}
        parallel.parallelize_module(model, mesh, plan)
    adam, stepped = torch.optim.AdamW(model.parameters(), lr=0.01), []
    adam.register_step_post_hook(lambda *_: stepped.append(True))
    scaler = torch.amp.GradScaler("cpu", 64, growth_interval=7, enabled="scaler" in habits)
    owners, own_state = {"model": model, "adam": adam, "scaler": scaler}, {}
    if "local-state" in habits:
        owners["average"] = torch.optim.swa_utils.AveragedModel(model)

    between = torchft.ProcessGroupGloo()
    options = {"min_replica_size": 1, "init_sync": False}
    if "pg-transport" in habits:
        options["checkpoint_transport"] = PGTransport(between, timedelta(minutes=9), "cpu")
    manager = torchft.Manager(between, load_state_dict, state_dict, **options)
    is_sharded = habits & {"fsdp", "tensor-parallel"}
    net = model if is_sharded else torchft.DistributedDataParallel(manager, model)
    optimizer = torchft.Optimizer(manager, adam)
    each_step, factor, leaves_the_round = [], lambda step: 1, lambda step: False
    obey("-start")

    if "counted" in habits:
        train_by_count()
    while "counted" not in habits and manager.current_step() < args.steps:
        train_step()
    obey("-end")
    if args.out and group == rank == 0:
        torch.save({"step": manager.current_step(), "weights": model.state_dict()}, args.out)
    print(f"done {manager.current_step()} {digest(model.parameters())}")
    manager.shutdown(wait=False)
