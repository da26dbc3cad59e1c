"""A group's place in torchtitan's data, through restarts and rollbacks."""

from types import SimpleNamespace

import pytest
import torch.distributed as dist

from ftjobs.worker.adapter.titan.data_positions import DataPositions, keep_the_split


class Loader:
    batches = 0

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


def settings(group, groups):
    return SimpleNamespace(replica_id=group, group_size=groups)


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """Starts the group, trains for these commits, and returns the batch that it began at."""
    monkeypatch.setenv("FTJOBS_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("WORLD_SIZE", "1")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def attempt(commits=(), rolled_back_to=None):
        loader = Loader()
        positions = DataPositions(loader, settings(0, 2), tmp_path, 10, checkpoints_kept=2)
        positions.restore(rolled_back_to)
        began_at = loader.batches
        for commit in commits:
            loader.batches += 1
            positions.save(commit)
        return began_at

    yield attempt
    dist.destroy_process_group()


def test_a_restart_goes_on_and_a_rollback_goes_back_to_a_kept_checkpoint(attempt, tmp_path):
    attempt(range(1, 56))
    assert len(list(tmp_path.rglob("*.pt"))) == 7
    assert attempt() == 55
    assert attempt(rolled_back_to=50) == 50
    assert attempt(rolled_back_to=40) == 40


@pytest.mark.parametrize(("back_at", "checkpoint"), [(21, 20), (35, 30), (35, 20)])
def test_a_group_that_was_down_at_a_checkpoint_repeats_no_batch(attempt, back_at, checkpoint):
    attempt(range(1, 15))
    attempt(range(back_at, back_at + 4))
    assert attempt(rolled_back_to=checkpoint) == 14


@pytest.mark.parametrize("down", [[], [22, 23, 24]])
def test_a_rollback_to_the_saved_state_skips_no_batch(attempt, tmp_path, down):
    (tmp_path / "state" / "step-23.0").mkdir(parents=True)
    attempt(commit for commit in range(1, 38) if commit not in down)
    assert attempt(rolled_back_to=23) == (21 if down else 23)


def test_fewer_groups_keep_their_shares_and_other_splits_are_refused(
    attempt, tmp_path, monkeypatch
):
    keep_the_split(tmp_path, first := settings(4, 5))
    attempt([1])
    keep_the_split(tmp_path, alone := settings(0, 1))
    assert (first.group_size, alone.group_size) == (5, 2)
    with pytest.raises(SystemExit, match=r"up to 2 groups of 1, or .* delete .*data-positions"):
        keep_the_split(tmp_path, settings(2, 3))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SystemExit, match="for 2 x 1 ranks"):
        keep_the_split(tmp_path, settings(0, 2))
