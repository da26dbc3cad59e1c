"""A few numbers for each value of a state, computed on the device that holds it."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ftjobs.worker.state.registered import local_shard

# Small tensors are stacked up to this size, and large ones are cut to it.
_BATCH_VALUES = 1 << 20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Measure(NamedTuple):
    # Equal values give equal bits on any device.
    bits: int
    # For floating-point numbers only. They tell a small difference from a large one.
    total: float = 0.0
    norm: float = 0.0


def measure(values: dict[str, Any]) -> dict[str, Measure]:
    """It leaves out whatever is neither a dense tensor nor a plain value."""
    found: dict[str, Measure] = {}
    alike: defaultdict[object, dict[str, Any]] = defaultdict(dict)
    for name, value in values.items():
        if isinstance(value, torch.Tensor):
            if _is_dense(tensor := local_shard(value)):
                alike[tensor.shape, tensor.dtype, tensor.device][name] = tensor
        elif isinstance(value, bool | int | float | str | bytes | None):
            number = value if isinstance(value, float) else 0.0
            found[name] = Measure(zlib.crc32(repr(value).encode()), number, abs(number))
    with torch.no_grad():
        batches = [batch for tensors in alike.values() for batch in _measure_alike(tensors)]
    for names, bits, numbers in batches:  # only now does it wait for the device
        for name, each, pair in zip(names, bits.tolist(), numbers.tolist(), strict=True):
            found[name] = Measure(each, *pair)
    return found


def _is_dense(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_quantized
    return is_plain and tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)


def _measure_alike(by_name: dict[str, Any]) -> Iterator[tuple[list[str], Any, Any]]:
    names, tensors = list(by_name), list(by_name.values())
    size = tensors[0].numel()
    count = max(1, _BATCH_VALUES // max(1, size))
    for first in range(0, len(names), count):
        batch = tensors[first : first + count]
        rows = (torch.stack(batch) if count > 1 else batch[0]).reshape(len(batch), size)
        rows = torch.view_as_real(rows).flatten(1) if rows.is_complex() else rows
        pieces = [_measure_rows(each.contiguous()) for each in rows.split(_BATCH_VALUES, dim=1)]
        bits, totals, norms = (torch.stack(each) for each in zip(*pieces, strict=True))
        numbers = torch.stack([totals.sum(0), torch.linalg.vector_norm(norms, dim=0)], dim=1)
        yield names[first : first + count], bits.sum(0), numbers


def _measure_rows(rows: Any) -> tuple[Any, Any, Any]:
    # Integer sums are exact in any order. Wide words are quicker to add up.
    is_wide = rows.numel() > 0 and rows[0].nbytes % 8 == 0
    if is_wide and rows.storage_offset() * rows.itemsize % 8:  # a view into a flat buffer
        rows = rows.clone()
    words = rows.view(-1).view(_INTEGERS[8 if is_wide else rows.itemsize])
    words = words.view(len(rows), words.numel() // len(rows))
    # The second term makes the order of the values count, too.
    bits = words.sum(1, dtype=torch.int64) + words[:, ::3].sum(1, dtype=torch.int64) * 7919
    if not rows.is_floating_point() or rows.itemsize == 1:
        return bits, (zeros := torch.zeros_like(bits, dtype=torch.float64)), zeros
    rows = rows.float() if rows.itemsize < 4 else rows
    return bits, rows.sum(1).double(), torch.linalg.vector_norm(rows, dim=1).double()
