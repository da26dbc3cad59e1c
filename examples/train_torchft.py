"""Data parallelism in plain torchft. The batch shrinks while a group is away."""

import torch
import torchft
from byte_lm import build_model
from flags import common_flags
from replica import Replica


def main() -> None:
    replica = Replica(common_flags(__doc__).parse_args(), async_quorum=True)
    model = build_model().to(replica.device)
    adamw = torch.optim.AdamW(model.parameters(), lr=3e-3)
    replica.register("model", model)
    replica.register("optimizer", adamw)

    ddp = torchft.DistributedDataParallel(replica.manager, model)
    optimizer = torchft.Optimizer(replica.manager, adamw)
    for batch in replica.batches():
        optimizer.zero_grad()  # asks for a quorum
        replica.loss(ddp, batch).backward()
        replica.average_gradients_in_group(model)
        optimizer.step()  # does nothing unless the step commits
    replica.finish(model.parameters())


if __name__ == "__main__":
    main()
