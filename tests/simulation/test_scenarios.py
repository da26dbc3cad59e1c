"""One short story for each way in which trouble once hurt a healthy run. The checkers watch all."""

import pytest

from ftjobs.control.status import describe
from ftjobs.history.records import read_history
from ftjobs.model import events as ev
from ftjobs.model.client_messages import Inject
from ftjobs.model.job_names import job_name
from ftjobs.report.build import build_report
from tests.simulation.world import LOGIN


def restarted(world):
    return sorted({event.group for event in world.recorded(ev.AttemptStopping)})


def status(world):
    return describe(world.runner.state, runner_alive=True)


def lose_job(world, faults, group):
    faults.end_job(world.team(group).job, "preempted")
    world.wait_until(lambda: not world.team(group), "its workers to go")


@pytest.mark.parametrize(("secs", "step_secs"), [(5, 1), (20, 1), (5, 30), (700, 30)])
def test_the_runner_loses_its_cable(start, secs, step_secs):
    world, faults = start(step_secs=step_secs)
    faults.pull_cable(LOGIN, secs)
    world.wait(secs + 30)
    world.wait_training()
    assert restarted(world) == []


@pytest.mark.parametrize("both_ways", [True, False])
def test_only_the_runner_cannot_hear_a_group_that_takes_long_steps(start, both_ways):
    world, faults = start(step_secs=30)
    faults.cut(LOGIN, world.team(1).job.hosts[0], 100, both_ways)
    world.wait(130)
    assert restarted(world) == []


def test_a_node_that_really_dies_is_still_found_in_seconds(start):
    world, faults = start(step_secs=30)
    faults.power_off(host := world.team(1).job.hosts[0], 1000)
    world.wait(4)
    assert [event.avoid_host for event in world.recorded(ev.LaunchRetired)] == [host]


@pytest.mark.parametrize("disk_over_the_network", [False, True])
def test_the_scheduler_ends_a_detached_runner_that_is_only_cut_off(start, disk_over_the_network):
    world, faults = start(
        detached=True, node_timeout_secs=10, disk_over_the_network=disk_over_the_network
    )
    world.attended = False
    faults.pull_cable(world.runner.process.host, 20)
    world.wait(60)
    faults.crash(world.team(1))
    world.wait_training()
    assert restarted(world) == [1]


def test_a_runner_whose_job_has_ended_cannot_oust_its_successor_for_good(start):
    world, faults = start(detached=True)
    world.attended = False
    (queued,) = [job for job in world.scheduler.live_jobs()[1:] if job.after]
    faults.upset_scheduler("drained", 20)
    faults.end_job(queued, "cancelled")
    # The doomed runner's supervisor has restarted it, and it claims the run before it is killed.
    world.run.generation_dir(world.run.latest_generation() + 1).mkdir()
    world.wait(60)
    assert world.runner.lease.generation == 3
    world.wait_training()


def test_a_successor_that_was_refused_or_cancelled_is_queued_again(start):
    world, faults = start(detached=True)
    world.attended = False
    faults.upset_scheduler("drained", 100)
    faults.end_job(next(job for job in world.scheduler.live_jobs()[1:] if job.after), "cancelled")
    world.wait(200)
    faults.power_off(world.runner.process.host, 1000)
    world.wait_training()


def test_a_group_waits_for_a_drained_partition(start):
    world, faults = start()
    faults.upset_scheduler("drained", 600)
    lose_job(world, faults, 1)
    world.wait(590)
    group = status(world).groups[1]
    assert (group.state, "drain" in group.detail) == ("queued", True)
    assert len(world.recorded(ev.SubmitFailed)) < 20
    world.wait_training()


@pytest.mark.parametrize("trouble", ["drained", "busy"])
def test_a_lighthouse_with_no_job_starts_inside_a_groups(start, trouble):
    world, faults = start()
    faults.upset_scheduler(trouble, 200)
    lose_job(world, faults, ev.LIGHTHOUSE)
    world.wait(3)
    world.wait_training(secs=30)
    assert restarted(world) == [ev.LIGHTHOUSE]

    # It moves on when that job ends too.
    host = world.team(ev.LIGHTHOUSE).job
    faults.end_job(host, "preempted")
    world.wait(5)
    step = world.checkers.step
    world.wait_until(lambda: world.checkers.step > step + 1, "training", secs=40)
    world.wait_training(secs=300)
    world.stop()


