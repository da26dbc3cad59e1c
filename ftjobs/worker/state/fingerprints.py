"""Fingerprints of a rank's state, which the runner compares with those of the other groups.

They are taken at the first torchft call after a commit. By then the optimizer has applied the
step, and LocalSGD has not yet taken a local one.
"""

import math
import re
import time
import zlib
from fnmatch import translate
from typing import Any

import torch

from ftjobs.model import worker_messages as messages
from ftjobs.model.packing import pack
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.adapter.rank_traffic import RankTraffic
from ftjobs.worker.adapter.stages import Quorum
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.state import memory
from ftjobs.worker.state.measures import Measure, measure
from ftjobs.worker.state.registered import RegisteredState, leaves, local_shard
from ftjobs.worker.state.trained import Optimizers, Value, address_of

_STEPS_AFTER_A_CHANGE = 2
# For entries that are not trained. A DiLoCo fragment is then seen both just synced and drifting.
_STEPS_FOR_A_BASELINE = 4
# The trained tensors alone are measured this often, where that costs next to nothing.
_EXTRA_EVERY, _EXTRA_SHARE_OF_TIME, _EXTRA_MAX_RANKS = 10, 0.004, 256
_MAX_NAMED_ENTRIES = 10


class Fingerprints:
    def __init__(
        self,
        manager: Manager,
        link: AgentLink,
        state: RegisteredState,
        settings: messages.HookSettings,
    ) -> None:
        self._manager, self._link, self._state, self._settings = manager, link, state, settings
        self._optimizers = Optimizers()
        starts = ("", "*.", "* of ")  # the last is for an optimizer's state of a weight
        globs = [start + glob for glob in settings.verify_ignore for start in starts]
        self._ignored = re.compile("|".join(map(translate, globs))) if globs else None
        self._quorum_id: int | None = None
        self._members = self._commits = self._commits_in_quorum = 0
        self._has_just_committed = self._is_over = False
        self._is_finite = True
        self._traffic: RankTraffic | None = None
        self._is_isolated = False
        self._taken_at, self._least_secs = time.monotonic(), math.inf
        self._previous: dict[str, int] | None = None
        self._peak_norms: dict[str, float] = {}

    def note_granted(self, quorum: Quorum) -> None:
        self._members = quorum.members
        if self._manager.ranks > 1 and not (self._commits or self._traffic):
            self._traffic = RankTraffic()

    def note_round(self, committed: bool) -> None:
        self._optimizers.note_vote()
        if self._manager.quorum_id != self._quorum_id:
            self._quorum_id, self._commits_in_quorum = self._manager.quorum_id, 0
        self._commits += committed
        self._commits_in_quorum += committed
        self._has_just_committed = committed
        if self._traffic and self._commits == _STEPS_AFTER_A_CHANGE:
            self._is_isolated, self._traffic = not self._traffic.close(), None

    def take_before_local_step(self) -> None:
        self.take_if_due()
        self._optimizers.note_local_step()

    def take_if_due(self) -> None:
        if not self._has_just_committed:
            return
        self._has_just_committed, settings = False, self._settings
        step, strict = self._manager.public.current_step(), settings.verifies_untrained
        early_steps = _STEPS_FOR_A_BASELINE if strict else _STEPS_AFTER_A_CHANGE
        if self._commits_in_quorum <= early_steps or step % (settings.verify_every or 1) == 0:
            self._take(reads_the_state=self._has_to_read())
        elif step % _EXTRA_EVERY == 0 and self._can_afford_an_extra():
            self._take(reads_the_state=False)

    def take_the_last(self) -> None:
        if self._commits:
            self._take(reads_the_state=self._has_to_read(), is_final=True)
        self._is_over = True

    def _has_to_read(self) -> bool:
        """The script's reader may be slow, or have collectives, so all ranks call it alike."""
        return self._settings.verifies_untrained or self._optimizers.needs_the_state

    def _can_afford_an_extra(self) -> bool:
        is_cheap = self._least_secs < _EXTRA_SHARE_OF_TIME * (time.monotonic() - self._taken_at)
        is_small = self._members > 1 and self._members * self._manager.ranks <= _EXTRA_MAX_RANKS
        return is_cheap and is_small and not self._optimizers.needs_the_state

    def _take(self, reads_the_state: bool, is_final: bool = False) -> None:
        if self._is_over:
            return
        try:
            registered = dict(leaves(self._state.read())) if reads_the_state else {}
            if reads_the_state:
                self._optimizers.learn_names(registered)
            began_at = time.monotonic()
            with memory.uncollected():
                message = self._fingerprint(registered, is_final)
        except Exception as error:
            self._is_over = True
            if not is_final:  # by then the script may have taken its model apart
                self._link.warn(f"cannot fingerprint the state, so it goes unverified: {error}")
            return
        self._taken_at = time.monotonic()
        self._least_secs = min(self._least_secs, self._taken_at - began_at)
        self._link.send(message)

    def _fingerprint(self, registered: dict[str, Any], is_final: bool) -> messages.Fingerprinted:
        found = self._not_ignored(self._optimizers.trained(at_the_end=is_final))
        trained = {name: each.value for name, each in found.items()}
        measures, manager = measure(trained), self._manager
        message = messages.Fingerprinted(
            *(manager.public.current_step(), manager.rank, manager.ranks, self._members),
            healed_at=self._state.healed_at,
            is_final=is_final,
            trained=pack(self._describe(found, measures)) if measures else None,
        )
        if manager.ranks > 1 and not is_final:
            message.is_isolated = self._is_isolated
            message.weights_digest = _digest(found, measures, of_weights=True)
            message.optimizer_digest = _digest(found, measures, of_weights=False)
        self._check_finite(trained, measures, may_be_infinite=set())
        if registered and (self._settings.verifies_untrained or not (trained and is_final)):
            self._add_untrained(message, _without(trained, self._not_ignored(registered)))
        return message

    def _describe(self, found: dict[str, Value], measures: dict[str, Measure]) -> dict[str, Any]:
        """The fields of `control.comparing.tolerance.Entry`, by name."""
        described, peaks = {}, self._peak_norms
        for name in sorted(measures):
            (value, is_weight, owner), each = found[name], measures[name]
            peak = peaks[name] = max(peaks.get(name, 0.0), each.norm)
            tensor = local_shard(value) if isinstance(value, torch.Tensor) else None
            size, width = (1, 8) if tensor is None else (tensor.numel(), tensor.itemsize)
            kind = int(is_weight), int(_is_whole(value)), owner
            described[name] = (*each, _round_up(peak), size, width, *kind)
        return described

    def _add_untrained(self, message: messages.Fingerprinted, values: dict[str, Any]) -> None:
        measures = measure(values)
        bits = {name: each.bits for name, each in measures.items()}
        previous, self._previous = self._previous, bits
        changed = [n for n in bits if previous and previous.get(n) != bits[n]]
        changed = [name for name in changed if _has_several_values(values[name])]
        if not message.is_final:  # a group may have changed them after training
            message.untrained, message.changed = pack(bits), pack(changed) if previous else None
        if self._settings.verifies_untrained or not message.trained:
            masks = bits.keys() - ([] if message.is_final else changed)
            self._check_finite(values, measures, may_be_infinite=masks)

    def _not_ignored(self, values: dict[str, Any]) -> dict[str, Any]:
        ignored = self._ignored
        return {n: v for n, v in values.items() if not ignored.match(n)} if ignored else values

    def _check_finite(
        self, values: dict[str, Any], measures: dict[str, Measure], may_be_infinite: set[str]
    ) -> None:
        if self._is_finite and (names := not_finite(values, measures, may_be_infinite)):
            self._is_finite, step = False, self._manager.public.current_step()
            self._link.send(messages.FoundNotFinite(step, names[:_MAX_NAMED_ENTRIES]))


