"""Each part of a step by itself, with no process group and no lighthouse."""

import contextlib
import dataclasses
import os
from types import SimpleNamespace

import pytest
import torch
from torch.distributed import HashStore, ReduceOp

from ftjobs.model import worker_messages as messages
from ftjobs.worker.adapter.stages import HealPutOff
from ftjobs.worker.broken_quorums import BrokenQuorums
from ftjobs.worker.state import heals
from ftjobs.worker.state.checkpoints import CheckpointWatch
from ftjobs.worker.state.heal_meter import HealMeter
from ftjobs.worker.state.registered import RegisteredState
from ftjobs.worker.state.traffic import Traffic
from ftjobs.worker.step.activity import Activity
from ftjobs.worker.step.faults import InProcessFaults
from ftjobs.worker.step.finish_step import FinishStep
from ftjobs.worker.step.interrupts import Abort, Interrupts
from ftjobs.worker.step.nccl import NcclSettings
from ftjobs.worker.step.rounds import RoundReporter
from ftjobs.worker.step.stopwatch import Stopwatch
from tests.unit.worker import fakes

NO_TRAFFIC = Traffic()


@pytest.fixture
def link():
    return fakes.Link()


def test_torchft_reads_and_loads_the_state_through_its_owner():
    state, given, weights = RegisteredState(), {}, [1]
    state.register(
        lambda key, *calls: given.update({key: calls}), "w", weights.extend, weights.copy
    )
    load, read = given["w"]
    load([2])
    assert read() == [1, 2] and state.read() == {"w": [1, 2]}


def test_a_rounds_first_error_is_told_once_rounds_keep_failing(link):
    manager = fakes.manager()
    rounds = RoundReporter(manager, link, RegisteredState())
    for manager.failed_commits in (1, 2, 3):
        rounds.note_error(OSError("the cause"))
        rounds.note_error(RuntimeError("a consequence"))
        rounds.report(committed=False)
    assert link.of(messages.RoundsFail) == [messages.RoundsFail("OSError: the cause")]
    assert {(each.step, each.committed) for each in link.of(messages.RoundEnded)} == {(8, False)}


def test_a_fault_strikes_once_at_its_own_stage(link):
    faults, gradients = InProcessFaults(fakes.manager(), link), torch.ones(2)
    for number, kind in enumerate(["collective-error", "nan", "kill-comms-process"]):
        faults.receive(messages.RaiseFault(number, kind, secs=0))
    faults.strike()
    assert [(each.fault, bool(each.missed)) for each in link] == [(2, True)]
    faults.spoil_gradients(fakes.reduction(gradients))
    with pytest.raises(RuntimeError, match="injected"):
        faults.fail_collective()
    faults.fail_collective()
    assert gradients.isnan().any() and [each.fault for each in link] == [2, 1, 0]


def test_a_rank_waits_only_inside_torchft_and_not_for_a_gpu_that_is_stuck():
    activity = Activity(manager := fakes.manager())
    assert not activity.pulse().waiting
    with activity.in_torchft():
        with activity.waiting_for_the_gpu():
            assert activity.pulse().waiting
        manager.timeout *= -1
        with activity.waiting_for_the_gpu():
            assert not activity.pulse().waiting
    with activity.joining():
        assert activity.pulse().lag_secs == 0


def test_an_order_aborts_only_the_quorum_that_it_names():
    manager, aborts = fakes.manager(), []
    manager.group.is_nccl, manager.group.abort = True, lambda: aborts.append(manager.quorum_id)
    interrupts = Interrupts(manager, BrokenQuorums(), NO_TRAFFIC)
    with interrupts.track_connections():
        interrupts.interrupt(messages.GiveUpQuorum(5))
        assert not aborts  # there is no communicator yet
    with pytest.raises(ConnectionAbortedError):
        interrupts.allreduce([], None)
    manager.quorum_id = 6
    with interrupts.track_connections():
        pass
    interrupts.interrupt(messages.GiveUpQuorum(5))
    for committed in (True, False):
        Abort(manager.group).after_failed_commit(committed)
    assert aborts == [5, 6]


def begin_a_round(manager):
    finish = FinishStep(manager, fakes.Adding(36))
    finish.close_round()
    finish.open_round(fakes.quorum())
    return finish


def test_a_kept_allreduce_is_a_sum_that_we_divide_ourselves():
    finish, reduction = begin_a_round(fakes.manager()), fakes.reduction(torch.full([2], 6.0))
    finish.keep_a_copy(reduction)
    work = reduction.start(None)
    assert reduction.operation == ReduceOp.SUM and reduction.tensor.tolist() == [6, 6]
    work.wait()
    finish.complete(vote := fakes.vote())
    assert vote.in_favour and reduction.tensor.tolist() == [14, 14]


