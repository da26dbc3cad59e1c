"""Everything that can go wrong in the simulated cluster, and random episodes made of it."""

import os
import random
import signal

from ftjobs.history import run_dir
from ftjobs.model import events as ev
from ftjobs.model.client_messages import ScaleRun
from tests.simulation.scheduler import HEAD
from tests.simulation.world import Site, World

FAULTS_PER_EPISODE = 40
_MEAN_GAP_SECS = 6
# By then every fault is over.
_CALM_SECS = 200
_SCHEDULER_TROUBLES = (
    *("controller down", "drained", "replies lost"),
    *("busy", "slow", "cancels fail"),
)


class Faults:
    """Each method strikes at once, and what it breaks mends by itself after `secs`."""

    def __init__(self, world):
        self._world, self._checkers, self._loop = world, world.checkers, world.loop

    def crash(self, team, rank=0):
        self._tell("crash", team=team)
        self._checkers.script_failed(team)
        team.processes[rank].exit(-signal.SIGKILL)

    def hang(self, team):
        self._tell("hang", team=team)
        self._checkers.script_failed(team)
        team.hung = True
        # The runner never kills the last holder of the state, so then its user does.
        self._loop.later(400, team.processes[0].exit, -signal.SIGKILL)

    def kill_agent(self, team):
        self._tell("kill the agent", team=team)
        self._checkers.script_failed(team)
        job = team.jobs[-1]
        job.hurt = True
        if team.group == ev.LIGHTHOUSE and "-lighthouse-" not in job.name:
            self._checkers.job_vanishes(job)  # a guest takes its host's job with it
        next(agent for agent in reversed(job.processes) if agent.alive).exit(-signal.SIGKILL)

    def end_job(self, job, cause):
        self._tell(f"job {job.job_id} is {cause}")
        job.hurt = True
        self._world.scheduler.end(job, cause)

    def pull_cable(self, host, secs):
        self._tell(f"pull the cable of {host}", secs)
        isolated = self._world.network.isolated
        isolated[host] = max(isolated[host], self._loop.now + secs)
        self._checkers.hurt(host, secs)
        if self._world.site.disk_over_the_network:
            self._world.state_checkers.note_trouble(secs)
        if self._has_runner(host):
            self._no_submits(secs)

    def cut(self, source, target, secs, both_ways=True):
        self._tell(f"cut {source} {'<' * both_ways}-> {target}", secs)
        cut = self._world.network.cut
        for ends in [(source, target), (target, source)][: 1 + both_ways]:
            cut[ends] = max(cut[ends], self._loop.now + secs)
        self._checkers.cut_between(source, target, secs)
        if HEAD in (source, target):
            self._no_submits(secs)

    def loosen_cable(self, host, others, secs):
        """Each connection comes and goes by itself, as each has its own TCP retries."""
        self._tell(f"loosen the cable of {host}", secs)
        draw = self._world.random
        for other in others * 2:
            self._loop.later(draw.uniform(0, secs), self.cut, host, other, draw.uniform(0, secs))

    def power_off(self, host, secs):
        self._tell(f"power off {host}")
        self.pull_cable(host, secs)
        disk = self._world.disk
        if disk.last_writer and disk.last_writer.host == host and disk.last_writer.alive:
            history = self._world.run.history
            size = max(disk.synced_size, history.stat().st_size - 4000)
            os.truncate(
                history, self._world.random.randint(size, max(size, history.stat().st_size))
            )
        for process in self._world.processes:
            if process.host == host and process.alive:
                if process.job:
                    process.job.hurt = True
                    self._checkers.job_vanishes(process.job)
                process.exit(-signal.SIGKILL)

    def freeze(self, host, secs):
        self._tell(f"freeze {host}", secs)
        self._checkers.hurt(host, secs)
        if self._has_runner(host):
            self._no_submits(secs)
        for process in self._world.processes:
            if process.host == host:
                process.freeze(secs)

    def break_node(self, host, secs):
        self._tell(f"jobs fail on {host} before they start", secs)
        self._world.scheduler.broken_until[host] = self._loop.now + secs

    def spoil_node(self, host, secs):
        self._tell(f"new workers crash on {host}", secs)
        self._world.training.faulty_until[host] = self._loop.now + secs

    def make_unfit(self, host, secs):
        self._tell(f"the health check fails on {host}", secs)
        self._world.unfit_until[host] = self._loop.now + secs

    def upset_scheduler(self, trouble, secs):
        self._tell(f"the scheduler: {trouble}", secs)
        troubles = self._world.scheduler.trouble
        troubles[trouble] = max(troubles[trouble], self._loop.now + secs)
        self._no_submits(secs)

    def fill_disk(self, secs):
        self._tell("fill the disk", secs)
        self._world.state_checkers.note_trouble(secs)
        self._world.disk.full_until = max(self._world.disk.full_until, self._loop.now + secs)

    def stall_disk(self, hosts, secs):
        self._tell(f"stall the disk on {','.join(hosts)}", secs)
        self._world.state_checkers.note_trouble(secs)
        stalled = self._world.disk.stalled_until
        for host in hosts:
            stalled[host] = max(stalled.get(host, 0), self._loop.now + secs)
        self._no_submits(secs)

    def kill_runner(self):
        self._tell("kill the runner")
        self._no_submits(0)
        self._world.runner.process.exit(-signal.SIGKILL)

    def scale(self, count):
        self._tell(f"scale to {count}")
        runner = self._world.runner
        runner.process.start(runner._handle(ScaleRun(replica_count=count)))

    def _has_runner(self, host):
        return any(p.host == host and p.name != "agent" for p in self._world.processes)

    def _no_submits(self, secs):
        checkers = self._checkers
        checkers.no_submits_until = max(checkers.no_submits_until, self._loop.now + secs)

    def _tell(self, what, secs=None, team=None):
        whom = f" of {ev.group_label(team.group)}, attempt {team.attempt}" if team else ""
        self._world.note(f"FAULT: {what}{whom}" + (f" for {secs:.1f} s" if secs else ""))


