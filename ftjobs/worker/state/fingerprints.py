"""Fingerprints of the state that the script registers with torchft.

They are taken at the first torchft call after a commit. By then the optimizer has applied the
step, and LocalSGD has not yet taken a local one.
"""

import atexit
import contextlib
import math
import os
import zlib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch

from ftjobs.model import worker_messages as messages
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.state.registered import RegisteredState, leaves, local_shard

# Consecutive steps, so that a DiLoCo fragment is seen both just synced and drifting.
_STEPS_AFTER_A_CHANGE = 4
_MAX_NAMED_ENTRIES = 10


class Fingerprints:
    def __init__(
        self,
        manager: Manager,
        link: AgentLink,
        state: RegisteredState,
        settings: messages.HookSettings,
    ) -> None:
        self._manager, self._link, self._state = manager, link, state
        self._every, self._ignored = settings.verify_every or 1, settings.verify_ignore
        self._pid = os.getpid()
        self._is_finite = True
        self._quorum_id: int | None = None
        self._commits_in_quorum = 0
        self._due = False
        self._broken = False
        self._previous: dict[str, int] | None = None
        atexit.register(self._check_the_last_step)

    def note_round(self, committed: bool) -> None:
        if self._manager.quorum_id != self._quorum_id:
            self._quorum_id, self._commits_in_quorum = self._manager.quorum_id, 0
        self._commits_in_quorum += committed
        is_early = self._commits_in_quorum <= _STEPS_AFTER_A_CHANGE
        is_regular = self._manager.public.current_step() % self._every == 0
        self._due = committed and (is_early or is_regular)

    def take_if_due(self) -> None:
        if not self._due or self._broken:
            return
        self._due = False
        try:
            state = self._read()
            entries, tensors = fingerprint(state)
            previous, self._previous = self._previous, entries
            trained = [n for n in tensors if previous.get(n) != entries[n]] if previous else None
            self._check_finite(state, trained or [])
        except Exception as error:
            self._broken = True
            self._link.warn(f"cannot fingerprint the state, so it goes unverified: {error}")
            return
        step, rank = self._manager.public.current_step(), self._manager.rank
        self._link.send(messages.Fingerprinted(step, rank, entries, trained))

    def _check_the_last_step(self) -> None:
        """Only that it is finite, since a group may have changed its state after training."""
        if self._previous and not self._broken and os.getpid() == self._pid:
            with contextlib.suppress(Exception):  # the script may have taken its model apart
                self._check_finite(self._read(), [])

    def _read(self) -> dict[str, Any]:
        kept = dict(leaves(self._state.read()))
        for glob in self._ignored:
            names = [n for n in kept if fnmatchcase(n, glob) or fnmatchcase(n, f"*.{glob}")]
            for name in names:
                del kept[name]
        return kept

    def _check_finite(self, state: dict[str, Any], trained: list[str]) -> None:
        if self._is_finite and (names := not_finite(state, trained)):
            self._is_finite, step = False, self._manager.public.current_step()
            self._link.send(messages.FoundNotFinite(step, names[:_MAX_NAMED_ENTRIES]))


def fingerprint(state: Any) -> tuple[dict[str, int], list[str]]:
    """Each entry's fingerprint, and the names of the entries that are tensors of several values."""
    entries: dict[str, int] = {}
    sums, tensors = {}, []
    for name, value in leaves(state):
        if isinstance(value, torch.Tensor):
            sums[name] = _sum_bits(shard := local_shard(value))
            if shard.numel() > 1:
                tensors.append(name)
        elif isinstance(value, bool | int | float | str | bytes | None):
            entries[name] = zlib.crc32(repr(value).encode())
    return entries | _fetch(sums), tensors


def not_finite(state: dict[str, Any], trained: Iterable[str]) -> list[str]:
    """An infinity that stays as it is may be a mask, and a single number a metric's start."""
    sizes = {}
    for name, value in state.items():
        shard = local_shard(value)
        is_float = torch.is_tensor(shard) and shard.is_floating_point() and shard.itemsize > 1
        if is_float and shard.numel() > 1:
            low, high = torch.aminmax(shard.detach())
            sizes[name] = torch.maximum(-low, high)
    changed = set(trained)
    return [
        name
        for name, size in _fetch(sizes).items()
        if math.isnan(size) or (math.isinf(size) and name in changed)
    ]


def _fetch(scalars: dict[str, Any]) -> dict[str, Any]:
    """With one transfer for each device, and not one for each tensor."""
    numbers: dict[str, Any] = {}
    for device in {scalar.device for scalar in scalars.values()}:
        there = {name: scalar for name, scalar in scalars.items() if scalar.device == device}
        numbers.update(zip(there, torch.stack(list(there.values())).tolist(), strict=True))
    return numbers


def _sum_bits(tensor: Any) -> Any:
    """Integer sums are exact in any order, so equal tensors match on any device."""
    flat = tensor.detach().contiguous().view(-1)
    raw = flat.view(torch.uint8) if flat.numel() else flat.new_zeros(0, dtype=torch.uint8)
    if raw.storage_offset() % 8:  # a view into a flat buffer; its healed copy would be aligned
        raw = raw.clone()
    words = raw.view(torch.int64) if raw.numel() > 0 and raw.numel() % 8 == 0 else raw
    # The second term makes the order of the values count, too.
    return words.sum(dtype=torch.int64) + words[::3].sum(dtype=torch.int64) * 7919
