"""Streaming DiLoCo on two numbers with a constant gradient, so every value can be predicted.

Prints one JSON line per inner step. diloco_closed_form.py derives what they should hold.
"""

import argparse
import json
import os
import signal
import time
from datetime import timedelta

import torch
import torchft
from torch import nn
from torchft.local_sgd import DiLoCo

FRAGMENTS = 2
SYNC_EVERY = 6
TIMEOUT = timedelta(seconds=60)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--delay", type=int, default=0)
parser.add_argument("--alpha", type=float, default=0.0)
parser.add_argument("--syncs", type=int, default=4, help="commits, of one fragment each")
parser.add_argument("--first-sync", type=int, default=0, help="even; to follow an earlier case")
parser.add_argument("--step-secs", type=float, default=0.0)
parser.add_argument(
    "--die-at-second-sync", action="store_true", help="SIGKILL group 1's first attempt"
)
flags = parser.parse_args()

group = int(os.environ["REPLICA_GROUP_ID"])
first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
doomed = flags.die_at_second_sync and group == 1 and first_attempt

fragments = [nn.ParameterList([torch.ones(1, dtype=torch.float64)]) for _ in range(FRAGMENTS)]
model = nn.ModuleList(fragments)
model.register_buffer("inner_step", torch.zeros((), dtype=torch.int64))
inner = torch.optim.SGD(model.parameters(), lr=1)
outer = [torch.optim.SGD(fragment.parameters(), lr=2) for fragment in fragments]


class Manager(torchft.Manager):
    """Keeps the registered getters, which are the only public way to DiLoCo's global values."""

    def __init__(self, **options):
        self.getters = {}
        super().__init__(**options)

    def register_state_dict_fn(self, key, load_state_dict, state_dict):
        super().register_state_dict_fn(key, load_state_dict, state_dict)
        self.getters[key] = state_dict

    def global_value(self, fragment):
        state = self.getters[f"StreamingDiLoCoFragment_{fragment}"]()
        return state["original_parameters"]["0"].item()


manager = Manager(
    pg=torchft.ProcessGroupGloo(timeout=TIMEOUT),
    load_state_dict=model.load_state_dict,
    # A copy: with a delay, this group trains on while its peer fetches the state.
    state_dict=lambda: {name: value.clone() for name, value in model.state_dict().items()},
    replica_id=f"group_{group}",
    min_replica_size=int(os.environ.get("FTJOBS_MIN_REPLICAS", 1)),
    use_async_quorum=False,
    init_sync=False,
    timeout=TIMEOUT,
)

manager.load_state_dict({"step": flags.first_sync, "batches_committed": 0})

with DiLoCo(
    manager,
    fragments,
    inner,
    outer,
    SYNC_EVERY,
    fragment_sync_delay=flags.delay,
    fragment_update_alpha=flags.alpha,
):
    while manager.current_step() - flags.first_sync < flags.syncs:
        model.inner_step += 1
        if doomed and model.inner_step == 2 * SYNC_EVERY // FRAGMENTS:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(flags.step_secs)
        inner.zero_grad()
        sum(2 * weight for weight in model.parameters()).backward()
        inner.step()
        line = {
            "step": model.inner_step.item(),
            "syncs": manager.current_step() - flags.first_sync,
            "local": [weight.item() for weight in model.parameters()],
            "global": [manager.global_value(index) for index in range(FRAGMENTS)],
        }
        print(json.dumps(line), flush=True)
manager.shutdown(wait=False)
