"""Nothing may silently undo training, and no survivor may wait out a timeout."""

import re
import signal
import urllib.request

import psutil

from ftjobs import api
from ftjobs.model import events as ev
from tests.harness import NO_SAVES, NO_TIMEOUT, Orders, wait_for


def worker_of(run, group):
    agent = psutil.Process(int(run.status().groups[group].job_id))
    (fork_server,) = agent.children()
    return max(fork_server.children(), key=lambda child: (child.create_time(), child.pid))


def test_five_groups_survive_overlapping_faults_with_no_timeout(local):
    run = local.train(
        "--replica-count=5",
        "--verify",
        "--set=verify_every=10",
        "--",
        NO_TIMEOUT,
        "--step-secs=0.1",
        "--heal-delay=0.3",
    )
    run.wait_training(steps=12)
    assert set(run.events(ev.HooksInstalled)[0].hooks) >= {
        "abort-after-failed-commit",
        "interrupts",
    }
    loop = ["kill_loop", "--run", run.id, "--duration-secs=15", "--protect=0"]
    mix = "--fault=sigkill=6,segfault=1,collective-error=1,pause=1,partition=1,lighthouse=1"
    punishers = [
        local.spawn(
            "ftjobs", "punish", *loop, "--mtbf-secs=1", mix, "--fault-secs=1.5", "--seed=1"
        ),
        local.spawn(
            "ftjobs", "punish", *loop, "--mtbf-secs=4", "--fault=sigkill", "--burst=2", "--seed=2"
        ),
    ]
    assert [punisher.wait(120) for punisher in punishers] == [0, 0]
    run.wait_training(steps=20)
    assert len(run.events(ev.FaultDelivered)) >= 10
    assert run.restarts()[0] == 0

    for moment in ("heal", "heal-source"):
        before = len(run.events(ev.FaultInjected))
        flags = ["--run", run.id, "--fault=sigkill", f"--during={moment}"]
        ambush = local.spawn("ftjobs", "punish", "kill_one", *flags)
        while len(run.events(ev.FaultInjected)) == before:  # until it lies in wait
            attempt = run.restarts()[4]
            worker_of(run, 4).kill()
            run.wait_rejoined(group=4, attempt=attempt + 1)
        assert ambush.wait(120) == 0
        fault = run.events(ev.FaultInjected)[-1]
        heals = [event for event in run.events(ev.HealStarted) if event.at <= fault.at]
        current = [heal for heal in heals if heal.step == heals[-1].step]
        assert fault.group in [heal.group if moment == "heal" else heal.source for heal in current]
        run.wait_rejoined(fault.group, fault.attempt + 1)

    run.assert_equal_weights()
    run.stop()
    assert run.report()["verdict"]["result"] == "pass"


def test_a_fresh_or_returning_group_cannot_train_alone(local):
    run = local.train("--verify", "--", NO_TIMEOUT)
    run.wait_training(steps=12)

    # Its only peer is paused, so the lighthouse offers the fresh group a quorum of one.
    holder = worker_of(run, 0)
    holder.suspend()
    worker_of(run, 1).kill()
    run.wait_event(ev.StepOffered, group=1, attempt=1, step=0)
    wait_for(lambda: _lighthouse_quorum(run) == ["g1"], "a quorum of the fresh group alone")
    assert not run.commits(1, attempt=1)
    holder.resume()
    run.wait_rejoined(group=1, attempt=1)

    # Group 1 comes back from a partition, behind, while the group that went on is paused.
    run.punish("kill_one", "--group=1", "--fault=partition", "--fault-secs=4")
    run.wait(lambda: not run.status().groups[1].holds_state, "group 0 to go on alone")
    holder.suspend()
    left_at = run.commits(1)[-1].step
    wait_for(lambda: _lighthouse_quorum(run) == ["g1"], "a quorum of the returning group alone")
    assert run.commits(1)[-1].step == left_at < run.status().step
    holder.resume()
    run.wait_training()

    run.assert_equal_weights()
    assert [event.step for event in run.events(ev.StepCommitted)].count(1) == 1
    run.stop()
    assert run.report()["verdict"]["result"] == "pass"


def test_a_send_that_gloo_loses_with_its_peer_does_not_hold_the_survivor(local):
    orders = Orders(local)
    run = local.train("--", NO_TIMEOUT, orders.flag)
    run.wait_training()

    # Group 0 waits in an allreduce, and is frozen there. Group 1 adds its own half and dies, so
    # group 0 wakes to a request for data, and its answer meets a closed connection.
    orders.give(
        "1-0",
        "import psutil\n"
        "def die_behind_a_frozen_peer(*args, allreduce=manager.allreduce):\n"
        "    time.sleep(2)\n"
        f"    psutil.Process({(holder := worker_of(run, 0)).pid}).suspend()\n"
        "    allreduce(*args)\n"
        "    time.sleep(0.5)\n"
        "    os.kill(os.getpid(), signal.SIGKILL)\n"
        "manager.allreduce = die_behind_a_frozen_peer",
    )
    run.wait_event(ev.AttemptEnded, group=1)
    assert not run.events(ev.StepFailed), "a slow peer must not fail the step"
    holder.resume()
    run.wait_rejoined(group=1, attempt=1)
    assert run.restarts() == [0, 1]
    run.assert_equal_weights()


