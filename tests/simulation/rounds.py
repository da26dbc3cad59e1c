"""One round of a quorum: its allreduces, and what each rank is left with when the round breaks.

A result stands for the set of groups that it averages over. The relay's orders and the rule for
which results are kept are the real ones.
"""

import asyncio
import itertools
from dataclasses import dataclass, field

from ftjobs.worker.step import kept_results
from ftjobs.worker.step.kept_results import Answer

ALLREDUCES = 2
_TIMEOUT_SECS = 30
_NEWS_SECS = 3
_ROLL_CALL_SECS = 5
_LOOK_SECS = 0.5


class Exchange:
    """Allreduces among some teams. All must be there at once, and reach each other."""

    def __init__(self, world, teams):
        self._world, self.teams = world, teams
        self._arrived, self.left = set(), set()
        self._done = asyncio.Future()

    async def succeeds(self, team, on_success):
        self._arrived.add(team)
        connects, deadline = self._world.network.connects, self._world.loop.now + _TIMEOUT_SECS
        while not self._done.done():
            processes = [process for each in self.teams for process in each.processes]
            closed = any(
                connects(team.hosts[0], process.host) and (not process.alive or each in self.left)
                for each in self.teams
                for process in each.processes
            )
            if closed or team in self.left or self._world.loop.now > deadline:
                self.left.add(team)
                return False
            if (
                len(self._arrived - self.left) == len(self.teams)
                and all(process.responsive for process in processes)
                and all(connects(a.host, b.host) for a, b in itertools.combinations(processes, 2))
            ):
                on_success()
                self._done.set_result(None)
            else:
                await asyncio.wait([self._done], timeout=_LOOK_SECS)
        return True

    @property
    def is_done(self):
        return self._done.done()


@dataclass
class _RollCall:
    exchange: Exchange
    gone: list
    # By team and node.
    present: set = field(default_factory=set)
    # How many results are kept, or None if the step is dropped.
    verdict: asyncio.Future = field(default_factory=asyncio.Future)

    def propose(self, kept):
        if not self.verdict.done():
            self.verdict.set_result(kept)


class Round:
    def __init__(self, world, quorum_id, steps):
        """`steps` has each member's, as its relay shows it."""
        self._world, self.quorum_id, self.step = world, quorum_id, max(steps.values()) + 1
        self.sources = [team for team, step in steps.items() if step == self.step - 1]
        self.weights = [team.weights for team in self.sources]
        self._exchange = Exchange(world, list(steps))
        self._ranks = range(world.site.nodes * world.site.ranks_per_node)
        self.begun, self._over, self._vetoed = set(), set(), set()
        # Once the round is broken: by team, how far each of its ranks had come.
        self._progress = None
        self._roll_calls, self._answered = {}, {}
        # The groups that it was finished without, and what each rank of each team has committed.
        self.finished_without, self.averaged = [], {}

    def hear(self, team, node, order):
        """One node of the team gets an order of its relay's."""
        if order.quorum_id != self.quorum_id or self._exchange.is_done:
            return
        self._break(team)
        if order.left_out:
            self._vetoed.add(team)
        if order.regroup:
            self._answer(team, node, order.regroup)
        elif team in self._answered:  # a second member is gone
            self._answered[team].exchange.left.add(team)

    async def commits(self, team):
        """Call it once the team has computed."""
        try:
            whole = [self._groups_in(self._exchange)] * ALLREDUCES
            everyone = {each: [whole for _ in self._ranks] for each in self._exchange.teams}
            if await self._exchange.succeeds(team, lambda: self._commit(everyone)):
                return True
            self._break(team)
            has_all = all(rank.results == ALLREDUCES for rank in self._progress[team])
            deadline = self._world.loop.now + _NEWS_SECS
            while not (has_all or team.has_given_up(self.quorum_id)):
                if self._world.loop.now > deadline:
                    return False
                await asyncio.sleep(_LOOK_SECS)
            if (call := self._answered.get(team)) and (kept := await call.verdict) is not None:
                return await self._finish(team, call, kept)
            if has_all and team.alive and team not in self._vetoed:
                self._commit({team: everyone[team]}, alone=True)
            return team in self.averaged
        finally:
            self._over.add(team)

    def _break(self, team):
        """Same-numbered ranks share a ring, so only they are at most one allreduce apart."""
        self._exchange.left.add(team)
        if self._progress is not None:
            return
        teams, draw = self._exchange.teams, self._world.training.random
        most = 0 if set(teams) - self.begun else ALLREDUCES - any(each.hung for each in teams)
        self._progress = {each: [] for each in teams}
        for _ in self._ranks:
            furthest = draw.randint(0, most)
            for each in teams:
                results = max(0, furthest - draw.randint(0, 1))
                answer = Answer(results, draw.randint(0, results), each in self.sources, False)
                self._progress[each].append(answer)

    def _answer(self, team, node, regroup):
        key = tuple(regroup.gone)
        if key not in self._roll_calls:
            teams = [each for each in self._exchange.teams if each.group not in regroup.gone]
            self._roll_calls[key] = call = _RollCall(Exchange(self._world, teams), regroup.gone)
            self._world.loop.later(_ROLL_CALL_SECS, call.propose, None)
        call, store = self._roll_calls[key], self._world.training.teams[regroup.store]
        if not (store.alive and self._world.network.connects(team.hosts[node], store.hosts[0])):
            return
        if team in self._over or regroup.step != self.step - 1:
            call.propose(None)
            return
        self._answered[team] = call
        call.present.add((team, node))
        teams = call.exchange.teams
        if len(call.present) == regroup.size * self._world.site.nodes:
            by_rank = [[self._progress[each][rank] for each in teams] for rank in self._ranks]
            has_a_source = self._groups_in(call.exchange)
            call.propose(kept_results.results_to_keep(by_rank) if has_a_source else None)

    async def _finish(self, team, call, kept):
        before, after = self._groups_in(self._exchange), self._groups_in(call.exchange)
        teams = call.exchange.teams

        def results_of(each, rank):
            """A result can only come from a same-numbered rank, and one that was taken stays."""
            offered = max(self._progress[peer][rank].results for peer in teams)
            count = max(min(kept, offered), self._progress[each][rank].delivered)
            return [before] * count + [after] * (ALLREDUCES - count)

        self.finished_without = call.gone
        results = {each: [results_of(each, rank) for rank in self._ranks] for each in teams}
        if await call.exchange.succeeds(team, lambda: self._commit(results)):
            return True
        # It may have got its last result just before the survivors' own group broke.
        all_went_on = not any(each.hung or each in self._vetoed for each in teams)
        if all_went_on and team.alive and self._world.training.random.random() < 0.2:
            self._commit({team: results[team]}, alone=True)
        return team in self.averaged

    def _groups_in(self, exchange):
        return tuple(team.group for team in exchange.teams if team in self.sources)

    def _commit(self, averaged, alone=False):
        self.averaged |= averaged
        self._world.training.commit(self, list(averaged), alone)
