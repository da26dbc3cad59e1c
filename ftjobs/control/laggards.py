"""Finds groups that keep the others waiting, so that those can go on without them.

Each rank reduces with the same-numbered ranks of the other groups. So a laggard is a rank that is
busy in the script while its counterparts wait in torchft.
"""

from typing import NamedTuple

from ftjobs.control.attempts import Attempt
from ftjobs.control.state import RunState, Sighting
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Pace
from ftjobs.model.lifecycle import Phase

_RUNNING_SECS = 5
_SILENT_SECS = 2.5
# Loading a state can hold the GIL, and that silences a rank too.
_SILENT_IN_A_HEAL_SECS = 15
_PAUSE_FACTOR = 3


class _Lag(NamedTuple):
    group: int
    rank: int
    secs: float
    silent: bool
    step: int
    queued_on_gpu: int


def find(state: RunState, seen: list[Sighting]) -> list[ev.LeftBehind]:
    is_idle = state.ending or state.is_paused or state.lighthouse()[0] is None
    if is_idle or not state.plan.recovery.assist:
        return []
    members = {group: each for group, each in state.running_attempts().items() if each.is_member}
    paces = [(a.group, vitals.pace) for a, vitals in seen if a.is_member and vitals.pace]
    if len(paces) != len(members) * state.plan.nodes:
        return []  # whom we cannot see may be the one that all are waiting for
    by_rank: dict[int, list[_Lag]] = {}
    for group, pace in paces:
        for rank, secs in pace.lags.items():
            lag = _Lag(group, rank, secs, rank in pace.silent, *pace.positions.get(rank, (0, 0)))
            by_rank.setdefault(rank, []).append(lag)
    # A group's other ranks can look busy while they wait for its laggard, or for one that waits
    # for it. Those are then busy in every group.
    lags = min(map(_not_blocked_by_the_gpu, by_rank.values()), key=len, default=[])
    if not lags or not _can_do_without(state, members, {lag.group for lag in lags}):
        return []
    if any(lag.secs <= _allowed_secs(state, members, paces, lag) for lag in lags):
        return []
    quorum_id = max(pace.quorum_id for _, pace in paces)
    return [
        ev.LeftBehind(
            **members[lag.group].whose,
            step=state.step + 1,
            quorum_id=quorum_id,
            rank=lag.rank,
            lag_secs=round(lag.secs, 3),
            silent=lag.silent,
        )
        for lag in lags
    ]


def _not_blocked_by_the_gpu(lags: list[_Lag]) -> list[_Lag]:
    """On a GPU an allreduce returns at once, and the script waits for it later, as in `.item()`.

    Such a rank looks busy. But if it has queued an allreduce that another has not, it is waiting.
    """
    last = min((lag.step, lag.queued_on_gpu) for lag in lags)
    return [lag for lag in lags if not lag.queued_on_gpu or (lag.step, lag.queued_on_gpu) == last]


def _can_do_without(state: RunState, members: dict[int, Attempt], laggards: set[int]) -> bool:
    """Before its first commit a group is still warming up, and so perhaps are the laggards."""
    rest = [a for a in members.values() if a.group not in laggards and a.holds and a.has_committed]
    needed = max(state.plan.min_replicas, *(attempt.min_groups for attempt in members.values()))
    return len(rest) >= max(needed, len(laggards))


def _allowed_secs(
    state: RunState, members: dict[int, Attempt], paces: list[tuple[int, Pace]], lag: _Lag
) -> float:
    """What the groups have lately taken themselves, and at least as much again.

    Leaving a group behind costs everyone a heal, so it is worth waiting as long as that takes. One
    that lags again soon after it came back is merely slow, and gets twice as long each time.
    """
    pause = max(pace.pause_secs for _, pace in paces)
    if (patience := state.plan.recovery.leave_behind_secs) is None:
        usual = _SILENT_SECS if lag.silent else max(_RUNNING_SECS, _PAUSE_FACTOR * pause)
        patience = max(usual, state.heal_secs)
    if lag.silent and any(attempt.phase is Phase.HEALING for attempt in members.values()):
        patience = max(patience, _SILENT_IN_A_HEAL_SECS)
    return pause + max(patience, pause) * 2.0 ** members[lag.group].lags.recent(state.step)
