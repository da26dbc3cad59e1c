"""A script on `ftjobs.loop` with many habits. The gradient of `tally` shows each step's samples."""

import argparse
import contextlib
import hashlib
import json
import math
import os
import random
import time
from pathlib import Path

import torch
from torch import nn

from ftjobs.loop import Loop, init

parser = argparse.ArgumentParser()
add = parser.add_argument
for flag in ("exact", "fsdp", "scaler", "evaluate"):
    add(f"--{flag}", action="store_true")
for name, default in {"steps": None, "stop-at": None, "break-at": None, "workers": 0}.items():
    add(f"--{name}", type=int, default=default)
add("--batch-size", type=int, default=22)
add("--micro-secs", type=float, default=0)
add("--out", default="final.pt")
add("--orders", type=Path)
args = parser.parse_args()
SAMPLES = 101  # so that an epoch's last batch, and each batch's last micro-batch, are short
who = f"{os.environ.get('REPLICA_GROUP_ID', 0)}-{os.environ.get('RANK', 0)}"


def obey(suffix=""):
    if args.orders and (order := args.orders / f"{who}{suffix}").exists():
        code = order.read_text()
        order.unlink()
        exec(code, globals())


def say(**fields):
    print(json.dumps(fields) + "\n", end="", flush=True)


def digest(tensors):
    whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors)
    data = b"".join(each.detach().cpu().numpy().tobytes() for each in whole)
    return hashlib.sha256(data).hexdigest()[:12]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        point = torch.arange(6.0).mul(index).sin()
        return index, point + 0.01 * torch.randn(6) + 0.01 * random.random(), point.sum().cos()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tally = nn.Parameter(torch.zeros(SAMPLES))
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.body = nn.Sequential(nn.Linear(6, 17), nn.Tanh(), nn.Dropout(0.2), nn.Linear(17, 3))
        self.norm = nn.BatchNorm1d(1)
        self.rare, self.never = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, ids, points, targets):
        hidden = self.body(self.frozen(points))
        if not args.fsdp and 7 in ids:
            hidden = hidden + self.rare(hidden)
        guesses = (hidden + self.norm(hidden[:, None])[:, 0]).mean(1)
        mark = self.tally[ids].mean()
        return (guesses.float() - targets).pow(2).mean() + mark - mark.detach()


obey("-start")
if args.workers:
    __import__("torch._prims")  # they need it, and a lean start leaves it out
torch.set_num_threads(1)
if torch.cuda.is_available():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
device = init()
torch.manual_seed(int(os.environ.get("RANK", 0)) * (not args.fsdp))  # rank 0's weights count
model = Net().to(device)
if args.fsdp:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model.body)
    fully_shard(model)
rest = [each for name, each in model.named_parameters() if not name.startswith("body")]
optimizers = [torch.optim.AdamW(model.body.parameters(), 0.01), torch.optim.SGD(rest, 0.01, 0.9)]
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizers[0], lambda done: 1 / (1 + done / 20))
# It starts so high that the first steps overflow.
scaler = torch.amp.GradScaler(device.type, init_scale=2.0**20, enabled=args.scaler)
autocast = torch.autocast(device.type, torch.float16) if args.scaler else contextlib.nullcontext()
held_out = [each.to(device) for each in torch.utils.data.default_collate([Noisy()[1]])]

loop = Loop(
    model, optimizers, scheduler=scheduler, scaler=scaler, exact=args.exact, timeout_secs=3600
)
sizes = {"batch_size": args.batch_size, "micro_batch_size": 3}
for step in loop.steps(Noisy(), **sizes, max_steps=args.steps, num_workers=args.workers):
    computed = []
    for batch in step:
        obey()
        obey(f"-at-{step.number}")
        time.sleep(args.micro_secs)
        with autocast:
            loss = model(*batch)
        step.backward(loss)
        computed.append(batch[0].tolist())
    for optimizer in optimizers:
        scaler.unscale_(optimizer)
    shares = model.tally.grad.full_tensor() if args.fsdp else model.tally.grad.clone()
    for optimizer in optimizers:
        norm = nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    if step.number == 9:
        model.frozen.requires_grad_(not args.fsdp)
    if args.evaluate:
        with torch.no_grad():
            model.eval()(*held_out)
        model.train()
    step.log(norm=norm.full_tensor() if args.fsdp else norm)
    samples = shares.nonzero().flatten().tolist()
    assert torch.allclose(shares[samples], shares.new_tensor(1 / len(samples)))
    assert model.never.weight.grad is None and math.isfinite(step.loss)
    weights = digest(model.state_dict().values())
    where = {"step": step.number, "epoch": step.epoch, "samples": samples, "computed": computed}
    say(**where, loss=step.loss, weights=weights, leader=loop.is_leader)
    obey(f"-after-{step.number}")
    if step.number == args.stop_at and who == "1-0":
        loop.stop()
    if step.number == args.break_at:
        break
obey("-end")
loop.save(model.state_dict(), args.out)
say(done=digest(model.state_dict().values()), leader=loop.is_leader)