def test_a_sum_is_left_to_torchft_and_a_group_that_was_left_out_votes_against():
    finish = begin_a_round(manager := fakes.manager())
    finish.keep_a_copy(reduction := fakes.reduction(torch.ones(2), ReduceOp.SUM))
    finish.hear(messages.GiveUpQuorum(5, left_out=True))
    finish.complete(vote := fakes.vote())
    assert reduction.start is None and not vote.in_favour
    assert "gone on without this one" in str(manager.public.error)


def whole_heals(manager, broken=None):
    settings = SimpleNamespace(hang_timeout_secs=600, replica_count=3)
    broken = broken or BrokenQuorums()
    return heals.WholeHeals(manager, RegisteredState(), broken, NO_TRAFFIC, lambda: settings)


def test_a_script_waits_for_its_quorum_unless_all_groups_have_just_committed():
    whole = whole_heals(fakes.manager(), broken := BrokenQuorums())

    def after(members, committed):
        whole.plan(dataclasses.replace(fakes.quorum(), members=members))
        whole.note_round(committed)
        return whole.may_heal()

    assert whole.may_heal() and after(2, True) and after(3, False) and not after(3, True)
    assert whole.may_heal()  # that round had no vote
    broken.add(5)
    assert after(3, True)


@pytest.mark.parametrize("who_stands", ["source", "healer", "both"])
def test_a_healer_sits_out_a_round_for_which_either_end_has_not_waited(monkeypatch, who_stands):
    store = HashStore()
    monkeypatch.setattr(heals, "connect", lambda _: store)
    monkeypatch.setattr(heals._Heal, "_start_pulsing", lambda _: None)
    roles = {"source": {"recover_dst_replica_ranks": [1]}, "healer": {"heal": True}}
    ends, quorums = {}, {name: fakes.quorum(has_healer=True, **roles[name]) for name in roles}
    for name in roles:
        manager = fakes.manager()
        manager.script.stands = who_stands in (name, "both")
        ends[name] = whole_heals(manager)
        ends[name].plan(quorums[name])
    went_on = []
    for name, end in ends.items():
        with contextlib.suppress(HealPutOff):
            end.put_off_after_a_surprise()
            end.note_fetched({})
            went_on.append(name)
    ends["healer"].veto_if_not_healed(vote := fakes.vote())
    assert went_on == list(roles) * vote.in_favour and vote.in_favour == (who_stands == "both")


def test_all_ranks_heal_from_rank_zeros_source_and_a_group_set_back_stays_behind(monkeypatch):
    shared, sources = HashStore(), []
    monkeypatch.setattr(heals, "connect", lambda _: HashStore())
    monkeypatch.setattr(heals._Heal, "_start_pulsing", lambda _: None)
    for rank in (0, 1):
        monkeypatch.setattr(heals, "_HEAL_NUMBERS", iter([0]))
        manager = fakes.manager(step=7, rank=rank, ranks=2)
        manager.store = shared
        quorum = fakes.quorum(step=7, has_healer=True, heal=True, recover_src_replica_rank=rank)
        shared.set(f"ftjobs/heal/0/stands/{1 - rank}", "True")
        whole_heals(manager).plan(quorum)
        sources.append(quorum.roles["recover_src_replica_rank"])
        assert manager.public.step == 6
    assert sources == [0, 0]


def test_a_heal_over_another_transport_is_measured_by_its_tensors(link):
    meter = HealMeter(fakes.manager(), link, NO_TRAFFIC)
    meter.start(source=0)
    meter.report({"user": [torch.ones(3)], "torchft": {"step": 7}})
    assert [(each.step, each.size_bytes) for each in link] == [(7, 12)]


def test_only_a_file_from_this_run_counts_as_its_checkpoint(link, tmp_path):
    for age, name in enumerate(["pretrained.pt", "config.json", "latest.pt"]):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (age, age))
    watch = CheckpointWatch(link, str(tmp_path / "config.json"))
    for name in ("pretrained.pt", "latest.pt", "latest.pt"):
        watch.note_load(tmp_path / name)
    assert link == [messages.LoadedCheckpoint("latest.pt")]


def test_nccl_settings_are_put_back(monkeypatch):
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    monkeypatch.setenv(name, "3")
    NcclSettings({name: "0"}).restore()
    assert os.environ[name] == "0"


def test_a_round_with_a_smaller_share_than_another_groups_is_not_timed():
    watch = Stopwatch(manager := fakes.manager(had_the_longest_share=False))
    for _ in range(20):
        watch.end_round(committed=True)
    assert watch.busy_secs is None
    manager.had_the_longest_share = True
    for _ in range(9):
        watch.end_round(committed=True)
    assert watch.busy_secs is not None
