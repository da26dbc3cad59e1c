"""A state as bytes, and the ranks' parts as one file."""

import zlib

import pytest
import torch

from ftjobs.history.saved_states import Save, Shard
from ftjobs.worker.state.encoding import DamagedError, encode, read_shard
from ftjobs.worker.state.export import whole_state


def saved(folder, *by_rank):
    shards = []
    for rank, state in enumerate(by_rank):
        data = b"".join(encode({"step": 3}, state).copied().pieces())
        (folder / str(rank)).write_bytes(data)
        shards.append(Shard(str(rank), len(data), zlib.crc32(data)))
    return Save(folder, 3, 0, 0, shards, 0, 60)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(6.0).view(2, 3).t(),
        torch.arange(8)[1::3],
        torch.ones(1).expand(3),
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.tensor([True, False]),
        torch.tensor([1 + 2j]).conj(),
        torch.empty(0, 3),
        torch.eye(2).to_sparse(),
        torch.nn.Parameter(torch.ones(2), requires_grad=False),
    ],
)
def test_a_tensor_comes_back_as_it_was(tmp_path, tensor):
    back = read_shard(saved(tmp_path, {"key": [tensor, {1: "é"}]}), 0).decode(None)["key"]
    torch.testing.assert_close(back[0], tensor, rtol=0, atol=0)
    assert (type(back[0]), back[1]) == (type(tensor), {1: "é"})


def test_tied_weights_are_stored_once_and_a_copy_does_not_follow_training():
    weight = torch.zeros(1000)
    copy = encode({}, {"embedding": weight, "head": weight.detach()}).copied()
    weight += 1
    assert copy.size_bytes < 2 * weight.nbytes and not copy.decode(None)["head"].any()


def test_any_changed_byte_and_any_cut_is_found(tmp_path):
    save = saved(tmp_path, {"weights": torch.ones(4), "position": 7})
    whole = (tmp_path / "0").read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            (tmp_path / "0").write_bytes(damaged)
            with pytest.raises(DamagedError, match=str(tmp_path / "0")):
                read_shard(save, 0)


def test_an_export_joins_a_pipelines_stages_and_names_what_differs(tmp_path):
    def stage(rank):
        return {"model": {f"layer{rank}": rank}, "seed": rank, "loss": torch.tensor(torch.nan)}

    state, differing = whole_state(saved(tmp_path, stage(0), stage(1)))
    assert state["model"] == {"layer0": 0, "layer1": 1} and state["torchft"] == {"step": 3}
    assert (state["seed"], differing) == ({"rank-0": 0, "rank-1": 1}, ["seed"])
