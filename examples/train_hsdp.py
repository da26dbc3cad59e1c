"""Hybrid sharding: the loop of train_ddp.py, with FSDP2 inside each group."""

from byte_lm import build_model
from torch.distributed.fsdp import fully_shard
from train_ddp import train

from ftjobs.loop import init


def main() -> None:
    model = build_model().to(init())
    fully_shard(model)
    train(model)


if __name__ == "__main__":
    main()
