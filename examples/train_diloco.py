"""Streaming DiLoCo: groups train alone, and the fragments of the model take turns to sync."""

import argparse
import os

import torch
from byte_lm import build_model
from flags import common_flags, positive_int
from replica import Replica
from torch import Tensor, nn
from torchft.local_sgd import DiLoCo


def parse_flags() -> argparse.Namespace:
    parser = common_flags(__doc__)
    add = parser.add_argument
    add(
        "--num-fragments",
        type=positive_int,
        default=os.environ.get("FTJOBS_NUM_FRAGMENTS", "2"),
        help="parts of the model; each commit syncs one",
    )
    add("--sync-every", type=positive_int, help="batches to sync all fragments; unset: 5 for each")
    add("--sync-delay", type=int, default=0, help="batches that overlap a fragment's allreduce")
    add("--alpha", type=float, default=0.0, help="share of the local weights kept at a sync")
    flags = parser.parse_args()
    flags.sync_every = flags.sync_every or 5 * flags.num_fragments
    if flags.sync_every % flags.num_fragments:
        parser.error(f"--sync-every must be a multiple of the {flags.num_fragments} fragments")
    if not 0 <= flags.sync_delay < flags.sync_every // flags.num_fragments:
        parser.error("--sync-delay must be at least 0 and below --sync-every / --num-fragments")
    if not 0 <= flags.alpha <= 1:
        parser.error("--alpha must be between 0 and 1")
    return flags


def main() -> None:
    flags = parse_flags()
    count = flags.num_fragments
    replica = Replica(flags, async_quorum=False, batches_per_step=flags.sync_every // count)
    model = build_model(min_layers=count).to(replica.device)
    fragments: list[nn.Module] = [nn.ModuleList(list(model)[i::count]) for i in range(count)]
    # The local weights and the inner optimizer are this group's own, so neither is registered.
    inner = torch.optim.AdamW(model.parameters(), lr=3e-3)
    outer: list[torch.optim.Optimizer] = [
        torch.optim.SGD(fragment.parameters(), lr=0.7, momentum=0.5, nesterov=True)
        for fragment in fragments
    ]
    diloco = DiLoCo(  # registers each fragment's global weights and outer optimizer
        replica.manager,
        fragments,
        inner,
        outer,
        flags.sync_every,
        fragment_sync_delay=flags.sync_delay,
        fragment_update_alpha=flags.alpha,
    )

    def global_weights(index: int) -> dict[str, Tensor]:
        state = replica.manager.readers[f"StreamingDiLoCoFragment_{index}"]()
        return dict(state["original_parameters"])

    def restart_from_global_weights(_: object) -> None:
        for index, fragment in enumerate(fragments):
            fragment.load_state_dict(global_weights(index))

    # Loaded after DiLoCo's entries. Without it, a healed group would offer the distance to its
    # untrained weights as a pseudo-gradient and undo the others' work.
    replica.manager.register_state_dict_fn("local_weights", restart_from_global_weights, dict)

    with diloco:
        for batch in replica.batches():
            inner.zero_grad()
            replica.loss(model, batch).backward()
            replica.average_gradients_in_group(model)
            inner.step()  # syncs a fragment when it is time
    replica.finish(weight for index in range(count) for weight in global_weights(index).values())


if __name__ == "__main__":
    main()
