"""The real policy on a virtual clock, in a world that fails at random."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from ftjobs.control.attempts import Attempt
from ftjobs.control.journal import Journal
from ftjobs.control.state import RunState
from ftjobs.model import events as ev
from ftjobs.model.config import Recovery

# The policy's short timers start with an event and are over within this long.
_SHORT_TIMERS_SECS = 70
_TICK_SECS, _SLOW_TICK_SECS = 1.0, 60.0


@dataclass(frozen=True)
class FailureCost:
    """Seconds: the survivors' stall, then the phases of the failed group's recovery."""

    stall: float = 0
    detect: float = 0
    teardown: float = 0
    schedule: float = 0
    start: float = 0
    join: float = 0
    heal: float = 0

    def with_longer_steps(self, extra_secs: float, finishes_steps: bool) -> FailureCost:
        """The failed group waits for the next step, and heals during that one.

        If the survivors finish their step, half of it is left on average. Otherwise they lose it.
        """
        return replace(
            self,
            stall=max(0, self.stall + (0 if finishes_steps else extra_secs)),
            join=max(0, self.join + (extra_secs / 2 if finishes_steps else extra_secs)),
            heal=max(0, self.heal + extra_secs),
        )


@dataclass(frozen=True)
class Cluster:
    """With one, each failure takes a node away. Without, it is a crash, and the job stays."""

    # How long a group's job is queued, and how long a job of one node is.
    queue_secs: float
    spare_queue_secs: float
    nodes: int = 1
    spare_nodes: int = 0


@dataclass(frozen=True)
class Scenario:
    replica_count: int
    min_replicas: int
    step_secs: float
    mtbf_secs: float
    duration_secs: float
    checkpoint_interval_secs: float
    # Each failure draws one of these.
    costs: Sequence[FailureCost]
    seed: int = 0
    finishes_steps: bool = False
    cluster: Cluster | None = None


@dataclass(frozen=True)
class Outcome:
    goodput: float
    failures: int
    rollbacks: int
    # The mean, from a failure until its group has all its nodes again.
    node_wait_secs: float


def simulate(scenario: Scenario) -> Outcome:
    return _World(scenario).run()


def restart_goodput(
    mtbf_secs: float, interval_secs: float, checkpoint_secs: float, restart_secs: float
) -> float:
    """The goodput of a job that stops at every failure and restarts from its last checkpoint.

    Exact for exponential failures, which can strike a checkpoint or a restart too.
    """
    segment = (interval_secs + checkpoint_secs) / mtbf_secs
    survives = math.exp(-restart_secs / mtbf_secs - segment)
    return interval_secs / mtbf_secs * survives / -math.expm1(-segment)


class _World:
    """Answers the policy's decisions as a scheduler and agents would, after the given delays."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._rng = random.Random(scenario.seed)
        self._now = 1.0  # an event at 0 would count as unstamped
        self._agenda: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._cluster = scenario.cluster or Cluster(0, 0)
        plan = ev.RunCreated(
            run_id="simulation",
            name="simulation",
            scheduler="none",
            replica_count=scenario.replica_count,
            min_replicas=scenario.min_replicas,
            nodes=self._cluster.nodes,
            spare_nodes=self._cluster.spare_nodes,
            external_lighthouse="none",
            # The failures are the hardware's, so no group is ever given up.
            recovery=Recovery(allow_restart_from_zero=True, max_restarts_without_progress=10**9),
        )
        self._state = RunState.new(plan)
        self._journal = Journal(self._state, self._respond, lambda: self._now)
        self._costs: dict[int, FailureCost] = {}
        # The groups that train, that wait for a quorum, and that heal in one.
        self._training: set[int] = set()
        self._waiting: set[int] = set()
        self._healing: set[int] = set()
        self._stalled_until = 0.0
        self._progress_secs = 0.0
        # Progress so far and the group-seconds that went into it, at each change.
        self._ledger = [(0.0, 0.0)]
        self._failures = 0
        self._changed_at = self._now
        # Since when each group has lacked a node, and how long each such wait took.
        self._short_since: dict[int, float] = {}
        self._node_waits: list[float] = []

    def run(self) -> Outcome:
        end = self._now + self._scenario.duration_secs
        self._later(self._rng.expovariate(1 / self._scenario.mtbf_secs), self._fail)
        self._later(0, lambda: None)
        while self._now < end:
            waits = self._state.rolling_back or any(g.setback for g in self._state.groups.values())
            is_recent = self._now - self._changed_at < _SHORT_TIMERS_SECS
            tick_at = self._now + (_TICK_SECS if is_recent else _SLOW_TICK_SECS)
            self._advance(min(self._agenda[0][0], end, tick_at if waits else end))
            while self._agenda[0][0] <= self._now:
                heapq.heappop(self._agenda)[2]()
            self._journal.decide()
            self._form_quorum()
        capacity = self._scenario.replica_count * self._scenario.duration_secs
        goodput, node_wait_secs = self._ledger[-1][1] / capacity, fmean(self._node_waits or [0])
        return Outcome(goodput, self._failures, self._state.rollbacks, node_wait_secs)

    def _later(self, secs: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._agenda, (self._now + secs, next(self._order), action))

    def _report_later(self, secs: float, event: ev.Event) -> None:
        self._later(secs, lambda: self._journal.record(event))

    def _advance(self, until: float) -> None:
        secs = until - max(self._now, self._stalled_until)
        self._now = until
        if secs <= 0 or len(self._training) < self._scenario.min_replicas:
            return
        self._progress_secs += secs
        self._ledger.append((self._progress_secs, self._ledger[-1][1] + secs * len(self._training)))
        step = self._step(self._progress_secs)
        if step > self._state.step:
            self._journal.record(ev.StepCommitted(step=step, quorum_id=0, contributors=0))

    def _step(self, progress_secs: float) -> int:
        return 1 + int(progress_secs / self._scenario.step_secs)

    def _checkpointed_secs(self) -> float:
        interval = self._scenario.checkpoint_interval_secs
        return self._progress_secs // interval * interval

    def _fail(self) -> None:
        self._later(self._rng.expovariate(1 / self._scenario.mtbf_secs), self._fail)
        group = self._rng.randrange(self._scenario.replica_count)
        attempt = self._state.groups[group].attempt
        self._failures += 1
        if group not in self._training | self._waiting | self._healing or attempt is None:
            return  # it is down already
        cost = self._costs[group] = self._rng.choice(self._scenario.costs)
        if group not in self._waiting:
            self._stalled_until = max(self._stalled_until, self._now + cost.stall)
        if self._scenario.finishes_steps and group in self._training:
            # No stall stands for the work that the failed group had done on this step.
            wasted = self._progress_secs % self._scenario.step_secs
            self._ledger.append((self._progress_secs, self._ledger[-1][1] - wasted))
        self._leave(group)
        failure: ev.Event = ev.WorkerFailed(**attempt.whose, node=0, detail="")
        if self._scenario.cluster:
            node, launch = self._rng.randrange(self._cluster.nodes), attempt.launch.number
            failure = ev.AgentLost(group=group, launch=launch, node=node, cause="node-lost")
            failure.never_heard = True  # no later job lands on it, so it need not be avoided
            self._short_since[group] = self._now + cost.detect + cost.teardown
        self._report_later(cost.detect, failure)

    def _leave(self, group: int) -> None:
        for groups in (self._training, self._waiting, self._healing):
            groups.discard(group)

    def _respond(self, event: ev.Event) -> None:
        cost = self._costs.get(getattr(event, "group", -1), FailureCost())
        if not isinstance(event, ev.StepCommitted):
            self._changed_at = self._now
        match event:
            case ev.LaunchRequested():
                is_spare, cluster = event.group == ev.SPARES, self._cluster
                secs = cluster.spare_queue_secs if is_spare else cluster.queue_secs
                self._report_later(0, ev.LaunchSubmitted(**_whose(event), job_id="1"))
                self._later(secs if self._failures else 0, lambda: self._start_job(event))
            case ev.SpareTaken():
                self._report_later(0, ev.AgentConnected(**_whose(event), node=event.node, host=""))
            case ev.LaunchRetired():
                self._report_later(0, ev.JobEnded(**_whose(event), cause=event.cause))
            case ev.AttemptStarted():
                if (since := self._short_since.pop(event.group, None)) is not None:
                    self._node_waits.append(max(0, self._now - since))
                attempt = self._state.groups[event.group].attempt
                self._later(cost.schedule + cost.start, lambda: self._ask(event.group, attempt))
            case ev.AttemptStopping():
                self._leave(event.group)
                for node in range(self._cluster.nodes):
                    exited = ev.WorkersExited(group=event.group, attempt=event.attempt, node=node)
                    self._report_later(cost.teardown, exited)
            case ev.RollbackStarted():
                self._lose_progress_since(self._checkpointed_secs())

    def _start_job(self, request: ev.LaunchRequested) -> None:
        launch = self._state.find_launch(request.group, request.launch)
        if launch and not launch.job.released:
            for node in range(self._state.nodes_of(request.group)):
                self._journal.record(ev.AgentConnected(**_whose(request), node=node, host=""))

    def _ask(self, group: int, attempt: Attempt | None) -> None:
        if attempt and attempt.running:
            self._waiting.add(group)
            step = self._step(self._checkpointed_secs()) if self._progress_secs else 0
            self._journal.record(ev.StepOffered(group=group, attempt=attempt.number, step=step))

    def _form_quorum(self) -> None:
        if self._state.rolling_back or not self._waiting:
            return
        attempts = {group: self._state.groups[group].attempt for group in self._waiting}
        one_holds = any(attempt and attempt.holds for attempt in attempts.values())
        if self._training or self._state.step == 0 or one_holds:
            for group, attempt in attempts.items():
                cost = self._costs.get(group, FailureCost())
                self._later(cost.join + cost.heal, functools.partial(self._healed, group, attempt))
            self._healing |= self._waiting
            self._waiting.clear()

    def _healed(self, group: int, attempt: Attempt | None) -> None:
        if not (attempt and attempt.running and group in self._healing):
            return
        self._healing.remove(group)
        if self._training or attempt.holds or self._state.step == 0:
            self._training.add(group)
            step = self._state.step
            self._journal.record(ev.StateHeld(group=group, attempt=attempt.number, step=step))
        else:
            self._waiting.add(group)  # its source died

    def _lose_progress_since(self, kept_secs: float) -> None:
        while len(self._ledger) > 1 and self._ledger[-1][0] > kept_secs:
            lost, (before_secs, before_work) = self._ledger.pop(), self._ledger[-1]
            if before_secs < kept_secs:
                share = (kept_secs - before_secs) / (lost[0] - before_secs)
                self._ledger.append((kept_secs, before_work + share * (lost[1] - before_work)))
        self._progress_secs = kept_secs


def _whose(event: ev.LaunchEvent) -> dict[str, Any]:
    return {"group": event.group, "launch": event.launch}
