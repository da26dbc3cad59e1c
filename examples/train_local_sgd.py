"""LocalSGD: each group trains alone, and the groups average their weights now and then."""

import torch
from byte_lm import build_model
from flags import common_flags, positive_int
from replica import Replica
from torch import Tensor, nn
from torchft.local_sgd import LocalSGD


class LastAverage:
    """The weights at the last commit.

    Healing happens just before a sync, when the groups' own weights have drifted apart. On stock
    torchft each rank may heal from another group, so those would leave a group's ranks unequal.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.update()

    def update(self) -> None:
        self._weights = {name: value.clone() for name, value in self._model.state_dict().items()}

    def state_dict(self) -> dict[str, Tensor]:
        return self._weights

    def load_state_dict(self, weights: dict[str, Tensor]) -> None:
        self._model.load_state_dict(weights)
        self.update()


def main() -> None:
    parser = common_flags(__doc__)
    parser.add_argument("--sync-every", type=positive_int, default=5, help="batches per commit")
    flags = parser.parse_args()

    replica = Replica(flags, async_quorum=False, batches_per_step=flags.sync_every)
    model = build_model().to(replica.device)
    last_average = LastAverage(model)
    replica.register("model", last_average)
    # Not registered: its moments are this group's own, and rebuild within a few batches.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    with LocalSGD(replica.manager, model, optimizer, flags.sync_every):
        for batch in replica.batches(on_commit=last_average.update):
            optimizer.zero_grad()
            replica.loss(model, batch).backward()
            replica.average_gradients_in_group(model)
            optimizer.step()  # syncs when it is time
    replica.finish(model.parameters())


if __name__ == "__main__":
    main()
