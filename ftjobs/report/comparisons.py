"""What the comparisons of the replicas' state say about the model."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, NamedTuple

from ftjobs.model.events import StateCompared, group_label
from ftjobs.report.model import Verdict
from ftjobs.report.wording import counted

# One comparison can come before an entry that is local by design has had time to differ.
_BASELINE = 2
_BARREN_ROUNDS = 2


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
    group: int

    def verdict(self, result: Literal["fail", "unknown"], remark: str) -> Verdict:
        where = f"{self.entry} differs on {group_label(self.group)} at step {self.step}"
        return Verdict(
            result=result,
            reason=f"{where}, {remark}",
            step=self.step,
            group=self.group,
            entry=self.entry,
        )


class Comparisons:
    def __init__(self) -> None:
        self._rounds: list[_Round] = []
        self._round_of_step: dict[int, _Round] = {}
        self._first_times: defaultdict[int, list[float]] = defaultdict(list)
        self._divergences: list[_Divergence] = []

    def add(self, event: StateCompared) -> None:
        current = self._round_of_step.get(event.step)
        if current is None:
            current = self._round_of_step[event.step] = _Round(event.at, event.step)
            self._rounds.append(current)
        if event.shared is not None:
            # Summed, because one rank's shard may hold only frozen tensors.
            current.shared = (current.shared or 0) + event.shared
        if len(self._first_times[event.rank]) < _BASELINE:
            self._first_times[event.rank].append(event.at)
        for entry, group in event.diverged.items():
            self._divergences.append(_Divergence(event.at, event.step, event.rank, entry, group))

    def roll_back(self) -> None:
        self._round_of_step.clear()

    def judge(self, trouble_at: float, recovery: tuple[float, int] | None) -> Verdict:
        """`trouble_at` is the first fault or incident, `recovery` the last one's end and step."""
        if not self._rounds:
            return _unknown("the state was never compared, which takes two groups in one quorum")
        divergences = sorted(self._divergences, key=lambda d: d.at)
        unexplained = [d for d in divergences if not self._has_baseline(d.rank, trouble_at)]
        for divergence in divergences:
            if divergence.at >= trouble_at and self._has_baseline(divergence.rank, trouble_at):
                return divergence.verdict("fail", "but agreed before the first fault or incident")

        barren = self._barren_rounds(trouble_at)
        if barren >= _BARREN_ROUNDS and divergences:
            return divergences[0].verdict(
                "fail", "and the groups share no trained tensor: are gradients averaged?"
            )
        if barren >= _BARREN_ROUNDS:
            return _unknown("no registered tensor changes, so their agreement proves nothing")
        if unexplained:
            return unexplained[0].verdict(
                "unknown", "with too few undisturbed comparisons to tell if that is by design"
            )
        if barren and divergences:
            return divergences[0].verdict(
                "unknown", "and the last comparison found no trained tensor that the groups share"
            )
        if recovery and not any(
            r.at >= recovery[0] and r.step >= recovery[1] for r in reversed(self._rounds)
        ):
            return _unknown("the state was not compared after the last recovery")

        reason = f"the groups' state agreed at {counted(len(self._rounds), 'compared step')}"
        if recovery:
            reason += ", also after the last recovery"
        if divergences:
            reason += f"; left out as local by design: {counted(len(divergences), 'entry')}"
        return Verdict(result="pass", reason=reason)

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


def _unknown(reason: str) -> Verdict:
    return Verdict(result="unknown", reason=reason)