@pytest.mark.parametrize("change", ["crash", "new job", "new lighthouse", "scale"])
def test_a_runner_adopts_what_a_full_disk_kept_from_the_history(start, change):
    world, faults = start()
    faults.fill_disk(100)
    {
        "crash": lambda: faults.crash(world.team(1)),
        "new job": lambda: lose_job(world, faults, 1),
        "new lighthouse": lambda: lose_job(world, faults, ev.LIGHTHOUSE),
        "scale": lambda: faults.scale(4),
    }[change]()
    world.wait(30)
    world.wait_training()
    teams = world.training.live_teams()
    faults.kill_runner()
    world.wait(150)
    world.wait_training()
    assert world.training.live_teams() == teams
    world.stop()


def test_a_group_is_scaled_away_before_a_new_runner_hears_of_its_attempt(start):
    world, faults = start()
    faults.fill_disk(30)
    faults.crash(world.team(2))
    world.wait(10)
    old, kept = world.runner, [world.team(0), world.team(1)]
    faults.kill_runner()
    faults.cut(world.team(2).job.hosts[0], LOGIN, 900)
    world.wait_until(lambda: world.runner not in (None, old), "a new runner")
    faults.scale(2)
    world.wait_until(lambda: not world.team(2), "its workers to go", secs=120)
    assert [world.team(0), world.team(1)] == kept


def test_a_node_is_not_avoided_because_a_dead_runner_sent_its_agent_away(start):
    world, faults = start(nodes=2)
    faults.fill_disk(5)
    faults.upset_scheduler("cancels fail", 60)
    faults.freeze(world.team(2).job.hosts[1], 60)  # which keeps the job from ending
    faults.scale(2)
    world.wait(1)
    faults.kill_runner()
    world.wait(55)
    assert world.recorded(ev.AgentLost) and not world.runner.state.bad_hosts


def test_rounds_that_failed_for_a_dead_attempt_are_not_held_against_the_next(start):
    world, faults = start(groups=2, nodes=2, step_secs=1)
    faults.freeze(LOGIN, 25)
    world.wait(2)
    faults.crash(world.team(1), rank=1)
    world.wait(25)
    world.wait_training()
    assert [event.cause for event in world.recorded(ev.AttemptStopping)] == ["crashed"]


def test_new_attempts_do_not_train_from_a_checkpoint_behind_an_unheard_holder(start):
    world, faults = start(min_replicas=2, step_secs=1, node_timeout_secs=10)
    faults.pull_cable(LOGIN, 35)
    faults.cut(LOGIN, world.team(0).job.hosts[0], 60)
    world.wait(10)
    world.wait_until(lambda: world.checkers.step % 10 == 8, "steps beyond a checkpoint")
    for group in (ev.LIGHTHOUSE, 1, 2):
        faults.power_off(world.team(group).job.hosts[0], 15)
    world.wait(2)
    step = world.checkers.step
    world.wait_until(lambda: world.checkers.step != step, "a commit", secs=100)
    assert world.checkers.step == step + 1


def test_a_closed_stream_does_not_lose_an_agent_while_the_runner_is_cut_off(start):
    """A runner that wakes from a freeze can read an old close after its cable was pulled."""
    world, faults = start(slots=4, detached=True, groups=4, hosts=9, step_secs=100)
    faults.pull_cable(world.runner.process.host, 30)
    world.wait(0.5)
    world.runner._hub.liveness.contacts[3, 0, 0].hung_up = True
    world.wait(20)
    assert not world.recorded(ev.AgentLost)


def test_a_runner_that_is_cut_off_while_the_last_holder_has_its_minute_asks_again(start):
    world, faults = start(groups=1, slots=2, detached=True, node_timeout_secs=300)
    here = world.runner.process.host
    assert world.team(ev.LIGHTHOUSE).hosts == [here] != world.team(0).hosts
    faults.cut(here, world.team(0).hosts[0], 15)
    world.wait(10)
    faults.pull_cable(here, 70)
    world.wait(70)
    world.wait_training()
    assert restarted(world) == []


