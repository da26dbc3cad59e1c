"""Gives a rank its part of a saved state that another number of ranks has written."""

from collections.abc import Callable
from typing import Any

import torch

from ftjobs.history.saved_states import Save
from ftjobs.worker.adapter.torch_internals import offset_of_shard
from ftjobs.worker.state.encoding import Encoded, Piece, is_sharded, read_shard
from ftjobs.worker.state.registered import is_equal, leaves


def resharded(save: Save, mesh_for: Callable[[Piece], Any]) -> dict[str, Any]:
    """It reads one file at a time, so it needs room for that file and for its own part."""
    own: list[Any] = []

    def blank(piece: Piece) -> Any:
        own.append(_blank(piece, mesh_for(piece)))
        return _copy_the_overlap(piece, own[-1])

    state = read_shard(save, 0).decode(blank)
    first = dict(leaves(state))
    for rank in range(1, len(save.shards)):
        for name, value in leaves(_fill(own, read_shard(save, rank))):
            if name not in first or not (is_sharded(value) or is_equal(first[name], value)):
                raise _refusal(f"its ranks differ in {name}")
    return state


def _fill(own: list[Any], other: Encoded) -> dict[str, Any]:
    """Each rank's file has the DTensors in the same order."""
    tensors = iter(own)
    return other.decode(lambda piece: _copy_the_overlap(piece, next(tensors, None)))


def _blank(piece: Piece, mesh: Any) -> Any:
    from torch.distributed.tensor import Replicate, Shard, empty

    if not all(type(each) in (Replicate, Shard) for each in piece.placements):
        raise _refusal(f"it has a tensor that is placed as {piece.placements}")
    how: dict[str, Any] = {"device_mesh": mesh, "placements": piece.placements}
    return empty(piece.shape, dtype=piece.values.dtype, **how)


@torch.no_grad()
def _copy_the_overlap(piece: Piece, tensor: Any) -> Any:
    if tensor is None or piece.shape != tuple(tensor.shape):
        raise _refusal("its ranks hold different tensors")
    source, target = piece.values, tensor.to_local()
    for dim, (theirs, ours) in enumerate(zip(piece.offset, offset_of_shard(tensor), strict=True)):
        start = max(theirs, ours)
        size = min(theirs + source.shape[dim], ours + target.shape[dim]) - start
        if size <= 0:
            return tensor
        source = source.narrow(dim, start - theirs, size)
        target = target.narrow(dim, start - ours, size)
    target.copy_(source)
    return tensor


def _refusal(why: str) -> SystemExit:
    return SystemExit(f"ftjobs: the saved state does not fit another number of ranks: {why}")
