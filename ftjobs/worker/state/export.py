"""Joins the ranks' parts of the newest readable save into one file for `torch.load`.

It is a command of its own, because a client imports no torch. Its arguments are the file to write,
and the folders to look in. It prints the step.
"""

import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ftjobs.history.files import replacing
from ftjobs.history.saved_states import Save, newest_first
from ftjobs.worker.state.encoding import DamagedError, Piece, read_shard
from ftjobs.worker.state.registered import is_equal

_MAX_NAMED = 3


class _Sharded:
    """Keeps `_join` from taking a Piece for a tuple of the script's."""

    def __init__(self, piece: Piece) -> None:
        self.piece = piece


def whole_state(save: Save) -> tuple[dict[str, Any], list[str]]:
    """The state by key, and the names of entries that differ between the ranks."""
    alike = save.is_alike_on_all_ranks
    ranks = [read_shard(save, rank) for rank in range(1 if alike else len(save.shards))]
    differing: list[str] = []
    state = _join({rank: each.decode(_Sharded) for rank, each in enumerate(ranks)}, "", differing)
    return {"torchft": ranks[0].counters, **state}, differing


def _join(by_rank: dict[int, Any], name: str, differing: list[str]) -> Any:
    """A rank may lack an entry, as the stages of a pipeline do."""
    first, *others = values = list(by_rank.values())
    if all(isinstance(each, _Sharded) for each in values):
        return _assemble([each.piece for each in values], name)
    if all(isinstance(each, Mapping) for each in values) and isinstance(first, dict):
        for key in dict.fromkeys(key for each in values for key in each):
            own = {rank: each[key] for rank, each in by_rank.items() if key in each}
            first[key] = _join(own, f"{name}.{key}".lstrip("."), differing)
        return first
    if type(first) in (list, tuple) and all(_is_as_long(first, each) for each in others):
        items = ({rank: each[n] for rank, each in by_rank.items()} for n in range(len(first)))
        return type(first)(_join(own, f"{name}.{n}", differing) for n, own in enumerate(items))
    if all(is_equal(first, each) for each in others):
        return first
    differing.append(name)
    return {f"rank-{rank}": each for rank, each in by_rank.items()}


def _assemble(pieces: list[Piece], name: str) -> torch.Tensor:
    whole = pieces[0].values.new_empty(pieces[0].shape)
    if any(each.is_partial() for each in pieces[0].placements):
        sys.exit(f"{name} is a partial sum over the ranks, which cannot be exported")
    distinct = {piece.offset: piece for piece in pieces if piece.values.numel()}
    if sum(piece.values.numel() for piece in distinct.values()) != math.prod(whole.shape):
        sys.exit(f"the ranks' parts of {name} do not add up to the whole")
    for piece in distinct.values():
        sides = zip(piece.offset, piece.values.shape, strict=True)
        whole[tuple(slice(start, start + length) for start, length in sides)] = piece.values
    return whole


def _is_as_long(first: Any, other: Any) -> bool:
    return type(first) is type(other) and len(first) == len(other)


def main() -> None:
    target, *folders = sys.argv[1:]
    sys.path.insert(0, os.getcwd())  # the state may have objects of the workspace's own classes
    for save in newest_first(folders, _warn):
        try:
            state, differing = whole_state(save)
        except DamagedError as error:
            _warn(f"{error}, so that save is passed over")
            continue
        except (ImportError, AttributeError) as error:
            sys.exit(f"the state has an object whose class cannot be imported here: {error}")
        if differing:
            more = f" and {len(differing) - _MAX_NAMED} more" * (len(differing) > _MAX_NAMED)
            names = ", ".join(differing[:_MAX_NAMED]) + more
            _warn(f"the ranks differ in {names}, which go by rank")
        _write(state, Path(target))
        print(save.step)
        return
    sys.exit(f"there is no saved state in {folders[0]}")


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def _write(state: dict[str, Any], target: Path) -> None:
    try:
        with replacing(target, mode=0o666) as file:
            torch.save(state, file)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as the latter
        sys.exit(f"cannot write {target}: {getattr(error, 'strerror', None) or error}")
