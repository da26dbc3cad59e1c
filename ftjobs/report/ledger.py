"""Sorts events by the attempt, launch and fault that they are about.

Nothing is judged here, because what explains a failure can arrive long after it.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

from ftjobs.model import events as ev
from ftjobs.model.causes import CAUSES, Cause, Reason
from ftjobs.model.lifecycle import Lifecycle, Phase


@dataclass
class Fault:
    injected: ev.FaultInjected
    delivered: bool = False
    missed: str | None = None
    # When it was over without a restart or, for the runner, when the next one started.
    survived_at: float | None = None


@dataclass
class Launch:
    retired_for: Cause | None = None
    ended: ev.JobEnded | None = None
    last_life: Life | None = None
    # By node.
    hosts: dict[int, str] = field(default_factory=dict)
    workers_per_node: int = 1
    # By node: why it was dropped, and the spare that stands in for it.
    dropped_for: dict[int, Cause] = field(default_factory=dict)
    stand_ins: dict[int, int] = field(default_factory=dict)

    def host_of(self, rank: int | None = None, node: int | None = None) -> str | None:
        if rank is not None:
            node = rank // self.workers_per_node
        if node is None and len(set(self.hosts.values())) == 1:
            node = min(self.hosts)
        return None if node is None else self.hosts.get(node)


@dataclass
class Lag:
    left: ev.LeftBehind
    back_at: float | None = None


@dataclass
class Slowdown:
    seen: ev.Straggling
    start: float
    end: float | None = None


@dataclass
class Life(Lifecycle):
    """One attempt. Without `started_at`, it is a wait for an attempt that never started."""

    launch: Launch = field(default_factory=Launch)
    started_at: float | None = None
    ready_at: float | None = None
    observed_at: float | None = None
    failure: ev.WorkerFailed | None = None
    exit_log: str = ""
    steps_lost: int = 0
    faults: list[Fault] = field(default_factory=list)
    heals: list[ev.HealStarted | ev.StateHeld] = field(default_factory=list)
    lags: list[Lag] = field(default_factory=list)
    # The node that failed first.
    node: int | None = None
    # For a wait, the host that was given up.
    host: str | None = None
    poisonings: list[ev.BadGradients] = field(default_factory=list)
    differences: list[ev.StateDiffered] = field(default_factory=list)
    spikes: list[ev.GradientSpiked] = field(default_factory=list)
    slowdowns: list[Slowdown] = field(default_factory=list)

    @property
    def held_at(self) -> float | None:
        return self.reached.get(Phase.TRAINING)

    def observe(self, at: float, node: int | None = None) -> None:
        self.node = node if self.node is None else self.node
        self.observed_at = at if self.observed_at is None else min(self.observed_at, at)


class Ledger:
    def __init__(self) -> None:
        self.lives: defaultdict[int, list[Life]] = defaultdict(list)
        self.faults: dict[int, Fault] = {}
        self.ending: ev.RunEnding | None = None
        self.left_early: list[ev.LeftEarly] = []
        self.not_finite: list[tuple[ev.StateNotFinite, Life]] = []
        self.differences: list[ev.StateDiffered] = []
        self.failure: ev.ModelFailed | None = None
        # The group that saves the model.
        self.leader = 0
        # When each group's script ended, unless that turned out to be early.
        self._finished_at: dict[int, float] = {}
        # Hosts that at some time ran every one of several groups.
        self.shared_hosts: set[str] = set()
        # Health checks that failed and were believed, and hosts that were avoided for no fault of
        # the punisher's.
        self.failed_checks: list[ev.NodeChecked] = []
        self.avoided: list[ev.LaunchRetired | ev.NodeDropped] = []
        self._attempts: dict[tuple[int, int], Life] = {}
        self._launches: defaultdict[tuple[int, int], Launch] = defaultdict(Launch)
        # A swap makes a new Launch here, so that earlier attempts keep their hosts. This is the
        # last that had a node in each job.
        self._launch_in_job: dict[tuple[int, int], Launch] = {}
        self._running: dict[int, Life] = {}
        self._faults_between_attempts: dict[int, list[Fault]] = {}
        self._runner_faults: list[Fault] = []
        self._last_holder_stopped: Life | None = None

    def add(self, event: ev.Event) -> None:
        match event:
            case ev.AttemptStarted():
                self._start(event)
            case ev.LeadChanged(leads=True):
                self.leader = event.group
            case ev.AttemptEvent():
                if life := self._attempts.get((event.group, event.attempt)):
                    self._add_to_attempt(life, event)
            case ev.StateDiffered():
                self.differences.append(event)
                for lives in filter(None, map(self.lives.get, event.suspects)):
                    lives[-1].differences.append(event)
            case ev.ModelFailed():
                self.failure = self.failure or event
            case ev.SpareTaken():
                self._swap(event)
            case ev.NodeChecked() if event.problem:
                self.failed_checks.append(event)
            case ev.CheckOverruled():
                key = (event.group, event.launch, event.check)
                checks = self.failed_checks
                self.failed_checks = [c for c in checks if (c.group, c.launch, c.check) != key]
            case ev.LaunchEvent():
                self._add_to_launch(self._launches[event.group, event.launch], event)
            case ev.FaultInjected():
                self._inject(event)
            case ev.FaultDelivered() if event.fault in self.faults:
                self.faults[event.fault].delivered = True
            case ev.FaultMissed() if event.fault in self.faults:
                self.faults[event.fault].missed = event.reason
            case ev.FaultSurvived() if event.fault in self.faults:
                self.faults[event.fault].survived_at = event.at
            case ev.RunnerStarted():
                while self._runner_faults:
                    self._runner_faults.pop().survived_at = event.at
            case ev.GroupAbandoned():
                self._end_wait(event.group, Reason("abandoned", event.reason, event.at))
            case ev.LeftEarly():
                self.left_early.append(event)
                self._finished_at.pop(event.group, None)
            case ev.Scaled():
                # A group between two launches has nothing to stop, so no other event says this.
                for group, lives in self.lives.items():
                    stop = lives[-1].stop
                    if group >= event.replica_count and stop and not CAUSES[stop.cause].final:
                        self._end_wait(group, Reason("scaled-down", "", event.at))
            case ev.RunEnding():
                self.ending = self.ending or event

    @property
    def over_at(self) -> float | None:
        """When the run began to end. Later failures are no incidents."""
        return min([self.ending.at, *self._finished_at.values()]) if self.ending else None

    def roll_back(self, steps_lost: int) -> None:
        self.not_finite.clear()  # that state is gone, and the new one is checked afresh
        if self._last_holder_stopped:
            self._last_holder_stopped.steps_lost += steps_lost

    def last_heal(self, group: int, before: float) -> float | None:
        heals = (each for life in self.lives.get(group, ()) for each in life.heals)
        times = [each.at for each in heals if isinstance(each, ev.HealStarted) and each.at < before]
        return max(times, default=None)

    def has_healed(self, group: int) -> bool:
        """Whether its latest attempt has."""
        heals = self.lives[group][-1].heals if self.lives.get(group) else []
        return any(isinstance(each, ev.HealStarted) for each in heals)

    def left_behind(self) -> list[ev.LeftBehind]:
        return [lag.left for life in self.all_lives() for lag in life.lags]

    def all_lives(self) -> list[Life]:
        return [life for lives in self.lives.values() for life in lives]

    def close(self) -> None:
        for group in list(self._faults_between_attempts):
            self._end_wait(group, None)

    def _start(self, event: ev.AttemptStarted) -> None:
        launch = self._launches[event.group, event.launch]
        life = launch.last_life = Life(launch, started_at=event.at)
        lives = self.lives[event.group]
        hit = lives[-1] if lives else life
        hit.faults += self._faults_between_attempts.pop(event.group, [])
        lives.append(life)
        self._attempts[event.group, event.attempt] = self._running[event.group] = life

    def _add_to_attempt(self, life: Life, event: ev.AttemptEvent) -> None:
        is_first_commit, was_running = life.held_at is None, life.running
        life.follow(event)
        match event:
            case ev.ServiceReady() if life.ready_at is None:
                life.ready_at = event.at
            case ev.HealStarted():
                life.heals.append(event)
            case ev.LeftBehind():
                life.lags.append(Lag(event))
            case ev.BadGradients(scale=None):
                life.poisonings.append(event)
            case ev.GradientSpiked():
                life.spikes.append(event)
            case ev.StateNotFinite():
                self.not_finite.append((event, life))
            case ev.Straggling() | ev.StragglingEnded():
                _note_pace(life, event)
            case ev.StateHeld():
                life.heals.append(event)
                for lag in life.lags:
                    lag.back_at = lag.back_at or event.at
                if is_first_commit:
                    self._note_shared_hosts(set(life.launch.hosts.values()))
            case ev.HangDetected():
                life.observe(event.at)
            case ev.WorkerFailed():
                life.observe(event.at, event.node)
                life.failure = life.failure or event
            case ev.WorkersExited():
                life.exit_log = life.exit_log or event.log_tail
            case ev.AttemptStopping() if was_running:
                if self._running.get(event.group) is life:
                    del self._running[event.group]
                if event.cause == "completed":
                    self._finished_at[event.group] = event.at
                by_choice = CAUSES[event.cause].final or event.cause == "rollback"
                if life.held_at is not None and not by_choice:
                    self._last_holder_stopped = life

    def _note_shared_hosts(self, hosts: set[str]) -> None:
        groups = [life for group, life in self._running.items() if group != ev.LIGHTHOUSE]
        if len(groups) > 1:
            self.shared_hosts |= hosts.intersection(*(g.launch.hosts.values() for g in groups))

    def _add_to_launch(self, launch: Launch, event: ev.LaunchEvent) -> None:
        if isinstance(event, ev.AgentConnected):
            launch.hosts[event.node], launch.workers_per_node = event.host, max(1, event.workers)
        if isinstance(event, ev.JobEnded):
            launch = self._launch_in_job.get((event.group, event.launch), launch)
            launch.ended = launch.ended or event
        if isinstance(event, ev.JobEnded | ev.AgentLeaving | ev.AgentLost):
            if launch.last_life and launch.last_life.stop is None:
                launch.last_life.observe(event.at, getattr(event, "node", None))
        elif isinstance(event, ev.LaunchRetired | ev.NodeDropped) and launch.retired_for is None:
            self._give_up(launch, event)

    def _give_up(self, launch: Launch, event: ev.LaunchRetired | ev.NodeDropped) -> None:
        faults = launch.last_life.faults if launch.last_life else []
        if event.avoid_host and all(fault.missed or fault.survived_at for fault in faults):
            self.avoided.append(event)
        if isinstance(event, ev.NodeDropped):
            launch.dropped_for[event.node] = event.cause
        else:
            launch.retired_for = event.cause
        # Giving up a launch in which an attempt just failed is part of that same failure.
        is_news = (
            launch.last_life is None
            or CAUSES[event.cause].final
            or event.cause == "unfit"
            or event.group in self._faults_between_attempts
        )
        if is_news and event.group not in self._running and event.group != ev.SPARES:
            life = self._end_wait(event.group, Reason(event.cause, event.detail, event.at))
            life.launch, launch.last_life, life.host = launch, life, event.avoid_host

    def _swap(self, event: ev.SpareTaken) -> None:
        key = (event.group, event.launch)
        before = self._launches[key]
        before.retired_for = before.retired_for or before.dropped_for.get(event.node)
        after = self._launches[key] = replace(before, retired_for=None, ended=None, last_life=None)
        after.hosts = {node: host for node, host in before.hosts.items() if node != event.node}
        after.hosts |= {event.node: event.host} if event.host else {}
        after.stand_ins = before.stand_ins | {event.node: event.spare}
        self._launch_in_job |= {(ev.SPARES, spare): after for spare in after.stand_ins.values()}
        has_own_node = after.hosts.keys() - after.stand_ins.keys()
        self._launch_in_job[key] = after if has_own_node else self._launch_in_job.get(key, before)

    def _inject(self, event: ev.FaultInjected) -> None:
        fault = self.faults[event.fault] = Fault(event)
        if event.group is None:
            self._runner_faults.append(fault)
            return
        life = self._running.get(event.group)
        if event.attempt is not None:
            life = self._attempts.get((event.group, event.attempt), life)
        if life:
            life.faults.append(fault)
        else:
            self._faults_between_attempts.setdefault(event.group, []).append(fault)

    def _end_wait(self, group: int, stop: Reason | None) -> Life:
        faults = self._faults_between_attempts.pop(group, [])
        life = Life(stop=stop, reached={Phase.ENDED: stop.at} if stop else {}, faults=faults)
        self.lives[group].append(life)
        return life


def _note_pace(life: Life, event: ev.Straggling | ev.StragglingEnded) -> None:
    start = event.at - getattr(event, "since_secs", 0)
    if last := next(reversed(life.slowdowns), None):
        last.end = last.end or max(last.start, start)
        start = max(start, last.end)
    if isinstance(event, ev.Straggling):
        life.slowdowns.append(Slowdown(event, start))
