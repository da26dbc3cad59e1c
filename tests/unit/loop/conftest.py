import pytest
import torch.distributed as dist


@pytest.fixture(autouse=True)
def no_process_group_is_left(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "REPLICA_GROUP_ID"):
        monkeypatch.delenv(name, raising=False)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()
