"""A group's place in torchtitan's data, through restarts and rollbacks."""

import pytest
import torch.distributed as dist

from ftjobs.worker.adapter.titan.data_positions import DataPositions


class Loader:
    batches = 0

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """Starts the group, trains for these commits, and returns the batch that it began at."""
    monkeypatch.setenv("REPLICA_GROUP_ID", "0")
    monkeypatch.setenv("NUM_REPLICA_GROUPS", "2")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def attempt(commits=(), rolled_back_to=None):
        loader = Loader()
        positions = DataPositions(loader, tmp_path, commits_per_checkpoint=10, checkpoints_kept=2)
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
    assert len(list(tmp_path.rglob("*.pt"))) == 4
    assert attempt() == 55
    assert attempt(rolled_back_to=50) == 50
    assert attempt(rolled_back_to=40) == 40


@pytest.mark.parametrize(("back_at", "checkpoint"), [(21, 20), (35, 30), (35, 20)])
def test_a_group_that_was_down_at_a_checkpoint_repeats_no_batch(attempt, back_at, checkpoint):
    attempt(range(1, 15))
    attempt(range(back_at, back_at + 4))
    assert attempt(rolled_back_to=checkpoint) == 14
