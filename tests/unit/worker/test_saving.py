"""When a rank saves, and what a bad disk or a lack of memory does to it."""

import contextlib
import shutil
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from ftjobs.history.saved_states import SavedStates
from ftjobs.model import worker_messages as messages
from ftjobs.worker.state import memory, save_schedule, save_writer, saving
from ftjobs.worker.state.encoding import read_shard
from ftjobs.worker.state.registered import RegisteredState
from tests.harness import wait_for
from tests.unit.worker import fakes


class Trainer:
    """Rank 0 of the quorum's first group. Each of its weights is the number of its step."""

    def __init__(self, folder):
        self.link, self.weights, self.states = fakes.Link(), torch.zeros(9), SavedStates(folder)
        manager = fakes.manager(step=0, has_async_quorum=True, has_unloaded_state=False)
        self.torchft = manager.public
        self.torchft.participating_rank = lambda: 0
        state = RegisteredState()
        state.register(lambda *_: None, "weights", None, lambda: self.weights)
        settings = messages.HookSettings(True, None, True, None, [], "", 600, None, str(folder))
        settings = replace(settings, replica_count=3)
        self.saves = saving.Saves(
            manager, self.link, state, lambda: settings, contextlib.nullcontext
        )

    def step(self):
        self.saves.propose(fakes.vote())
        self.torchft.step += 1
        self.saves.note_round(committed=True)
        self.weights += 1
        self.saves.save_if_due()

    def train(self, steps=5):
        """Returns the steps that are saved."""
        for _ in range(steps):
            self.step()
            wait_for(lambda: not self.saves.is_in_background, "the writer", poll_secs=0.001)
        return [save.step for save in self.states.usable()]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    fake = SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now, thread_time=float)
    fake.sleep = lambda secs: None
    for module in (saving, save_schedule, save_writer):
        monkeypatch.setattr(module, "time", fake)
    monkeypatch.setattr(save_schedule, "_LOOK_SECS", None)
    return clock


@pytest.fixture
def trainer(tmp_path, clock):
    return Trainer(tmp_path)


@pytest.fixture
def disk_moves(monkeypatch):
    """Every fsync of a shard waits for it."""
    moves, sync = threading.Event(), save_writer._sync
    monkeypatch.setattr(save_writer, "_sync", lambda file: moves.wait() and sync(file))
    yield moves
    moves.set()


def test_it_saves_the_first_step_and_then_once_a_minute(trainer, clock):
    assert trainer.train() == [1]
    clock.now = 59
    assert trainer.train() == [1]
    clock.now = 61
    assert trainer.train() == [11, 1]
    assert save_schedule.interval_for(cost_secs=4) * 0.01 >= 4


@pytest.mark.parametrize(("alone_secs", "saved"), [(10, [1]), (31, [11, 1])])
def test_a_lone_holder_saves_once_but_not_after_a_short_fault(trainer, clock, alone_secs, saved):
    trainer.train()
    clock.now, trainer.torchft.participants = 1, 1
    trainer.train()
    clock.now += alone_secs
    assert trainer.train() == saved


def test_a_group_that_gets_no_quorum_saves_while_it_waits(trainer, clock):
    trainer.train()
    trainer.saves.note_asking()
    for clock.now, saved in ((10, False), (31, True)):
        trainer.saves.save_while_asking()
        wait_for(lambda saved=saved: trainer.states.has(5) == saved, "the save")


def test_training_goes_on_beside_the_writer_and_does_not_change_the_save(trainer, disk_moves):
    for _ in range(4):
        trainer.step()
    assert not trainer.states.usable()
    disk_moves.set()
    assert trainer.train(1) == [1]
    assert read_shard(trainer.states.usable()[0], 0).decode(None)["weights"].tolist() == [1] * 9


def test_a_stalled_disk_is_told_of_and_the_next_save_works(trainer, clock, disk_moves):
    trainer.step()
    wait_for(lambda: list(trainer.states.folder.glob("*/rank-*")), "the writer to begin")
    wait_for(lambda: tick(clock) or trainer.step() or trainer.link, "the failure", poll_secs=0)
    assert "has taken nothing for 20 s" in trainer.link.of(messages.CouldNotSave)[0].error
    disk_moves.set()
    assert trainer.train(1) == []
    clock.now += 10**5
    assert trainer.train(1) == [trainer.torchft.step]


def tick(clock):
    clock.now += 21


def test_a_stalled_disk_holds_an_ordered_save_only_until_its_deadline(trainer, clock, disk_moves):
    trainer.torchft.participating_rank = lambda: 1
    trainer.step()
    trainer.saves.take_order(messages.SaveNow(1))
    (script := threading.Thread(target=trainer.saves.save_if_due)).start()
    wait_for(lambda: tick(clock) or not script.is_alive(), "the script to go on")
    assert "has taken nothing" in trainer.link.of(messages.Settled)[0].error


def test_it_leaves_the_disks_last_room_alone(trainer, clock, monkeypatch):
    trainer.train()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=60 << 20))
    clock.now = 100
    assert trainer.train() == [1] and len(list(trainer.states.folder.iterdir())) == 1
    (failure,) = trainer.link.of(messages.CouldNotSave)
    assert "has 63 MB free" in failure.error


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "")),
        (
            "4:memory:/job/step",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ),
    ],
)
def test_a_limit_above_its_own_cgroup_counts_and_cached_files_are_free(
    tmp_path, monkeypatch, line, folder, names
):
    (limit, usage, prefix), job = names, tmp_path / folder
    (job / "step").mkdir(parents=True)
    (job / "step" / limit).write_text("max\n")
    (job / limit).write_text("1000\n")
    (job / usage).write_text("900\n")
    (job / "memory.stat").write_text(f"{prefix}active_file 20\n{prefix}inactive_file 30\n")
    (tmp_path / "own").write_text(f"{line}\n3:cpu:/job\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert list(memory._free_in_cgroups(tmp_path / "own")) == [150]


def test_the_copies_of_all_a_nodes_ranks_must_fit(monkeypatch):
    plenty = SimpleNamespace(available=1 << 50)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: plenty)
    monkeypatch.setattr(memory, "_free_in_cgroups", list)
    fits = [memory.has_room(100 << 30, ranks, granted_mb=500 << 10) for ranks in (1, 8)]
    assert fits == [True, False]
