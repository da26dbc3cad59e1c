"""A script with no code for checkpoints loses no work. Its own digests are the judge."""

import contextlib
import json
import re
import signal
from pathlib import Path

import psutil
import pytest

from ftjobs.history.saved_states import SavedStates
from ftjobs.model import events as ev
from tests.harness import Orders, wait_for
from tests.plain_run import OFTEN, digest_of, digests, export, go_on, logged, saves, start


@contextlib.contextmanager
def asleep(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def test_it_goes_on_through_a_total_loss_and_a_stop_and_exports_its_end(site):
    first = start(site, OFTEN, "--detach", "--", "--late-zero-grad")
    first.wait(lambda: len(first.events(ev.StateSaved)) >= 2, "two saves")
    first.punish("kill_all", "--fault=sigkill")
    rollback = first.wait_event(ev.RollbackEnded)
    # A writer that is killed right after a save has not told of it yet.
    assert rollback.step >= [e for e in first.events(ev.StateSaved) if e.at < rollback.at][-1].step
    first.wait_training()
    stopped = site.cli("stop", first.id)
    before = digests(first)
    assert (rollback.step, before[rollback.step]) in logged(first, "begins")
    last = max(before)
    assert f"goes on from step {last}\n" in stopped.stderr

    second = go_on(site, first, "--replica-count=1", "--", f"--steps={last + 5}")
    assert second.exit_code() == 0, second.output()
    assert logged(second, "begins") == [(last, before[last])]
    assert sorted(digests(second)) == list(range(last + 1, last + 6))
    state = export(site, second)
    exported = state["torchft"]["step"], digest_of(state["default"]["model"].values())
    assert logged(second, "done") == [exported]
    # The earlier run's state has gone, now that this one has its own.
    assert "no saved state" in site.cli("export", first.id, "--to=x.pt", code=1).stderr
    if site.scheduler != "kubernetes":  # there, only the new run's workers would find out
        assert f"{second.id} has taken over" in site.cli("continue", first.id, code=2).stderr
    assert f"{second.id}/state" in site.cli("rm", first.id, second.id).stdout


def test_shards_on_several_nodes_are_saved_checked_and_made_whole(local):
    flags = ["--nodes=2", OFTEN, f"--set=checkpoint_dir={local.directory}/own"]
    first = start(local, *flags, "--", "--mode=fsdp")
    first.wait(lambda: len(first.events(ev.StateSaved)) >= 3, "three saves")
    local.cli("set", first.id, "recovery.checkpoint_secs=3600")
    first.wait_steps(20)
    newest, older = SavedStates(local.directory / "own.ftjobs" / first.id).usable()
    assert not any((local.directory / "own").iterdir())
    with (newest.path / newest.shards[1].name).open("r+b") as file:
        file.seek(-5, 2)
        file.write(b"wrong")
    first.punish("kill_all", "--fault=sigkill")
    assert first.wait_event(ev.RollbackEnded).step == older.step
    assert f"{newest.shards[1].name}: its checksum is wrong" in first.output()
    first.wait(lambda: first.status().step > newest.step, "the lost steps")
    first.stop()
    last = logged(first, "commit", group=0, rank=1)[-1][0]

    second = go_on(local, first, "--replica-count=1", "--", "--mode=fsdp", f"--steps={last + 2}")
    assert second.exit_code() == 0, second.output()
    for rank in (0, 1):
        assert logged(second, "begins", rank=rank) == [(last, digests(first, rank)[last])]
    weights = export(local, second)["default"]["model"]
    assert weights["0.weight"].shape == (15, 8)
    assert logged(second, "done", rank=1) == [(last + 2, digest_of(weights.values()))]


@pytest.mark.parametrize("mode", ["local-sgd", "diloco"])
def test_semi_sync_goes_on_from_its_shared_weights(local, mode):
    run = start(local, OFTEN, "--", f"--mode={mode}")
    run.wait(lambda: len(run.events(ev.StateSaved)) >= 2, "two saves")
    run.punish("kill_all", "--fault=sigkill")
    step = run.wait_event(ev.RollbackEnded).step
    run.wait_training(2)
    at_that_step = next(each for each in logged(run, "commit", attempt=0) if each[0] == step)
    assert logged(run, "begins", attempt=1) == [at_that_step] * 2
    run.stop()
    assert [save.step for save in saves(run)] == [max(logged(run, "commit"))[0]]


def test_a_preemption_saves_only_if_it_takes_the_last_holder(local):
    run = start(local, "--nproc-per-node=2", "--replica-count=2")
    run.wait_event(ev.StateSaved)
    run.punish("kill_one", "--fault=preempt", "--group=1")
    run.wait_rejoined(1, attempt=1)
    assert len(run.events(ev.StateSaved)) == 1
    assert run.status().steps_at_risk > 5

    # As Slurm does it: every process of every job at once, the runner's too.
    with asleep(run.process):
        for agent in (p for p in local.jobs_of(run) if "--group=-1" not in p.info["cmdline"]):
            for process in (agent, *agent.children(recursive=True)):
                process.terminate()
        wait_for(lambda: len(saves(run)) == 2, "a save that no runner has ordered")
    step = run.wait_event(ev.RollbackEnded).step
    assert step == run.events(ev.RollbackStarted)[0].step
    run.wait_training()
    assert (step, digests(run)[step]) in logged(run, "begins")


@pytest.mark.slurm
def test_a_cancelled_job_loses_no_step_and_its_script_can_use_its_loader(slurm):
    run = start(slurm, "--replica-count=1", "--", "--loader")
    run.wait_training()
    slurm.execute("scancel", run.status().groups[0].job_id)
    step = run.wait_event(ev.RollbackEnded).step
    assert step == max(logged(run, "commit", attempt=0))[0]
    assert "saved on SIGTERM" in run.lines(attempt=0)
    run.wait_training()
    run.stop()
    assert "saved on SIGTERM" in run.lines(attempt=1)


def test_a_save_that_fails_stops_neither_training_nor_a_forced_stop(local):
    orders, told = Orders(local), local.directory / "told"
    run = start(local, OFTEN, f"--set=notify.command=cat >> {told}", "--", orders.flag)
    run.wait_event(ev.StateSaved)
    for target in ("0-0", "1-0"):
        orders.give(target, "extras['schedule'] = lambda step: 1")
    run.wait_event(ev.SaveFailed)
    run.wait_steps()
    status = local.cli("status", run.id).stdout
    assert "the state cannot be saved: PicklingError" in status
    assert re.search(r"[1-9]\d* step\(s\) at risk", status)
    wait_for(lambda: told.exists() and "save-failed" in told.read_text(), "the notification")
    refusal = local.cli("stop", run.id, code=1).stderr
    assert re.search(r"stopping would lose \d+ step.*PicklingError.*--force", refusal)
    run.wait_training()
    assert run.restarts() == [0, 0]
    assert "are not saved" in local.cli("stop", run.id, "--force").stderr
    assert run.exit_code() == 0


def test_a_state_with_no_room_for_a_copy_is_written_while_the_others_wait(local):
    flags = ["--env=SLURM_MEM_PER_NODE=600", "--set=recovery.leave_behind_secs=0.05"]
    run = start(local, *flags, "--set=verify=false", "--", "--state-mb=300", "--step-secs=0.3")
    saved = run.wait_event(ev.StateSaved)
    assert saved.stall_secs == pytest.approx(saved.secs, abs=0.01)
    assert run.events(ev.SaveBegan, step=saved.step)
    run.wait_training(2)
    assert not [left for left in run.events(ev.LeftBehind) if left.step == saved.step + 1]
    pid = re.match(r"pid (\d+)", run.lines(saved.group)[0])[1]
    peak_kb = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
    assert peak_kb - (psutil.Process(int(pid)).memory_info().rss >> 10) < 100_000


def test_a_sleeper_does_not_train_on_from_before_the_steps_that_it_missed(local):
    orders = Orders(local)
    run = start(local, OFTEN, "--set=recovery.leave_behind_secs=0.5", "--", orders.flag)
    run.wait_training()
    orders.give("0-0", "while not (args.orders / 'wake').exists(): time.sleep(0.05)")
    asleep_at = run.wait_event(ev.LeftBehind, group=0).step
    run.wait_steps(1)
    agent = next(p for p in local.jobs_of(run) if "--group=1" in p.info["cmdline"])
    with asleep(run.process):  # so it never hears of the steps that follow
        heard = run.status().step
        wait_for(lambda: saves(run)[0].step > heard + 20, "the other group's save")
        for process in (agent, *agent.children(recursive=True)):
            process.kill()
        saved = saves(run)[0].step
        orders.give("wake", "")
    assert run.wait_event(ev.RollbackEnded).step >= saved
    run.wait_training()
    assert not [step for step, _ in logged(run, "commit", group=0) if asleep_at < step <= saved]
    assert "no group holds step" in run.output()
    digests(run)


@pytest.mark.slurm
def test_a_group_that_is_cut_off_with_the_lighthouse_trains_no_second_model(slurm):
    # The island gives up on its allreduce long before the runner gives up on the island.
    times = ["--set=recovery.node_timeout_secs=12", "--", "--timeout-secs=4"]
    run = slurm.train("--replica-count=3", "--set=resources.gpu=8", OFTEN, *times)
    run.wait_training()
    hosts = run.status().lighthouse.hosts
    (island,) = (each.group for each in run.status().groups if each.hosts == hosts)
    slurm.cluster.control("cut-node", *hosts)
    restart = run.wait_event(ev.ServiceReady, group=ev.LIGHTHOUSE, attempt=1)
    run.wait_rejoined(island, attempt=1)
    slurm.cluster.control("heal-node", *hosts)
    wait_for(lambda: "completing" not in str(slurm.cluster.queue("%T")).lower(), "its jobs to go")

    went_on = next(each for each in run.commits((island + 1) % 3) if each.at > restart.at)
    last_together = max(each.step for each in run.commits((island + 1) % 3) if each.at < restart.at)
    alone = [each for each in run.commits(island, attempt=0) if each.step > last_together]
    assert len(alone) > 10 and sum(each.at > went_on.at for each in alone) <= 2
    # What it had saved by then is the run's own model, since nobody else had trained meanwhile.
    assert went_on.step == run.events(ev.RollbackEnded)[0].step + 1 > last_together + 5
    run.assert_equal_weights()


@pytest.mark.parametrize("name", ["token", "config.json", "history.jsonl", "runners/1/runner.json"])
def test_a_run_with_an_emptied_file_and_no_runner_can_be_stopped_and_removed(local, name):
    run = local.train("--replica-count=1")
    run.wait_training(1)
    run.process.kill()
    (run.dir.path / name).write_bytes(b"")
    assert json.loads(local.cli("list", "--json").stdout)[0]["run_id"] == run.id
    local.cli("stop", run.id)
    wait_for(lambda: not local.jobs_of(run), "its jobs to go")
    local.cli("rm", run.id, "--checkpoints")
    assert not run.dir.path.exists()


def test_a_live_runner_with_an_emptied_record_saves_and_other_keys_are_refused(local):
    run = local.train("--replica-count=1")
    run.wait_training()
    (run.dir.generation_dir(1) / "runner.json").write_bytes(b"")
    run.stop()
    assert [save.step for save in saves(run)] == [run.commits(0)[-1].step]
    once = "--set=recovery.max_restarts_without_progress=0"
    refusal = local.cli("continue", once, "--", "--no-state", code=1)
    assert "it has the keys ['default'], and the script registers []" in refusal.stderr
    assert saves(run)


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_a_state_that_is_a_ranks_own_does_not_go_to_another_number_of_ranks(local, mode):
    orders = Orders(local)
    for rank in (0, 1):
        orders.give(f"0-{rank}", "extras['position'] = rank")
    flags = ["--replica-count=1", "--nproc-per-node=2", "--no-verify"]
    first = start(local, *flags, "--", orders.flag, f"--mode={mode}", "--steps=3")
    assert first.exit_code() == 0
    again = ["continue", first.id, "--nproc-per-node=1", "--set=recovery.max_restarts=0"]
    refused = local.cli(*again, code=2 if mode == "ddp" else 1)
    why = "each of its 2 ranks has its own part" if mode == "ddp" else "differ in default.position"
    assert why in refused.stdout + refused.stderr
