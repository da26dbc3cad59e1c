"""Collects the fingerprints of each step, and compares them. Only findings go into the history."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ftjobs.control.comparing import trained, untrained
from ftjobs.control.comparing.ranks import Ranks
from ftjobs.control.state import RunState
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Fingerprint

# A member that failed the commit, or died, never sends its fingerprint.
_WAIT_SECS = 5
_BASELINE_ROUNDS = 4


@dataclass
class _Round:
    since: float
    # By group, and then by rank.
    prints: dict[int, dict[int, Fingerprint]] = field(default_factory=dict)
    count: int = 0
    # One copy of a text serves a thousand groups.
    texts: dict[str | None, str | None] = field(default_factory=dict)


class Comparer:
    def __init__(self) -> None:
        # By step, and by whether it is the script's end.
        self._rounds: dict[tuple[int, bool], _Round] = {}
        self._recorded = 0
        self._ranks = Ranks()

    def add(self, state: RunState, new: Fingerprint) -> Iterator[ev.Event]:
        """Each event must be applied before the next is asked for."""
        round_ = self._rounds.setdefault(key := (new.step, new.is_final), _Round(new.at))
        new.trained = round_.texts.setdefault(new.trained, new.trained)
        new.untrained = round_.texts.setdefault(new.untrained, new.untrained)
        round_.prints.setdefault(new.group, {})[new.rank] = new
        round_.count += 1
        if round_.count >= new.members * new.ranks:
            yield from self._compare_through(state, key)

    def flush(self, state: RunState, now: float) -> Iterator[ev.Event]:
        for (step, is_final), round_ in sorted(self._rounds.items()):
            if is_final and step >= state.step:  # a group may take long to come to its end
                is_due = not _missing(state, step, round_)
            else:
                is_due = now - round_.since > _WAIT_SECS or bool(state.ending)
            if is_due or state.rolling_back:
                yield from self._compare_through(state, (step, is_final))

    def _compare_through(self, state: RunState, last: tuple[int, bool]) -> Iterator[ev.Event]:
        for key in sorted(key for key in self._rounds if key <= last):
            round_ = self._rounds.pop(key)
            by_group = {
                group: [by_rank[rank] for rank in sorted(by_rank)]
                for group, by_rank in sorted(round_.prints.items())
                if _counts(state, list(by_rank.values()))
            }
            at = max((each[0].at for each in by_group.values()), default=0)
            for event in self._compare(state, by_group, not _missing(state, key[0], round_)):
                event.at = at
                yield event

    def _compare(
        self, state: RunState, by_group: dict[int, list[Fingerprint]], has_all: bool
    ) -> Iterator[ev.Event]:
        if not by_group:
            return
        sides = trained.take_sides(state, by_group)
        if sides.groups[1:]:
            yield from trained.blame(state, by_group, sides, has_all)
            return
        first = next(iter(by_group.values()))
        yield from self._ranks.check(state, first)
        if len(by_group) < 2:
            return
        self._recorded += 1
        for rank, prints in enumerate(zip(*by_group.values(), strict=False)):
            event = untrained.compare(state, list(prints))
            event.trained, event.last_bits = sides.entries or None, sides.has_last_bits or None
            # With no trained entries, the verdict needs every rank's count of shared ones.
            is_needed = self._recorded <= _BASELINE_ROUNDS or not sides.entries
            if rank == 0 or event.diverged or is_needed:
                yield event


def _counts(state: RunState, prints: list[Fingerprint]) -> bool:
    """Not if some rank is missing, or the group is known to differ and had yet to heal."""
    first, attempt = prints[0], state.groups[prints[0].group].attempt
    if attempt is None or attempt.number != first.attempt or len(prints) < first.ranks:
        return False
    return attempt.difference is None or first.healed_at >= attempt.difference.step


def _missing(state: RunState, step: int, round_: _Round) -> bool:
    """Whether some group that has this step is alive, and has not sent all of its fingerprints."""
    for group in state.holders():
        attempt, prints = group.attempt, list(round_.prints.get(group.number, {}).values())
        is_alive = attempt and attempt.first_step <= step and not attempt.exited
        if is_alive and not (prints and len(prints) == prints[0].ranks):
            return True
    return False