def test_a_group_that_loaded_the_latest_step_but_never_joined_does_not_prevent_a_rollback(start):
    world, faults = start(groups=2, step_secs=10)
    faults.cut(world.team(ev.LIGHTHOUSE).hosts[0], world.team(1).hosts[0], 200)
    world.wait_until(lambda: world.checkers.step == 10, "a checkpoint")
    faults.crash(world.team(1))
    world.wait_until(lambda: world.checkers.step == 12, "two steps without it")
    assert world.recorded(ev.StepOffered, group=1, step=10)
    faults.crash(world.team(0))
    world.wait_until(lambda: world.recorded(ev.RollbackEnded, step=10), "the rollback")
    world.wait_training()


def test_no_rollback_goes_ahead_while_an_adopted_job_is_unheard(start):
    world, faults = start(groups=2, step_secs=1)
    faults.fill_disk(100)
    lose_job(world, faults, 0)
    world.wait_training()
    holder = world.team(0)
    lose_job(world, faults, 1)
    faults.upset_scheduler("drained", 90)
    faults.kill_runner()
    world.wait(world.disk.full_until - world.loop.now - 5)
    world.wait_until(lambda: world.checkers.step % 10 > 1, "steps beyond a checkpoint")
    faults.pull_cable(holder.hosts[0], 50)
    world.wait(50)
    world.wait_training()
    assert world.team(0) is holder


def test_a_new_runner_does_not_begin_the_wait_for_an_avoided_node_again(start):
    world, faults = start(groups=2, hosts=3)
    faults.spoil_node(world.team(1).hosts[0], 10)
    faults.crash(world.team(1))
    world.wait(500)
    assert not world.team(1)
    faults.kill_runner()
    world.wait_training(secs=200)


def test_a_detached_runner_outwaits_a_full_disk(start):
    world, faults = start(detached=True)
    world.attended = False
    faults.fill_disk(200)
    faults.kill_runner()
    world.wait(200)
    world.wait_training(secs=100)


def test_no_job_is_given_up_early_while_its_successor_is_queued(start):
    world, faults = start(time_limit_secs=1000, step_secs=5)
    world.wait(400)
    faults.upset_scheduler("busy", 280)
    world.wait(279)
    assert restarted(world) == [] and len(world.scheduler.live_jobs()) > 5
    world.wait(250)
    assert restarted(world) == [-1, 0, 1, 2] and not world.recorded(ev.RollbackStarted)


@pytest.mark.parametrize("site", [{"job_limit": 4}, {"hosts": 4}])
def test_jobs_are_replaced_where_a_successor_cannot_run_beside_them(start, site):
    world, _ = start(time_limit_secs=400, step_secs=5, **site)
    world.wait(700)
    world.wait_training()
    assert not world.recorded(ev.RollbackStarted)


def test_a_written_off_job_that_turns_up_in_the_queue_does_not_use_up_the_job_limit(start):
    world, faults = start(job_limit=4)
    faults.upset_scheduler("drained", 60)
    lose_job(world, faults, 1)
    world.wait_until(lambda: world.recorded(ev.SubmitFailed, launch=2), "its write-off")
    late = world.scheduler.add(job_name(world.run.run_id, 1, 1), exclude=world.scheduler.hosts)
    world.wait_training()
    assert late.cause == "cancelled" and restarted(world) == [1]


def test_a_second_job_of_one_name_does_not_take_the_first_ones_place(start):
    """A runner can reuse a name if its predecessor's unanswered submit never reached the disk."""
    world, _ = start(nodes=2, hosts=9)
    late = world.scheduler.add(world.team(1).job.name, nodes=2)
    world.wait_until(lambda: late.ended_at, "the second job's end", secs=60)
    world.wait_training()
    assert restarted(world) == []


def test_groups_are_spread_over_large_nodes(start):
    world, _ = start(slots=8, detached=True)
    assert len({world.team(group).job.hosts[0] for group in range(3)}) == 3
    assert status(world).warnings == build_report(*read_history(world.run.history)).warnings == []


def test_groups_that_must_share_a_node_are_warned_of(start):
    world, _ = start(slots=8, hosts=1)
    assert "n0" in status(world).warnings[0]
    assert "n0" in build_report(*read_history(world.run.history)).warnings[0]