def not_finite(
    values: dict[str, Any], measures: dict[str, Measure], may_be_infinite: set[str]
) -> list[str]:
    """A single number may be a metric's start. A norm can also overflow, so it is only a hint."""

    def is_bad(name: str) -> bool:
        tensor = local_shard(values[name])
        return bool((tensor.isnan() if name in may_be_infinite else ~tensor.isfinite()).any())

    hinted = (name for name, each in measures.items() if not math.isfinite(each.norm))
    return [name for name in hinted if _has_several_values(values[name]) and is_bad(name)]


def _without(trained: dict[str, Any], registered: dict[str, Any]) -> dict[str, Any]:
    addresses = {address_of(each) for each in trained.values() if isinstance(each, torch.Tensor)}
    return {
        name: value
        for name, value in registered.items()
        if name not in trained
        if not (isinstance(value, torch.Tensor) and address_of(value) in addresses)
    }


def _digest(found: dict[str, Value], measures: dict[str, Measure], of_weights: bool) -> int | None:
    """Of the tensors that every rank of a group may hold whole."""
    values = {n: found[n].value for n in sorted(measures) if found[n].is_weight == of_weights}
    bits = [measures[n].bits for n, v in values.items() if _is_whole(v) and _has_several_values(v)]
    return zlib.crc32(repr(bits).encode()) if bits else None


def _is_whole(value: Any) -> bool:
    return all(each.is_replicate() for each in getattr(value, "placements", ()))


def _has_several_values(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and local_shard(value).numel() > 1


def _round_up(norm: float) -> float:
    """To a power of two, so that it is short, and mostly equal in all groups."""
    return math.ldexp(1, math.frexp(min(norm, 1e300))[1]) if norm else 0
