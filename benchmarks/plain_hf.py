"""examples/train_hf.py in plain torchft, which stock torchft can run too. A rank's batch is 2."""

import os
import sys
from pathlib import Path

import torch
import torchft
import transformers
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from replica import Replica
from train_hf import parse_flags, read_examples


class Epochs:
    """All ranks deal from one shuffled deck, so a position alone says what comes next."""

    def __init__(self, examples: Tensor, batch_size: int, seat: int, seats: int) -> None:
        self._examples = examples
        self._batch_size = batch_size
        self._seat = seat
        self._seats = seats

    def at(self, position: int) -> tuple[Tensor, Tensor]:
        first = (position * self._seats + self._seat) * self._batch_size
        rows = torch.stack([self._draw(first + offset) for offset in range(self._batch_size)])
        return rows[:, :-1], rows[:, 1:]

    def _draw(self, number: int) -> Tensor:
        epoch, place = divmod(number, len(self._examples))
        deck = torch.randperm(len(self._examples), generator=torch.Generator().manual_seed(epoch))
        return self._examples[deck[place]]


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.model(tokens, use_cache=False).logits
        return logits


def main() -> None:
    flags = parse_flags()
    examples = read_examples(flags)
    torch.manual_seed(0)  # all groups must start from the same weights
    model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)

    # Without an asynchronous quorum, a group heals before its forward pass and so loses no batch.
    replica = Replica(flags, async_quorum=False)
    seats = int(os.environ.get("NUM_REPLICA_GROUPS", 1)) * replica.world_size
    seat = replica.group * replica.world_size + replica.rank
    replica.data = Epochs(examples, flags.micro_batch_size, seat, seats)

    model.to(replica.device).train()
    adamw = torch.optim.AdamW(model.parameters(), lr=flags.lr, fused=True)
    warmup = flags.warmup_steps
    schedule = torch.optim.lr_scheduler.LambdaLR(
        adamw, lambda done: min((done + 1) / warmup, (warmup / (done + 1)) ** 0.5)
    )
    for key, owner in {"model": model, "optimizer": adamw, "schedule": schedule}.items():
        replica.register(key, owner)

    ddp = torchft.DistributedDataParallel(replica.manager, Logits(model))
    optimizer = torchft.Optimizer(replica.manager, adamw)
    for batch in replica.batches(on_commit=schedule.step):
        optimizer.zero_grad()  # waits for a quorum, and heals
        replica.loss(ddp, batch).backward()
        replica.average_gradients_in_group(model)
        nn.utils.clip_grad_norm_(model.parameters(), flags.max_grad_norm)
        optimizer.step()  # does nothing unless the step commits
    replica.finish(model.parameters())


if __name__ == "__main__":
    main()
