"""A state as bytes: a line of JSON, a pickle of all but the tensors, and then each tensor's data.

Saves and heals both use it. No tensor is copied to make it, and each is read straight into memory
of its own.
"""

import ctypes
import functools
import io
import json
import math
import pickle
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from ftjobs.history.saved_states import Save
from ftjobs.worker.adapter.torch_internals import layout_of, offset_of_shard, with_layout
from ftjobs.worker.state import memory

_PIECE_BYTES = 16 << 20


class DamagedError(Exception):
    """A file is not what its manifest says."""


class Piece(NamedTuple):
    """One rank's part of a DTensor. Its mesh is only described, since it names process groups."""

    values: torch.Tensor
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    placements: tuple[Any, ...]
    mesh: tuple[Any, ...]


@dataclass(frozen=True)
class Encoded:
    # The Manager's own state, and the keys under which the script has registered the rest.
    counters: dict[str, int]
    keys: list[str]
    is_sharded: bool
    skeleton: bytes
    tensors: list[torch.Tensor]

    @functools.cached_property
    def data_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def size_bytes(self) -> int:
        return len(self.skeleton) + self.data_bytes

    def copied(self) -> "Encoded":
        """In host memory, where training does not change it."""
        how: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
        return replace(self, tensors=[tensor.to("cpu", **how) for tensor in self.tensors])

    @memory.uncollected()
    def head(self) -> bytes:
        """All but the tensors' data."""
        layouts = [(str(each.dtype).removeprefix("torch."), each.shape) for each in self.tensors]
        index = [self.counters, self.keys, self.is_sharded, len(self.skeleton), layouts]
        return json.dumps(index).encode() + b"\n" + self.skeleton

    def pieces(self) -> Iterator[bytes | memoryview]:
        yield self.head()
        for tensor in self.tensors:
            yield from data_of(tensor, 0, tensor.nbytes)

    def decode(self, assemble: Callable[[Piece], Any] | None = None) -> dict[str, Any]:
        """By key. `assemble` makes what stands in the place of each saved DTensor."""
        tensors = self.tensors

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> Any:
                kind, *fields = reference
                if kind == "shard":
                    return with_layout(*fields)
                if kind == "piece" and assemble:
                    return assemble(Piece(*fields))
                number, is_parameter, requires_grad = fields
                tensor = tensors[number]
                return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor

        return dict(Unpickler(io.BytesIO(self.skeleton)).load())


@memory.uncollected()
def encode(counters: dict[str, int], by_key: dict[str, Any], for_a_peer: bool = False) -> Encoded:
    """A peer has the same process groups, so for it a DTensor keeps its mesh."""
    pickler = _Pickler(skeleton := io.BytesIO(), for_a_peer)
    with torch.no_grad():
        pickler.dump(by_key)
    return Encoded(counters, list(by_key), pickler.is_sharded, skeleton.getvalue(), pickler.tensors)


def describe_mesh(tensor: Any) -> tuple[Any, ...]:
    return tuple(tensor.device_mesh.shape), tensor.device_mesh.mesh_dim_names


def is_sharded(value: object) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "device_mesh")


def read_shard(save: Save, rank: int) -> Encoded:
    """Nothing is unpickled before its checksum has been found right."""
    shard = save.shards[rank % len(save.shards)]  # any will do if they are all alike
    path = save.path / shard.name
    try:
        state, checksum = _read(path, shard.size_bytes)
    except (OSError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise DamagedError(f"{path}: {getattr(error, 'strerror', 'it is damaged')}") from None
    if checksum != shard.crc32:
        raise DamagedError(f"{path}: its checksum is wrong")
    return state


@memory.uncollected()
def blank(stream: BinaryIO, size_bytes: int) -> tuple[Encoded, bytes]:
    """Reads a head. Returns a state whose tensors have yet to be filled, and the head itself."""
    counters, keys, sharded, skeleton_bytes, layouts = json.loads(index := stream.readline())
    layouts = [(getattr(torch, name), shape) for name, shape in layouts]
    sizes = (math.prod(shape) * dtype.itemsize for dtype, shape in layouts)
    if len(index) + skeleton_bytes + sum(sizes) != size_bytes:
        raise ValueError("its size is wrong")  # before a damaged size can take all memory
    skeleton = stream.read(skeleton_bytes)
    tensors = [torch.empty(shape, dtype=dtype, device="cpu") for dtype, shape in layouts]
    return Encoded(counters, keys, sharded, skeleton, tensors), index + skeleton


def data_of(tensor: torch.Tensor, start: int, stop: int) -> Iterator[memoryview]:
    """Those of its bytes, in pieces. For a blank's tensor, they are its own memory."""
    if start >= stop:
        return
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        # Each view through torch gives the GIL away, which is slow with thousands of tensors.
        array = (ctypes.c_char * (stop - start)).from_address(tensor.data_ptr() + start)
        vars(array)["owner"], data = tensor, memoryview(array).cast("B")
        yield from (data[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES))
        return
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    flat = flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # one value can have any stride
    for first in range(start, stop, _PIECE_BYTES):
        yield flat[first : min(first + _PIECE_BYTES, stop)].cpu().numpy().data


def _read(path: Path, size_bytes: int) -> tuple[Encoded, int]:
    with path.open("rb") as file:
        state, head = blank(file, size_bytes)
        checksum = zlib.crc32(head)
        for tensor in state.tensors:
            for room in data_of(tensor, 0, tensor.nbytes):
                checksum = zlib.crc32(room[: file.readinto(room)], checksum)
    return state, checksum


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, for_a_peer: bool) -> None:
        super().__init__(file, protocol=4)
        self._for_a_peer = for_a_peer
        self.tensors: list[torch.Tensor] = []
        self.is_sharded = False
        # Tied weights are stored once.
        self._numbers: dict[tuple[Any, ...], int] = {}

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None
        if is_sharded(value):
            return self._refer_to_piece(value)
        is_special = value.is_quantized or value.is_meta or value.is_nested
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
        if is_special or not is_plain or value.layout != torch.strided:
            return None  # it pickles itself
        place = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
        number = self._numbers.setdefault((*place, value.is_conj()), len(self.tensors))
        if number == len(self.tensors):
            self.tensors.append(value.detach())
        return "tensor", number, isinstance(value, torch.nn.Parameter), value.requires_grad

    def _refer_to_piece(self, tensor: Any) -> tuple[Any, ...]:
        self.is_sharded = True
        if self._for_a_peer:
            return "shard", tensor.to_local().detach(), layout_of(tensor)
        where = offset_of_shard(tensor), tuple(tensor.shape), tensor.stride()
        return "piece", tensor.to_local().detach(), *where, tensor.placements, describe_mesh(tensor)
