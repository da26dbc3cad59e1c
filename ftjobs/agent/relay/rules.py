"""What a relay passes on, withholds or corrects. It does no I/O, and is told the time.

docs/architecture.md has the rules and their reasons, under "The relay".
"""

import enum

from ftjobs.agent.relay.quorums import Quorum, Tag
from ftjobs.agent.relay.round_watcher import RoundWatcher
from ftjobs.model.agent_messages import HOLD, Facts, to_ranges
from ftjobs.model.worker_messages import GiveUpQuorum

# Each member tells a new lighthouse of this many others. That covers all of them without N x N
# heartbeats.
_MAX_VOUCHED = 32
_FORMING_SECS = 10


class Decision(enum.Enum):
    GRANT = enum.auto()
    # It lacks this group, or has one that is gone. The next may well be right.
    ASK_AGAIN = enum.auto()
    # It is behind the run, or could fork it. That takes time to change.
    WITHHOLD = enum.auto()


class Rules:
    """`alias` is the name that all of a launch's attempts go by at the lighthouse.

    A restarted attempt then takes its predecessor's place, so the survivors need not wait for the
    dead one's heartbeat to expire. Without one, the manager's own id is passed on.
    """

    def __init__(
        self, tag: Tag, alias: str | None, watcher: RoundWatcher, min_replicas: int
    ) -> None:
        self.tag = tag
        self._alias, self._watcher, self._min_replicas = alias, watcher, min_replicas
        self._facts = Facts()
        self.has_asked = False
        self._asking_for: int | None = None
        self._offered: int | None = None
        self._last: Quorum | None = None
        # The latest quorum that was not behind the run, whether or not it was granted.
        self._furthest: Quorum | None = None
        # False once the last quorum's process group is known to be unusable.
        self._intact = False
        self._gone: set[int] = set()
        # The group was left behind, and has not asked for a quorum since.
        self._is_away = False
        self._forming_until = 0.0
        # The members of a heal meet in the reconfigure, so a repair needs one too.
        self._suspects_when_granted: dict[int, int] = {}
        self.granted_at = 0.0
        # While its own workers are being stopped, this counts in place of the runner's word.
        self.paused: bool | None = None

    @property
    def name(self) -> str:
        """At the lighthouse."""
        return self._alias or self.tag.replica_id

    @property
    def asking(self) -> bool:
        return self._asking_for is not None

    @property
    def is_held(self) -> bool:
        """Nobody gets a quorum while the step to go on from is chosen, or the state is saved."""
        is_paused = self._facts.paused if self.paused is None else self.paused
        ceiling = self._facts.ceiling
        is_at_the_ceiling = ceiling is not None and (self._asking_for or 0) >= ceiling
        return is_paused or is_at_the_ceiling or self._facts.floor == HOLD

    @property
    def passes_heartbeats(self) -> bool:
        """The lighthouse waits for all who heartbeat, so a slow starter would block the others."""
        return self.has_asked and not self._is_away

    @property
    def needs_a_new_id(self) -> bool:
        """A manager reconfigures only for a new id, and the members' names may be the same."""
        is_broken = not self._intact and bool(self._alias or self._last)
        return is_broken or not self._facts.suspects.items() <= self._suspects_when_granted.items()

    def learn(self, facts: Facts, now: float) -> None:
        self._facts = facts
        self._note_who_is_gone()
        if self._last and self._last.quorum_id <= facts.left_behind.get(self.tag.group, -1):
            self._is_away = not self.asking
        self._offer_if_behind()
        # A lighthouse that dies as it announces a new quorum may not have told every member, and
        # the others would wait for those to connect.
        if facts.lighthouse is None and now < self._forming_until:
            self.give_up_last_quorum()

    def begin_asking(self, step: int) -> None:
        self._asking_for = step
        self._watcher.asked(step)
        self._offer_if_behind()
        self.has_asked, self._is_away = True, False

    def end_asking(self) -> None:
        self._asking_for = None

    def member_data(self) -> str:
        """What this relay tells the others, through the lighthouse."""
        last = self._last
        self.tag.peers = to_ranges(last.groups - self._gone) if last else self._facts.members
        # The runner may not have heard of a step that a member has.
        seen = self._furthest.best_live_step(self._facts) if self._furthest else 0
        self.tag.floor = max(self._facts.floor, seen)
        self.tag.suspects = self._facts.suspects
        return self.tag.model_dump_json()

    def decide(self, quorum: Quorum, now: float) -> Decision:
        if self.tag.replica_id not in quorum.steps:
            return Decision.ASK_AGAIN
        if quorum.strangers:
            self._watcher.met_strangers()
        # The lighthouse has counted the strangers.
        is_too_small = quorum.strangers and len(quorum.steps) < self._min_replicas
        could_fork = quorum.could_fork()
        if self._last and not could_fork:  # even if it is withheld, it cannot train without us
            self.tag.seen_through = quorum.quorum_id
        is_behind = quorum.best_step < max(quorum.floor, self._facts.floor)
        if not is_behind:
            self._furthest = quorum
        if quorum.gone(self._facts):
            return Decision.ASK_AGAIN
        if could_fork or is_behind or is_too_small or self.is_held:
            return Decision.WITHHOLD
        self._grant(quorum, now)
        return Decision.GRANT

    def give_up_last_quorum(self) -> None:
        if self._last and self._intact:
            self._intact = False
            self._watcher.broken(GiveUpQuorum(self._last.quorum_id))

    def neighbours(self) -> list[str]:
        """The members for which this relay heartbeats at a new lighthouse."""
        if self._last is None:
            return []
        gone = {t.replica_id for t in self._last.tags if t.group in self._gone}
        names = [name for name, own_id in self._last.names.items() if own_id not in gone]
        start = names.index(self.name) if self.name in names else 0
        return (names[start:] + names[:start])[:_MAX_VOUCHED]

    def _grant(self, quorum: Quorum, now: float) -> None:
        self.granted_at, self._suspects_when_granted = now, self.tag.suspects
        self.tag.seen_through = quorum.quorum_id
        self.tag.finished_without = self._strays(quorum)
        is_new = self._last is None or self._last.quorum_id != quorum.quorum_id
        self._forming_until = now + _FORMING_SECS if is_new else 0.0
        self._last, self._intact, self._offered, self._gone = quorum, True, None, set()
        if quorum.steps[self.tag.replica_id] < quorum.best_step:
            self.tag.healed_to = quorum.best_step
        self._watcher.granted(quorum, self.tag.replica_id)

    def _strays(self, quorum: Quorum) -> tuple[int, list[int]] | None:
        """A step that failed here may have succeeded in a group that is not there to redo it."""
        last, best = self._last, quorum.best_step
        step, gone = self.tag.finished_without or (-1, [])
        if last and last.best_step == best:
            began = last.groups.union(gone if step == best + 1 else [])
            if absent := began - quorum.groups:
                return best + 1, sorted(absent)
        return (step, gone) if step == best else None

    def _offer_if_behind(self) -> None:
        step = self._asking_for
        if step is None or step == self._offered:
            return
        if step < self._facts.floor or not self.has_asked:
            self._offered = step
            self._watcher.offered(step)

    def _note_who_is_gone(self) -> None:
        """The first news lets the survivors finish their step. Later news makes them drop it."""
        last, group = self._last, self.tag.group
        if last is None or (gone := self._gone | last.gone(self._facts)) == self._gone:
            return
        regroup = last.regroup(group, gone, self._min_replicas) if self._intact else None
        if regroup:
            self.tag.finished_without = (regroup.step + 1, regroup.gone)
        if group in gone:  # the others will not wait for it
            self.tag.seen_through = 0
        self._gone, self._intact = gone, False
        self._watcher.broken(GiveUpQuorum(last.quorum_id, regroup, left_out=group in gone))