def test_a_slow_handover_loses_no_agent(start):
    world, faults = start()
    faults.kill_runner()
    faults.stall_disk([world.team(1).job.hosts[0]], 90)
    world.wait(120)
    world.wait_training()
    assert restarted(world) == []


def test_a_disk_that_stalls_inside_the_runners_tick_loses_no_agent(start):
    world, faults = start(step_secs=30)
    for _ in range(10):
        faults.stall_disk([LOGIN], 5)
        world.wait(9.3)
    assert restarted(world) == []


@pytest.mark.parametrize("stalls_after_secs", [2, 2.5, 3, 3.5])
def test_a_runner_does_not_act_on_what_witnesses_saw_before_it_stalled(start, stalls_after_secs):
    world, faults = start(step_secs=100)
    faults.freeze(world.team(1).job.hosts[0], 11)
    world.wait(stalls_after_secs)
    lost_by_now = world.recorded(ev.AgentLost)
    faults.pull_cable(LOGIN, 40)
    faults.stall_disk([LOGIN], 40)
    world.wait(80)
    assert world.recorded(ev.AgentLost) == lost_by_now


def test_a_stalled_disk_does_not_silence_an_agent_that_restarts_its_workers(start):
    world, faults = start()
    faults.stall_disk(world.team(1).job.hosts, 30)
    faults.crash(world.team(1))
    world.wait_training()
    assert not world.recorded(ev.AgentLost)


def test_a_cancel_that_keeps_failing_holds_up_no_submit(start):
    world, faults = start()
    faults.upset_scheduler("cancels fail", 1000)
    faults.power_off(world.team(1).job.hosts[0], 1000)
    world.wait(1)
    world.wait_training(secs=30)


def test_a_node_on_which_jobs_fail_before_any_agent_starts_is_avoided(start):
    world, faults = start()
    faults.break_node(world.team(1).job.hosts[0], 1000)
    lose_job(world, faults, 1)
    world.wait_training(secs=60)


def test_an_avoided_node_is_used_when_no_other_is_free(start):
    world, faults = start(hosts=4, node_timeout_secs=10)
    faults.power_off(world.team(1).job.hosts[0], 20)
    world.wait(1)
    world.wait_training(secs=120)


def test_an_adopted_job_stops_avoiding_the_only_free_node_too(start):
    world, faults = start(hosts=4, node_timeout_secs=10)
    faults.fill_disk(30)
    faults.power_off(world.team(1).job.hosts[0], 20)
    world.wait(10)
    faults.kill_runner()
    world.wait_training(secs=180)


def test_one_long_pause_does_not_blunt_the_hang_watchdog_for_ever(start, monkeypatch):
    monkeypatch.setattr("ftjobs.control.fold._GAP_MEMORY_SECS", 200)
    world, faults = start(groups=2)
    world.site.step_secs = 200
    world.wait(5)
    world.site.step_secs = 2
    world.wait(500)
    faults.hang(world.team(1))
    world.wait(200)
    assert restarted(world) == [1]


@pytest.mark.parametrize("step_secs", [1, 10])
def test_the_others_train_on_while_a_hung_group_awaits_its_timeout(start, step_secs):
    world, faults = start(step_secs=step_secs)
    world.wait(3 * step_secs)
    faults.hang(world.team(1))
    step = world.checkers.step
    world.wait_until(lambda: world.checkers.step > step + 2, "training", secs=10 + 9 * step_secs)
    assert (status(world).groups[1].state, restarted(world)) == ("behind", [])
    world.wait_until(lambda: restarted(world) == [1], "the hang timeout", secs=400)


def test_a_group_that_min_replicas_needs_is_waited_for(start):
    world, faults = start(min_replicas=3)
    faults.hang(world.team(1))
    world.wait(30)
    assert not world.recorded(ev.LeftBehind)


def test_a_fault_that_the_script_catches_does_not_block_the_punisher(start):
    world, _ = start()
    for _ in range(2):
        reply = world.runner.process.start(world.runner._handle(Inject(kind="oom", groups=[1])))
        world.wait(10)
        assert reply.result().wait is None