def random_site(draw):
    site = _random_shape(draw)
    site.spare_nodes, site.check_secs = draw.choice([0, 0, 1, 2]), draw.choice([None, 0.2, 5])
    # Sometimes there is no room for the spares.
    site.hosts += draw.randint(0, site.spare_nodes)
    site.job_limit = site.job_limit and site.job_limit + site.spare_nodes * (1 + site.groups)
    site.ranks_per_node = draw.choice([1, 2])
    site.saves, site.has_own_checkpoints = draw.choice([(True, False), (True, True), (False, True)])
    return site


def _random_shape(draw):
    groups, nodes, slots = draw.randint(1, 4), draw.choice([1, 1, 2]), draw.choice([1, 1, 4])
    most = min(4, groups + draw.randint(0, 1))
    return Site(
        groups=groups,
        most_groups=most,
        min_replicas=draw.choice([1, min(groups, most // 2 + 1)]),
        nodes=nodes,
        step_secs=draw.choice([1, 3, 10]),
        detached=draw.random() < 0.6,
        hosts=most * nodes + 2 + draw.randint(0, 3),
        slots=slots,
        job_limit=draw.choice([None, None, None, most + 3]),
        time_limit_secs=draw.choice([None, None, 400]),
        node_timeout_secs=draw.choice([10, 60, 300]),
        disk_over_the_network=draw.random() < 0.5,
    )


def strike_at_random(world):
    draw, faults, scheduler = world.random, Faults(world), world.scheduler
    secs = draw.choice([0.3, 2, 5, 20, 40]) * draw.uniform(0.5, 1.5)
    used = sorted({process.host for process in world.processes if process.alive})
    host, other = draw.choice(used or scheduler.hosts), draw.choice([*used, HEAD])
    strikes = [
        lambda: faults.pull_cable(host, secs),
        lambda: faults.cut(host, other, secs, both_ways=draw.random() < 0.5),
        lambda: faults.power_off(host, 10 + secs),
        lambda: faults.freeze(host, secs),
        lambda: faults.break_node(draw.choice(scheduler.hosts), 5 * secs),
        lambda: faults.spoil_node(draw.choice(scheduler.hosts), secs),
        lambda: faults.upset_scheduler(draw.choice(_SCHEDULER_TROUBLES), secs),
        lambda: faults.upset_scheduler(draw.choice(_SCHEDULER_TROUBLES), secs),
        lambda: faults.fill_disk(secs),
        lambda: faults.stall_disk(draw.choice([[host], used]), secs),
    ]
    if lighthouse := world.team(ev.LIGHTHOUSE):
        strikes += [lambda: faults.loosen_cable(lighthouse.hosts[0], used, secs)] * 2
    if world.site.check_secs:
        strikes.append(lambda: faults.make_unfit(draw.choice([host, *scheduler.hosts]), 10 * secs))
    if spares := [job for job in scheduler.live_jobs() if "-spare-" in job.name]:
        strikes.append(lambda: faults.end_job(draw.choice(spares), "preempted"))
    # A group that fails too often in a row is rightly given up, and that would end the episode.
    teams = [
        t for t in world.training.live_teams() if world.checkers.failures_in_a_row(t.group) < 2
    ]
    if team := teams and draw.choice(teams):
        strikes += [
            lambda: faults.crash(team, draw.randrange(len(team.processes))),
            lambda: faults.crash(team),
            lambda: faults.kill_agent(team),
            lambda: faults.end_job(team.job, draw.choice(["cancelled", "preempted"])),
        ]
        if team.group != ev.LIGHTHOUSE and len(world.checkers.members) > 1 and draw.random() < 0.2:
            strikes.append(lambda: faults.hang(team))
    if runner := world.runner:
        here, site = runner.process.host, world.site
        strikes += [
            faults.kill_runner,
            lambda: faults.pull_cable(here, secs * draw.choice([1, 1, 3])),
            lambda: faults.cut(*draw.sample([here, host], 2), secs, draw.random() < 0.5),
        ]
        if not runner.state.ending and site.most_groups > site.min_replicas:
            strikes.append(lambda: faults.scale(draw.randint(site.min_replicas, site.most_groups)))
    draw.choice(strikes)()


def run_episode(seed, say=print):
    """Raises if an invariant is broken. `say` gets the trace, which is the same for a seed."""
    site = random_site(random.Random(seed))
    with World(site, seed, say) as world:
        world.note(f"seed {seed}")
        world.wait_training()
        world.faults = 0
        while world.faults < FAULTS_PER_EPISODE and not world.checkers.gave_up:
            strike_at_random(world)
            world.faults += 1
            # Bursts make faults overlap, and lulls let the next ones hit a run that trains.
            world.wait(world.random.expovariate(1 / _MEAN_GAP_SECS) * world.random.choice([0.1, 2]))
        if world.random.random() < 0.8 and not world.checkers.gave_up:
            world.wait_training()
            if site.saves and not world.runner.state.ending:
                world.random.choice([_stop_in_peace, _finish_under_fire])(world)
        world.stop()
    return world


def _stop_in_peace(world):
    world.wait(_CALM_SECS)
    world.wait_training()
    if not (world.site.time_limit_secs or world.checkers.gave_up):
        world.stop()
        world.state_checkers.stopped()


def _finish_under_fire(world):
    """It may fail, and say why. It must not succeed without the model."""
    world.training.last_step = max(team.step for team in world.training.teams.values()) + 3
    for _ in range(4):
        world.wait(world.random.uniform(0, 2 + world.site.step_secs))
        if not run_dir.has_ended(world.run):
            strike_at_random(world)
    world.wait_ended(secs=3000)
