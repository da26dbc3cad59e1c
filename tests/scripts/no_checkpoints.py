"""A torchft script as people write them, with no code for checkpoints.

Every group's batch depends only on the step, so two groups must reach the weights that one would.
Each rank logs a digest of its weights and its optimizer after every commit.
"""

import argparse
import contextlib
import hashlib
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torchft

parser = argparse.ArgumentParser()
parser.add_argument("--mode", choices=["ddp", "fsdp", "local-sgd", "diloco"], default="ddp")
parser.add_argument("--steps", type=int, default=10**9)
parser.add_argument("--step-secs", type=float, default=0.05)
parser.add_argument("--state-mb", type=int, default=0)
parser.add_argument("--late-zero-grad", action="store_true", help="after the forward pass")
parser.add_argument("--check-after", action="store_true", help="look at the step after a round")
parser.add_argument("--loader", action="store_true", help="with workers, and a save on SIGTERM")
parser.add_argument("--out", type=Path, help="group 0 saves the model there")
parser.add_argument("--orders", type=Path, help="Python that a rank runs once; see obey()")
args = parser.parse_args()
group, rank = int(os.environ["REPLICA_GROUP_ID"]), int(os.environ["RANK"])


def obey(when=""):
    order = args.orders and args.orders / f"{group}-{rank}{when}"
    if order and order.exists():
        code = order.read_text()
        order.unlink()
        exec(code, globals())


def local(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


def digest(tensors):
    return hashlib.sha256(b"".join(local(t).numpy().tobytes() for t in tensors)).hexdigest()[:12]


def shared_tensors():
    if args.mode == "diloco":
        states = [state for each in outer.state.values() for state in each.values()]
        return [*model.parameters(), *states]
    moments = [value for each in adam.state.values() for value in each.values()]
    return [*model.parameters(), *(moments if args.mode in ("ddp", "fsdp") else [])]


def state_dict():
    return {"model": model.state_dict(), "adam": adam.state_dict(), **extras}


def load_state_dict(state):
    model.load_state_dict(state["model"])
    adam.load_state_dict(state["adam"])


# As in torchft's own example, the Manager comes before the model that its loader needs.
registers = args.mode != "diloco"
manager = torchft.Manager(
    pg=torchft.ProcessGroupGloo(),
    load_state_dict=load_state_dict if registers else None,
    state_dict=state_dict if registers else None,
    min_replica_size=1,
    use_async_quorum=args.mode == "ddp",
    init_sync=False,
)
print(f"pid {os.getpid()} made its manager at step {manager.current_step()}")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 15), torch.nn.Tanh(), torch.nn.Linear(15, 2))
extras = {"ballast": torch.ones(args.state_mb << 20, dtype=torch.uint8)}
if args.mode == "fsdp":
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    fully_shard(model).set_all_reduce_hook(lambda shard: manager.allreduce(shard).wait())
adam = torch.optim.AdamW(model.parameters(), lr=0.01)
net, optimizer, syncing, batches_per_step = model, adam, contextlib.nullcontext(), 1
if args.mode in ("ddp", "fsdp"):
    net = torchft.DistributedDataParallel(manager, model) if args.mode == "ddp" else model
    optimizer = torchft.Optimizer(manager, adam)
elif args.mode == "local-sgd":
    from torchft.local_sgd import LocalSGD

    syncing, batches_per_step = LocalSGD(manager, model, adam, sync_every=3), 3
else:
    from torchft.local_sgd import DiLoCo

    outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.5)
    syncing, batches_per_step = DiLoCo(manager, [model], adam, outer, sync_every=3), 3

signalled = []
if args.loader:
    signal.signal(signal.SIGTERM, lambda *_: signalled.append(True))
    loader = iter(torch.utils.data.DataLoader(range(10**6), num_workers=2))


def train_step():
    step = manager.current_step()
    for batch in range(batches_per_step):
        obey()
        data = torch.manual_seed(100 * step + 10 * batch + rank * (args.mode == "fsdp"))
        inputs = torch.randn(16, 8, generator=data)
        if args.loader:
            next(loader)
        if not args.late_zero_grad:
            optimizer.zero_grad()
        loss = (net(inputs) - inputs[:, :2].sin()).pow(2).mean()
        if args.late_zero_grad:
            optimizer.zero_grad()
        time.sleep(args.step_secs)
        loss.backward()
        optimizer.step()
    if manager.current_step() > step:
        print(f"commit {manager.current_step()} {digest(shared_tensors())} {time.time():.4f}")


with syncing:
    print(f"begins {manager.current_step()} {digest(shared_tensors())}")
    while not signalled and (args.check_after or manager.current_step() < args.steps):
        train_step()
        if args.check_after and manager.current_step() >= args.steps:
            break

if signalled:
    time.sleep(0.5)  # as a real save would take
    next(loader)
    print("saved on SIGTERM")
weights = {n: p.full_tensor() if args.mode == "fsdp" else p for n, p in model.named_parameters()}
obey("-end")
if args.out and group == rank == 0:
    torch.save({"step": manager.current_step(), "weights": weights}, args.out)
print(f"done {manager.current_step()} {digest(weights.values())}")
manager.shutdown(wait=False)