def _lighthouse_quorum(run):
    """From its status page."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{run.status().lighthouse_address}/status") as page:
        return re.findall(rf"<b>{run.id}-(g\d+)-\d+</b>", page.read().decode())


def test_losing_every_group_goes_on_from_the_scripts_checkpoint_or_fails_without_one(local):
    run = local.train(NO_SAVES, "--", "--checkpoint-every=20", "--exit-on=SIGTERM")
    run.wait(lambda: run.status().step > 22, "a checkpoint")
    run.wait_training()
    run.punish("kill_all", "--fault=sigterm")
    resumed = run.wait_event(ev.RollbackEnded)
    run.wait_training()
    # Exit 0 after our own SIGTERM is not the end of training.
    assert "got SIGTERM" in run.lines(0, attempt=0)
    lost_at = run.events(ev.RollbackStarted)[0].step
    assert 20 <= resumed.step <= lost_at and f"resumed {resumed.step}" in run.lines(0)
    assert run.report()["steps_lost"] == lost_at - resumed.step
    run.assert_equal_weights()

    run.dir.checkpoints.rename(local.directory / "moved")
    run.dir.checkpoints.touch()  # so that no new one can be written
    run.punish("kill_all", "--fault=sigkill", code=None)
    assert run.exit_code() == 1
    assert "came back with no checkpoint" in run.output()
    assert [event.step for event in run.events(ev.StepCommitted)].count(1) == 1


def test_only_real_hangs_are_blamed_and_only_the_guilty_restart(local):
    orders = Orders(local)
    run = local.train(
        *("--nproc-per-node=2", "--env=TORCHELASTIC_ENABLE_FILE_TIMER=1"),
        *("--set=recovery.hang_timeout_secs=2", "--", NO_TIMEOUT, orders.flag),
    )
    run.wait_training()

    orders.give("1-1-start", "deadlocked_here()")
    orders.give("1-1", "deadlocked_here()")
    assert run.wait_event(ev.HangDetected, attempt=0).detail.startswith("rank 1 made no progress")
    assert "in deadlocked_here" in run.wait_event(ev.WorkersExited, group=1, attempt=0).log_tail
    # Only this start has a short limit. On a busy machine, a healthy one can take any time.
    orders.wait_taken("1-1-start")
    api.Run(run.dir).set("recovery.startup_timeout_secs=2")
    assert run.wait_event(ev.HangDetected, group=1, attempt=1).cause == "startup-timeout"
    api.Run(run.dir).set("recovery.startup_timeout_secs=1800")
    run.wait_rejoined(group=1, attempt=2)
    assert "in deadlocked_here" in "\n".join(run.lines(1, attempt=1, rank=1))

    orders.give("0-0", f"os.kill(os.getpid(), {int(signal.SIGSTOP)})")
    assert run.wait_event(ev.HangDetected, group=0).detail.startswith("rank 0 was silent")
    run.wait_rejoined(group=0, attempt=1)
    assert "in obey" in "\n".join(run.lines(0, attempt=0, rank=0))

    orders.give(
        "1-0",
        "from torch.distributed.elastic import timer\n"
        "client = timer.FileTimerClient(os.environ['TORCHELASTIC_TIMER_FILE'])\n"
        "with timer.expires(after=0.2, client=client): deadlocked_here()",
    )
    assert run.wait_event(ev.WorkerFailed, group=1).detail == "rank 0 was killed by SIGKILL"
    run.wait_rejoined(group=1, attempt=3)

    # A checkpoint and then a heal, each of twice the hang timeout. The crash between them keeps
    # the first from counting as a healthy gap, which would excuse the second.
    for rank in (0, 1):
        orders.give(f"1-{rank}-start", "args.heal_delay = 4")
    orders.give("1-0", "write_slowly(4); os._exit(1)")
    run.wait_rejoined(group=1, attempt=4)

    assert len(run.events(ev.HangDetected)) == 3 and run.restarts() == [1, 4]
    run.assert_equal_weights(rank=0)
    run.assert_equal_weights(rank=1)


def test_the_last_holder_shows_where_it_hangs_and_lives_on(local):
    orders = Orders(local)
    run = local.train("--replica-count=1", "--set=recovery.hang_timeout_secs=2", "--", orders.flag)
    run.wait_training()
    orders.give("0-0", f"os.kill(os.getpid(), {int(signal.SIGSTOP)})")
    run.wait(lambda: "so it is left running" in run.output(), "the warning")
    run.wait_steps()
    log = "\n".join(run.lines(0))
    # Reading the stack of a thread that runs can crash the process.
    assert "in obey" in log and "in _pulse" not in log and run.restarts() == [0]


def test_without_assist_torchft_recovers_by_itself_from_a_cold_start(local):
    settings = ["--set=recovery.assist=false", "--set=recovery.warm_start=false"]
    run = local.train(*settings, "--", "--timeout-secs=10")
    run.wait_training()
    run.punish("kill_one", "--fault=sigkill", "--group=1")
    run.wait_rejoined(group=1, attempt=1)
    hooks = set(run.events(ev.HooksInstalled)[0].hooks)
    watchers = {"rounds", "transfers", "checkpoints", "phases", "stopwatch", "loop-watch", "traps"}
    assert hooks == watchers | {"faults", "saves", "fingerprints", "one-address", "private-heals"}
    run.assert_equal_weights()
