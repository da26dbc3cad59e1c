"""What is done with a torchtitan checkpoint that no longer fits."""

from types import SimpleNamespace

import pytest

from ftjobs.worker.adapter.titan.training import Training


def test_dilocos_state_for_other_ranks_is_refused_until_it_is_deleted(tmp_path):
    (saved := tmp_path / "diloco-in-2-rank-0-of-4.pt").touch()
    training = Training.__new__(Training)
    training._diloco_file = lambda step: tmp_path / "diloco-in-2-rank-0-of-8.pt"
    training._manager = SimpleNamespace(register_state_dict_fn=lambda *_: None)
    with pytest.raises(SystemExit, match="another number of ranks or fragments"):
        training._restore_diloco_as_it_registers(step=10)
    saved.unlink()
    training._restore_diloco_as_it_registers(step=10)
