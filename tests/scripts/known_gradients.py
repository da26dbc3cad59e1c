"""Three weights whose gradients are known numbers, so that each step can be worked out by hand.

Group g's gradient for weight w is 6 * 2**g * (w + 1) in every element, and each weight is reduced
by an allreduce of its own. After each commit it logs how far each weight has moved.
"""

import argparse
import contextlib
import hashlib
import json
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torchft
from torchft.local_sgd import DiLoCo, LocalSGD

WEIGHTS = 3

parser = argparse.ArgumentParser()
parser.add_argument("method", choices=["ddp", "hsdp", "local-sgd", "diloco"])
parser.add_argument("--clip", type=float, help="the largest norm of the whole gradient")
parser.add_argument("--init-sync", action="store_true", help="as torchft does by default")
parser.add_argument("--min-replica-size", type=int, default=1)
parser.add_argument("--orders", type=Path, required=True)
parser.add_argument("--elements", type=int, default=1 << 16, help="of each weight")
parser.add_argument("--timeout-secs", type=float, default=3600)
parser.add_argument("--device", default="cpu")
parser.add_argument("--patient", action="store_true", help="wait longest for news of a death")
args = parser.parse_args()
if args.patient:
    from ftjobs.worker.step import finish_step

    finish_step._MIN_NEWS_SECS = finish_step._MAX_NEWS_SECS

group, rank = int(os.environ["REPLICA_GROUP_ID"]), int(os.environ["RANK"])
timeout = timedelta(seconds=args.timeout_secs)
is_semi_sync = args.method in ("local-sgd", "diloco")


class Scale(torch.nn.Module):
    def __init__(self, gradient):
        super().__init__()
        self.gradient = gradient
        self.weight = torch.nn.Parameter(torch.zeros(args.elements, dtype=torch.float64))

    def forward(self, total):
        return total + self.gradient * self.weight.sum()


model = torch.nn.Sequential(*(Scale(6 * 2**group * (w + 1)) for w in range(WEIGHTS))).to(
    args.device
)
calls, works, traps, reduce_options = 0, [], {}, {}
# The traps of steps to come.
later = {}


def own_weights():
    # A heal reads these during the forward pass, when FSDP has swapped the model's for whole ones.
    return [getattr(p, "_local_tensor", p).detach() for p in optimizer.param_groups[0]["params"]]


def load(state):
    for weight, value in zip(own_weights(), state, strict=True):
        weight.copy_(value)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def before(action):
    def trap(start):
        time.sleep(0.3)  # for the others to have the results so far
        action()
        return start()

    return trap


def inside(action):
    return lambda start: (start(), action())[0]


def after(action):
    return lambda start: (work := start(), work.wait(), action())[0]


def allreduce(tensor, **options):
    """`traps` has what to do in place of the step's Nth call."""
    global calls
    for work in works if calls in traps else ():  # so that a trap finds those before it done
        work.wait()
    trap, calls = traps.pop(calls, lambda start: start()), calls + 1
    works.append(trap(lambda: plain_allreduce(tensor, **{**options, **reduce_options})))
    return works[-1]


kind = torchft.ProcessGroupGloo if args.device == "cpu" else torchft.ProcessGroupNCCL
manager = torchft.Manager(
    pg=kind(timeout=timeout),
    load_state_dict=load,
    state_dict=lambda: [weight.clone() for weight in own_weights()],
    min_replica_size=args.min_replica_size,
    use_async_quorum=not is_semi_sync,
    init_sync=args.init_sync,
    replica_id=f"group_{group}",
    timeout=timeout,
)
plain_allreduce, manager.allreduce = manager.allreduce, allreduce

net, method = model, contextlib.nullcontext()
if args.method == "ddp":
    net = torchft.DistributedDataParallel(manager, model, bucket_cap_mb=0.1)
elif args.method == "hsdp":
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    for module in [*model, model]:
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
        module.set_all_reduce_hook(lambda shard: manager.allreduce(shard).wait())
optimizer = torch.optim.SGD(model.parameters(), lr=1)
if args.method == "local-sgd":
    method = LocalSGD(manager, model, optimizer, sync_every=1)
elif args.method == "diloco":
    outer = torch.optim.SGD(model.parameters(), lr=1)
    method = DiLoCo(manager, [model], optimizer, outer, sync_every=1, pin_memory=False)


def train_a_step():
    if not is_semi_sync:
        manager.start_quorum()
    optimizer.zero_grad()
    time.sleep(0.05)
    net(torch.zeros((), dtype=torch.float64, device=args.device)).backward()
    if args.clip:
        torch.nn.utils.clip_grad_norm_(model.parameters(), args.clip)
    if is_semi_sync or manager.should_commit():
        optimizer.step()


def log_commit():
    weights, step = [weight.cpu() for weight in own_weights()], manager.current_step()
    digest = hashlib.sha256(b"".join(weight.numpy().tobytes() for weight in weights)).hexdigest()
    print(f"commit {step} {digest[:12]} {time.time():.4f}")
    ranges = [[weight.min().item(), weight.max().item()] for weight in weights]
    print(json.dumps({"step": step, "weights": ranges, "batches": manager.batches_committed()}))


print(f"pid {os.getpid()}")
with method:
    while True:
        if (order := args.orders / f"{group}-{rank}").exists():
            code = order.read_text()
            order.unlink()
            print(f"obeying in step {manager.current_step() + 1}")
            exec(code)
        calls, works = 0, []
        traps |= later.pop(manager.current_step() + 1, {})
        train_a_step()
        if manager._commit_failures:
            print(f"failed {manager.current_step() + 1} {time.time():.4f}")
        else:
            log_commit()
