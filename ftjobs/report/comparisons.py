"""What the comparisons of the replicas' state say about the model."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, NamedTuple

from ftjobs.model.events import GroupRanges, StateCompared
from ftjobs.model.weights import is_weight
from ftjobs.report.model import Verdict
from ftjobs.report.suspects import Lineage, find_suspects
from ftjobs.report.wording import counted, listed

# One comparison can come before an entry that is local by design has had time to differ.
_BASELINE = 2
_BARREN_ROUNDS = 2
# A heal is proven by the comparisons right after it, and by a few of the regular ones.
_ROUNDS_TO_PROVE = 8
_MAX_ENTRIES, _MAX_ENTRIES_IN_WORDS = 100, 3


@dataclass
class _Round:
    """The comparisons of all ranks after one step."""

    at: float
    step: int
    shared: int | None = None


class _Divergence(NamedTuple):
    at: float
    step: int
    rank: int
    entry: str
    # Format 1 has no sides, and names only this group.
    group: int
    sides: list[GroupRanges] | None


class Comparisons:
    def __init__(self, last_heal: Callable[[int, float], float | None]) -> None:
        """`last_heal` says when a group had last healed, at a given time."""
        self._last_heal = last_heal
        self._equal_weights: dict[int, int] = {}
        self._rounds: list[_Round] = []
        self._round_of_step: dict[int, _Round] = {}
        self._first_times: defaultdict[int, list[float]] = defaultdict(list)
        self._divergences: list[_Divergence] = []
        self._knows_the_trained = False
        self._last_bits_from: int | None = None

    def add(self, event: StateCompared) -> None:
        self._knows_the_trained |= bool(event.trained)
        if event.last_bits and self._last_bits_from is None:
            self._last_bits_from = event.step
        current = self._round_of_step.get(event.step)
        if current is None:
            current = self._round_of_step[event.step] = _Round(event.at, event.step)
            self._rounds.append(current)
        if event.shared is not None:
            # Summed, because one rank's shard may hold only frozen tensors.
            current.shared = (current.shared or 0) + event.shared
        if event.entries and len(self._first_times[event.rank]) < _BASELINE:
            self._first_times[event.rank].append(event.at)
        self._equal_weights[event.rank] = event.equal_weights or 0
        sides = {entry: split.sides for split in event.splits or () for entry in split.entries}
        self._divergences += [
            _Divergence(event.at, event.step, event.rank, entry, group, sides.get(entry))
            for entry, group in event.diverged.items()
        ]

    def roll_back(self) -> None:
        self._round_of_step.clear()

    def judge(self, trouble_at: float, recovery: tuple[float, int] | None, strict: bool) -> Verdict:
        """`trouble_at` is the first fault or incident, `recovery` the last one's end and step.

        The runner has judged the trained entries. The others count only if it is `strict`, or if
        they are named like weights and no optimizer was seen.
        """
        if not self._rounds:
            return _unknown("the state was never compared, which takes two groups in one quorum")
        # Within one step, the weights are more likely the effect than the cause.
        divergences = sorted(self._divergences, key=lambda d: (d.at, is_weight(d.entry)))
        left_out = list(dict.fromkeys(each.entry for each in divergences))
        if not strict:
            weights = [each for each in divergences if is_weight(each.entry)]
            divergences = [] if self._knows_the_trained else weights
        known = {rank for rank in self._first_times if self._has_baseline(rank, trouble_at)}
        unexplained = [d for d in divergences if d.rank not in known]
        if late := [d for d in divergences if d.at >= trouble_at and d.rank in known]:
            return self._verdict("fail", late, "but agreed before the first fault or incident")

        barren = 0 if self._knows_the_trained else self._barren_rounds(trouble_at)
        if barren >= _BARREN_ROUNDS and divergences:
            remark = "and the groups share no trained tensor: are gradients averaged?"
            return self._verdict("fail", divergences, remark)
        if barren >= _BARREN_ROUNDS:
            return _unknown("no registered tensor changes, so their agreement proves nothing")
        if unexplained:
            remark = "with too few undisturbed comparisons to tell if that is by design"
            return self._verdict("unknown", unexplained, remark)
        if barren and divergences:
            remark = "and the last comparison found no trained tensor that the groups share"
            return self._verdict("unknown", divergences, remark)
        back_at, step = recovery or (0, 0)
        if not any(each.at >= back_at and each.step >= step for each in reversed(self._rounds)):
            return _unknown("the state was not compared after the last recovery")

        reason = f"the groups' state agreed at {counted(len(self._rounds), 'compared step')}"
        if recovery:
            reason += ", also after the last recovery"
        if self._last_bits_from is not None:
            reason += f"; from step {self._last_bits_from} on, it differs in its last bits"
        if left_out:
            reason += f"; left out as local by design: {_some_of(left_out)}"
        return Verdict(result="pass", reason=reason, left_out=left_out[:_MAX_ENTRIES])

    def _verdict(
        self, result: Literal["fail", "unknown"], found: list[_Divergence], remark: str
    ) -> Verdict:
        first, entries = found[0], list(dict.fromkeys(each.entry for each in found))
        suspects, why = [first.group], "outvoted"
        if first.sides:
            suspects, why = find_suspects(first.sides, lambda group: self._lineage(group, first.at))
        where = f"on {listed('group', suspects)}" if suspects else "between the groups"
        parts = [f"{first.entry} differs {where} at step {first.step}, {remark}"]
        if why == "healed":
            parts.append(f"{'they' if suspects[1:] else 'it'} had healed, so the heal is suspect")
        elif not suspects:
            parts.append("nothing tells which side is wrong")
        if later := entries[1:]:
            parts.append(f"then {_some_of(later)}")
        weights_agree = None
        if weight := next((each for each in found if is_weight(each.entry)), None):
            weights_agree = False
            parts.append(f"the weights differ from step {weight.step}")
        elif self._knows_the_trained or any(self._equal_weights.values()):
            weights_agree = True
            parts.append("the weights still agree")
        else:
            parts.append("the entries' names do not show whether the weights agree")
        return Verdict(
            result=result,
            reason="; ".join(parts),
            step=first.step,
            group=suspects[0] if suspects else None,
            entry=first.entry,
            suspects=suspects,
            entries=entries[:_MAX_ENTRIES],
            weights_agree=weights_agree,
        )

    def _lineage(self, group: int, at: float) -> Lineage:
        if (healed_at := self._last_heal(group, at)) is None:
            return Lineage()
        since, until = (bisect_left(self._rounds, t, key=lambda r: r.at) for t in (healed_at, at))
        return Lineage(healed_at, proven=until - since >= _ROUNDS_TO_PROVE)

    def _has_baseline(self, rank: int, trouble_at: float) -> bool:
        return sum(at < trouble_at for at in self._first_times[rank]) >= _BASELINE

    def _barren_rounds(self, trouble_at: float) -> int:
        """Counts the last comparisons in which the groups shared no trained tensor.

        It returns 0 if they shared some until the first fault or incident.
        """
        measured = [r for r in self._rounds if r.shared is not None]
        barren = list(takewhile(lambda r: r.shared == 0, reversed(measured)))
        if barren and (len(barren) == len(measured) or barren[-1].at < trouble_at):
            return len(barren)
        return 0


def _some_of(entries: list[str]) -> str:
    more = len(entries) - _MAX_ENTRIES_IN_WORDS
    return ", ".join(entries[:_MAX_ENTRIES_IN_WORDS]) + (f" and {more:,} more" if more > 0 else "")


def _unknown(reason: str) -> Verdict:
    return Verdict(result="unknown", reason=reason)
