"""The adapter's own rules."""

from types import SimpleNamespace

import torch

from ftjobs.worker.adapter import patching, requirements
from tests.private_names import private_names


def test_a_second_wrap_keeps_the_first():
    class Owner:
        def calls(self):
            return []

    for name in ("first", "second"):
        patching.wrap(Owner, "calls", lambda inner, owner, name=name: [*inner(owner), name])
    assert Owner().calls() == ["first", "second"]


def test_a_missing_name_turns_off_only_the_feature_that_needs_it(monkeypatch):
    manager = SimpleNamespace(_pg=None, _checkpoint_transport=None)
    manager.allreduce = lambda tensor, reduce_op: None
    assert requirements.first_missing(manager) == "manager._client"
    assert requirements.first_missing(manager, "gradient-guard") is None
    monkeypatch.delattr(torch.amp.GradScaler, "_lazy_init_scale_growth_tracker")
    assert "_lazy_init" in requirements.first_missing(manager, "gradient-guard")
    assert requirements.first_missing(manager, "checkpoints") is None


def test_the_lint_finds_a_private_name_however_it_is_spelt():
    source = "from torch._C import _a\nm._b, self._own, self._own._c, getattr(m, '_d'), m.__doc__"
    assert {name for _, name in private_names(source)} == {"_C", "_a", "_b", "_c", "_d"}
