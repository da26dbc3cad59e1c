"""The same batches on `ftjobs.loop` or on PyTorch's DDP, with the lines that benchmarks read."""

import argparse
import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ftjobs.loop import Loop, init

parser = argparse.ArgumentParser()
parser.add_argument("how", choices=["ddp", "loop", "exact"])
parser.add_argument("--micro-batches", type=int, help="in a step, over all ranks")
parser.add_argument("--micro-secs", type=float, help="a tiny model with this padding")
parser.add_argument("--turns", type=Path, help="wait for the file step-N here before step N")
flags = parser.parse_args()
MICRO_BATCH_SIZE = 2


def make_model() -> Any:
    if flags.micro_secs:
        return nn.Embedding(256, 256)
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()


def loss_of(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    time.sleep(flags.micro_secs or 0)
    inputs, targets = tokens[:, :-1], tokens[:, 1:].flatten()
    logits = model(inputs) if flags.micro_secs else model(inputs, use_cache=False).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets)


def on_the_loop() -> Iterator[int]:
    loop = Loop(model, optimizer, exact=flags.how == "exact")
    sizes: Any = {"batch_size": len(batches[0]), "micro_batch_size": MICRO_BATCH_SIZE}
    for step in loop.steps(batches.flatten(0, 1), **sizes, shuffle=False):
        for tokens in step:
            step.backward(loss_of(model, tokens))
        yield step.number


def on_ddp() -> Iterator[int]:
    ddp = nn.parallel.DistributedDataParallel(model)
    for number, batch in enumerate(itertools.cycle(batches), 1):
        optimizer.zero_grad()
        share = batch.split(MICRO_BATCH_SIZE)[dist.get_rank() :: dist.get_world_size()]
        for tokens in share:
            with contextlib.nullcontext() if tokens is share[-1] else ddp.no_sync():
                (loss_of(ddp, tokens) / len(share)).backward()
        yield number


print(f"pid {os.getpid()}", flush=True)
torch.manual_seed(0)
batches = torch.randint(256, (100, flags.micro_batches * MICRO_BATCH_SIZE, 65))
model = make_model().to(init())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
for number in on_ddp() if flags.how == "ddp" else on_the_loop():
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    print(f"commit {number} none {time.time():.4f}\n", end="", flush=True)
    while flags.turns and not (flags.turns / f"step-{number + 1}").exists():
        time.sleep(0.01)
