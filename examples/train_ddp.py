"""Data parallelism on `ftjobs.loop`: each step has the same batch, however many groups share it."""

import time

import torch
from byte_lm import Windows, build_model
from flags import common_flags
from output import log_step, log_weights
from torch import nn

from ftjobs.loop import Loop, init


def train(model: nn.Module) -> None:
    parser = common_flags(__doc__)
    parser.add_argument("--exact", action="store_true", help="the same bits, whatever fails")
    flags = parser.parse_args()
    torch.set_num_threads(1)  # on a model this small, more threads only fight other groups

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loop = Loop(model, optimizer, exact=flags.exact, timeout_secs=flags.timeout_secs)
    for step in loop.steps(Windows(), batch_size=384, micro_batch_size=64, max_steps=flags.steps):
        time.sleep(flags.step_secs)
        for contexts, targets in step:
            step.backward(nn.functional.cross_entropy(model(contexts), targets))
        optimizer.step()
        log_step(step.number, step.loss, flags.log_every)
    log_weights(flags.steps, model.parameters())


def main() -> None:
    train(build_model().to(init()))


if __name__ == "__main__":
    main()
