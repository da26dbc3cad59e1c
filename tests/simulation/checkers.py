"""The invariants. Each is checked against what really happened, not what a runner believes."""

import collections

from ftjobs.model import events as ev
from ftjobs.model.causes import CAUSES
from ftjobs.model.job_names import job_name, launch_named
from tests.simulation.processes import current

# A runner may still act on a cut or a freeze this long after its end.
_AFTERMATH_SECS = 20
# A runner that could use the scheduler for this long has no excuse to lack a successor.
_SUCCESSOR_SECS = 90
_ON_PURPOSE = ("time-limit", "scaled-down", "run-ended", "abandoned", "rollback", "missed-the-end")


class Violation(AssertionError):
    pass


class Checkers:
    def __init__(self, world):
        self._world, self._loop = world, world.loop
        self.watching = True
        self.step, self.step_at, self.members = 0, 0.0, []
        # Until when a host's own trouble lasts.
        self.hurt_until = collections.defaultdict(lambda: -_AFTERMATH_SECS)
        # Until when the runner may be out of touch with the scheduler.
        self.no_submits_until = 0.0
        self.gave_up = False
        self._pair_cuts, self._vanished = [], set()
        self._newest_team = {}
        self._recorded_step = self._highest_step = 0
        self._rolled_back = False
        self._in_doubt = None
        self._newest_runner, self._runner = 0, None
        self._script_failures = collections.Counter()
        # The group that each agent has worked for, and the ranks that each team has been given.
        self._employers, self._ranks = {}, set()
        self._unfit_hosts = set()

    def require(self, condition, invariant, detail):
        if self.watching and not condition:
            self._loop.errors.append(Violation(f"{invariant}: {detail}"))

    # What the faults tell

    def hurt(self, host, secs):
        self.hurt_until[host] = max(self.hurt_until[host], self._loop.now + secs)

    def cut_between(self, one, other, secs):
        self._pair_cuts += [
            (one, other, self._loop.now + secs),
            (other, one, self._loop.now + secs),
        ]

    def script_failed(self, team):
        team.hurt = True
        self._script_failures[team.group] += 1
        for process in team.processes:
            self.hurt(process.host, 0)
        for job in team.jobs:
            job.script_failed = True

    def found_unfit(self, agent):
        self._unfit_hosts.add(agent.host)

    def job_vanishes(self, job):
        """If its node reboots quickly, that looks as if the script had brought its agent down."""
        launch = launch_named(self._world.run.run_id, job.name)
        if launch and job not in self._vanished:
            self._vanished.add(job)
            self._script_failures[self._group_in(job, launch[0])] += 1

    def job_fails_to_start(self, job):
        """With no training to show that jobs can work, the run's own setup may be at fault."""
        if not any(team.alive and not self._has_excuse(team) for team in self.members):
            self.job_vanishes(job)

    def failures_in_a_row(self, group):
        return self._script_failures[group]

    # What happens

    def worker_started(self, team, process, rank):
        agent = process.agent
        self.require(
            self._employers.setdefault(agent, team.group) == team.group,
            "no node serves two groups",
            f"the agent on {agent.host} works for group {team.group} too",
        )
        self.require(
            (team, rank) not in self._ranks,
            "a lost node cannot rejoin",
            f"attempt {team.attempt} of group {team.group} has two of rank {rank}",
        )
        self._ranks.add((team, rank))

    def averaged(self, round_):
        """Some of the round's members commit it."""
        results = {team: {tuple(rank) for rank in ranks} for team, ranks in round_.averaged.items()}
        # A group that the others finished without must heal, which the second check holds it to.
        kept = [sets for team, sets in results.items() if team.group not in round_.finished_without]
        self.require(
            len(set().union(*kept)) <= 1,
            "all who commit a step averaged over the same groups",
            f"step {round_.step}: {kept}",
        )
        self.require(
            len(set(round_.weights)) == 1,
            "groups that train together have the same weights",
            f"groups {[team.group for team in round_.sources]} begin step {round_.step}",
        )

    def committed(self, members, step, alone):
        # A step that a group commits alone can be finished or redone by the others.
        self._in_doubt = step if alone else self._in_doubt
        may_repeat = step == self._in_doubt
        if self.is_island(members):
            return  # StateCheckers says for how long it may train on
        for team in members:
            newest = self._newest_team.setdefault(team.group, team)
            self.require(
                team.born_at >= newest.born_at and sum(t.group == team.group for t in members) == 1,
                "one live attempt for each group",
                f"attempts {team.attempt} and {newest.attempt} of group {team.group} both train",
            )
            self._newest_team[team.group] = team
        for team in self._world.training.live_teams():
            self.require(
                team.step < step + may_repeat or not team.committed or team.written_off,
                "one copy of the model",
                f"group {team.group} has step {team.step}, and others commit step {step} anew",
            )
        if step + may_repeat <= self._recorded_step:
            self.require(
                self._rolled_back,
                "no step undone without a rollback",
                f"step {step} was committed after step {self._recorded_step}",
            )
            self._recorded_step = step - 1
        for team in members:
            # A team's first commit may never be heard of, nor any while it is out of touch.
            launch = getattr(self._runner.state.groups.get(team.group), "launch", None)
            if (
                step > self._highest_step
                and team.committed
                and launch
                and launch.slots[0].connected
            ):
                self._script_failures[team.group] = 0
        self._highest_step = max(self._highest_step, step)
        self._rolled_back = False
        self.step, self.step_at, self.members = step, self._loop.now, members

    def is_island(self, members):
        return all(team.written_off and self._has_excuse(team) for team in members)

    def runner_started(self, runner):
        """It cannot guard steps that never reached the disk, until an agent tells it of them."""
        self._runner = runner
        self._recorded_step = min(self._recorded_step, runner.state.step)
        # Nor can it know of progress that would have restored a group's budget.
        alive = {team.group for team in self._world.training.live_teams()}
        for number, group in runner.state.groups.items():
            has_died_since = bool(group.attempt and group.attempt.running and number not in alive)
            known = group.strikes + has_died_since
            self._script_failures[number] = max(self._script_failures[number], known)

    def recorded(self, event):
        """A runner has applied this event to its state."""
        if current().generation < self._newest_runner:
            return  # it is harmless unless the runner acts on it, and `runner_acts` sees that
        if isinstance(event, ev.LaunchRetired | ev.NodeDropped):
            self._excuse_unrecorded_swaps(event.group)
        match event:
            case ev.StepCommitted():
                self._recorded_step = min(max(self._recorded_step, event.step), self.step)
            case ev.RollbackEnded():
                self._rolled_back = True
                self._world.state_checkers.rolled_back()
            case ev.AgentLost():
                # If the history ends here, the next runner gives the node up, however late.
                if job := self._world.job_of(event.group, event.launch):
                    job.hurt |= any(map(self._is_hurt, job.hosts[event.node :][:1]))
                    # No attempt is named if the history lost its start.
                    for team in self._world.training.live_teams():
                        team.written_off |= bool(event.never_heard and job in team.jobs)
            case ev.AttemptStopping():
                self._check_stop(event)
            case ev.LeftBehind():
                team = self._world.team(event.group)
                self.require(
                    not team or team.attempt != event.attempt or self._has_excuse(team),
                    "no healthy group left behind",
                    f"{ev.group_label(event.group)}: {event.detail}",
                )
            case ev.LaunchRetired(cause="scaled-down"):
                # No attempt is named if the history lost its start.
                job = self._world.job_of(event.group, event.launch)
                for team in self._world.training.live_teams():
                    team.hurt |= team.group == event.group and job in team.jobs
            case ev.LaunchRetired(cause="unfit") | ev.NodeDropped(cause="unfit") if (
                event.avoid_host
            ):
                host = event.avoid_host
                self.require(host in self._unfit_hosts, "no healthy node avoided", host)
            case ev.LaunchRetired(avoid_host=str(host)) | ev.NodeDropped(avoid_host=str(host)):
                jobs = [self._world.job_of(event.group, event.launch), *self._spares_on(host)]
                self.require(
                    self._is_hurt(host) or any(j and (j.hurt or j.script_failed) for j in jobs),
                    "no healthy node avoided",
                    f"{host}, because {event.detail}",
                )
            case ev.GroupAbandoned():
                allowed = self._world.config.recovery.max_restarts_without_progress
                self.gave_up = True
                self.require(
                    self._script_failures[event.group] > allowed,
                    "no healthy group given up",
                    f"{ev.group_label(event.group)}: {event.reason}",
                )
            case ev.RunEnding():
                wanted = self._world.stopping or self.gave_up or self._world.training.last_step
                if event.outcome == "succeeded":
                    self._world.state_checkers.succeeded()
                self.require(wanted, "no healthy run ended", event.message)

    def process_ended(self, team):
        self.require(
            self._has_excuse(team) or self._world.stopping or team.has_ended,
            "no healthy group stopped",
            f"attempt {team.attempt} of {ev.group_label(team.group)} was killed",
        )
        team.hurt = True

    def runner_acts(self, job=None):
        """The current process writes to the history, or gives the scheduler an order."""
        if generation := getattr(current(), "generation", 0):
            self.require(
                generation >= self._newest_runner,
                "one deciding runner",
                f"runner {generation} acts after runner {self._newest_runner}",
            )
            self._newest_runner = max(self._newest_runner, generation)
        self.require(
            job is None or job is not self._world.strangers_job,
            "no job that is not ours touched",
            "the stranger's job was cancelled",
        )

    def no_runner_is_left(self, job):
        """`job` was the last runner's. Only a fault may end it before it can queue another."""
        able_secs = job.last_alive_at - max(job.started_at, self.no_submits_until)
        self.require(
            # A full disk can keep the record of a run's end from its user.
            (self._runner and self._runner.state.ended)
            or (job.hurt and able_secs < _SUCCESSOR_SECS),
            "always a runner or one queued",
            f"job {job.job_id} was the last",
        )

    def _check_stop(self, event):
        for team in self._world.training.live_teams():
            if (team.group, team.attempt) != (event.group, event.attempt):
                continue
            holds_state = team.committed and team.step == self.step
            on_purpose = event.cause in _ON_PURPOSE and not (
                event.cause == "rollback" and holds_state and not self._has_excuse(team)
            )
            on_purpose |= event.group == ev.LIGHTHOUSE and event.cause == "requeued"  # a guest
            # A group that cannot heal through a broken network is not yet healthy.
            cannot_heal = event.cause == "cannot-commit" and not holds_state and self._any_trouble()
            self.require(
                on_purpose or cannot_heal or self._has_excuse(team),
                "no healthy group stopped",
                f"{ev.group_label(event.group)}: {event.cause}, {event.detail}",
            )
            self._script_failures[team.group] += CAUSES[event.cause].blame == "script" and (
                not team.hurt
            )
            team.hurt = team.written_off = True

    def _excuse_unrecorded_swaps(self, group):
        """The documented limit: a runner that finds a node gone before it hears from the spare
        that took its place, with no record of the swap, repairs the group a second time."""
        run_id, pool = self._world.run.run_id, self._runner.state.pool
        recorded = {job_name(run_id, ev.SPARES, e.number) for e in pool.launches if e.serves}
        for team in self._world.training.live_teams():
            spares = {job.name for job in team.jobs if "-spare-" in job.name}
            team.hurt |= team.group == group and not spares <= recorded

    def _has_excuse(self, team):
        jobs, group = team.jobs, self._runner.state.groups.get(team.group)
        if group and group.attempt and len(jobs) < self._runner.state.nodes_of(team.group):
            # Some rank has not started, and only the runner knows which job it is to start in.
            jobs += filter(
                None, (self._world.job_of(e.group, e.number) for e in group.attempt.launch.jobs)
            )
        hosts = {host for job in jobs for host in job.hosts} | {*team.hosts}
        return team.hurt or any(job.hurt for job in jobs) or any(map(self._is_hurt, hosts))

    def _group_in(self, job, default):
        groups = (group for agent, group in self._employers.items() if agent.job is job)
        return next(groups, default) if default == ev.SPARES else default

    def _spares_on(self, host):
        jobs = self._world.scheduler.jobs.values()
        return [job for job in jobs if "-spare-" in job.name and host in job.hosts]

    def _any_trouble(self):
        return any(map(self._is_hurt, self._world.scheduler.hosts))

    def _is_hurt(self, host):
        since = self._loop.now - _AFTERMATH_SECS
        return self.hurt_until[host] > since or any(
            one == host and until > since and self._world.has_had_agents(other, since)
            for one, other, until in self._pair_cuts
        )
