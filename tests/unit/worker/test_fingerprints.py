import pytest
import torch

from ftjobs.worker.state.fingerprints import fingerprint, not_finite


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8])
@pytest.mark.parametrize("size", [1, 7, 64])
def test_one_bit_in_any_value_changes_the_fingerprint(dtype, size):
    tensor = torch.arange(size).to(dtype)
    assert fingerprint(tensor) == fingerprint(tensor.clone())
    for byte in range(tensor.nbytes):
        flipped = tensor.clone()
        flipped.view(torch.uint8)[byte] ^= 1
        assert fingerprint(flipped)[0] != fingerprint(tensor)[0]


def test_equal_values_match_however_they_lie_in_memory():
    flat = torch.arange(9.0)
    assert fingerprint(flat[1:]) == fingerprint(flat[1:].clone())
    assert fingerprint(flat.view(3, 3).t()) == fingerprint(flat.view(3, 3).t().contiguous())


def test_entries_are_named_by_their_path():
    state = {"optimizer": {"groups": [{"lr": 0.1}], "step": torch.tensor(3.0)}, "w": torch.ones(2)}
    entries, tensors = fingerprint(state | {"empty": torch.ones(0), "opaque": object()})
    assert set(entries) == {"optimizer.groups.0.lr", "optimizer.step", "w", "empty"}
    assert tensors == ["w"]


def test_masks_and_metrics_may_be_infinite_but_weights_may_not():
    inf, nan = float("inf"), float("nan")
    values = {
        "mask": [0, -inf],
        "best": inf,
        "weight": [1, -inf],
        "buffer": [nan, 0],
        "ok": [1.0, 2],
    }
    state = {name: torch.tensor(each) for name, each in values.items()}
    assert not_finite(state, trained=["best", "weight", "ok"]) == ["weight", "buffer"]
