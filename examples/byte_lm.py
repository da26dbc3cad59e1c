"""A small model that predicts the next byte of Python's own documentation, and its data."""

import random
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

BYTE_VALUES = 256
CONTEXT = 8
WIDTH = 64
BATCH_SIZE = 128


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + torch.relu(self.linear(self.norm(hidden)))


def build_model(min_layers: int = 3) -> nn.Sequential:
    """The same weights on every call, so groups need no initial broadcast."""
    torch.manual_seed(0)
    embedding = nn.Sequential(nn.Embedding(BYTE_VALUES, WIDTH // CONTEXT), nn.Flatten())
    blocks = [Block() for _ in range(max(2, min_layers - 2))]
    return nn.Sequential(embedding, *blocks, nn.Linear(WIDTH, BYTE_VALUES))


def python_documentation() -> str:
    return "\n".join(topics[name] for name in sorted(topics))


class Windows(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """Each context in the text, and the byte that follows it."""

    def __init__(self) -> None:
        text_bytes = torch.frombuffer(bytearray(python_documentation().encode()), dtype=torch.uint8)
        windows = text_bytes.long().unfold(0, CONTEXT + 1, 1)
        self._contexts, self._targets = windows[:, :-1], windows[:, -1]

    def __len__(self) -> int:
        return len(self._targets)

    def __getitem__(self, index: int | list[int]) -> tuple[Tensor, Tensor]:
        return self._contexts[index], self._targets[index]


class Batches:
    """One rank's endless stream of batches. A position always yields the same batch."""

    def __init__(self, group: int, rank: int) -> None:
        self._windows, self._stream = Windows(), f"{group}/{rank}"

    def at(self, position: int) -> tuple[Tensor, Tensor]:
        sampler = random.Random(f"{self._stream}/{position}")
        return self._windows[sampler.sample(range(len(self._windows)), BATCH_SIZE)]
