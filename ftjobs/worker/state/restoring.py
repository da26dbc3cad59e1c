"""Gives the script the newest saved state, as a heal would, before it begins to train.

The file is read when the Manager is made. But only the script knows when its loaders are ready, so
the state is loaded at the first sign of that: it asks for its step, or runs a module. It is loaded
once more before the first step if the script has put other weights in its place.
"""

import contextlib
import re
import threading
from typing import Any

import torch

from ftjobs.model import worker_messages as messages
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.state import encoding
from ftjobs.worker.state.encoding import Encoded, Piece
from ftjobs.worker.state.measures import measure
from ftjobs.worker.state.registered import RegisteredState, leaves
from ftjobs.worker.state.resharding import resharded
from ftjobs.worker.state.save_finder import find_save

# A loop that looks at its step only after a round can end all the same.
_FINALE_ROUNDS = 3
_OPTIMIZERS_STATE = re.compile(r"\.state\.\d+\.(exp_avg|momentum_buffer)$")


class Restore:
    def __init__(
        self,
        manager: Manager,
        link: AgentLink,
        state: RegisteredState,
        settings: messages.HookSettings,
    ) -> None:
        self._manager, self._link, self._state, self._settings = manager, link, state, settings
        self._thread = threading.current_thread()
        self._is_settled = self._is_loading = False
        self._loaded_weights: dict[str, int] | None = None
        self._rounds_skipped = 0
        self._moments: set[str] = set()
        self._save, self._saved, self._misfit = find_save(manager, link, settings.restore_from)
        hooks = torch.nn.modules.module
        self._hook = self._saved and hooks.register_module_forward_pre_hook(self._before_forward)

    def load_if_ready(self) -> None:
        """The script asks for its step, maybe before its loaders can work."""
        if not self._is_settled and threading.current_thread() is self._thread:
            with contextlib.suppress(Exception):  # a lasting error is raised before the first step
                self._load_if_needed(check_weights=False)

    def settle(self) -> None:
        """The script begins its first step."""
        if self._is_settled:
            return
        self._load_if_needed(check_weights=True)
        step = self._manager.public.state_dict()["step"]
        if self._saved and self._is_wanted(step) and self._loaded_weights is None:
            saved, registered = sorted(self._saved.keys), sorted(self._state.keys)
            self._misfit = f"it has the keys {saved}, and the script registers {registered}"
        if self._save and self._misfit and step < self._save.step:
            problem = f"the saved state of step {self._save.step} does not fit: {self._misfit}"
            if step == 0:
                raise SystemExit(f"ftjobs: {problem}")
            self._link.warn(f"{problem}; the script's own checkpoint of step {step} is used")
        if self._settings.verify_every and self._settings.final_step is None:
            self._require_the_optimizer()
        if self._hook:
            self._hook.remove()
        self._is_settled, self._saved = True, None

    def skips_round(self) -> bool:
        """A finale commits nothing. If it gives up, the round goes to the runner, which ends it."""
        final_step = self._settings.final_step
        if final_step is None or self._manager.public.current_step() < final_step:
            return False
        self._rounds_skipped += 1
        return self._rounds_skipped <= _FINALE_ROUNDS

    def undo_skipped_round(self, committed: bool) -> None:
        """Its forward passes and local steps have changed the state."""
        if self._rounds_skipped and self._save and self._loaded_weights is not None:
            self._load(encoding.read_shard(self._save, self._manager.rank))

    def _require_the_optimizer(self) -> None:
        """All groups would lose it alike, so no comparison could tell."""
        if self._moments and (lost := self._moments - dict(leaves(self._state.read())).keys()):
            problem = f"the script registers {min(lost)}, but its loader does not load it"
            raise SystemExit(f"ftjobs: {problem}; load the optimizer's state too")

    def _before_forward(self, module: Any, inputs: Any) -> None:
        """The last safe moment, for a script that begins its step after the forward pass."""
        if torch.compiler.is_compiling() or threading.current_thread() is not self._thread:
            return
        with contextlib.suppress(Exception):
            self._load_if_needed(check_weights=True)
        if self._hook and self._loaded_weights is not None and not self._is_loading:
            self._hook.remove()

    def _is_wanted(self, scripts_step: int) -> bool:
        return self._save is not None and (
            scripts_step <= self._save.step or self._settings.doubts_checkpoints
        )

    def _load_if_needed(self, check_weights: bool) -> None:
        if self._is_loading:  # a loader may ask for the step, or run a module
            return
        counters, saved = self._manager.public.state_dict(), self._saved
        if self._settings.doubts_checkpoints and not self._settings.restore_from:
            self._manager.public.load_state_dict(counters | {"step": 0})  # so that it heals
        if not (saved and self._is_wanted(counters["step"])):
            return
        if set(saved.keys) != set(self._state.keys):
            self._loaded_weights = None
            return
        is_in_place = self._loaded_weights is not None and counters == saved.counters
        self._is_loading = True
        try:
            if not is_in_place or (check_weights and self._weights() != self._loaded_weights):
                self._load(saved)
                self._loaded_weights = self._weights()
        finally:
            self._is_loading = False

    def _load(self, saved: Encoded) -> None:
        by_key = self._decode_shards(saved) if saved.is_sharded else saved.decode()
        self._moments = {name for name, _ in leaves(by_key) if _OPTIMIZERS_STATE.search(name)}
        self._state.load(by_key)
        self._manager.public.load_state_dict(saved.counters)
        if self._settings.final_step is not None:
            self._manager.stand_alone()

    def _weights(self) -> dict[str, int]:
        """Only matrices, because a forward pass changes statistics and a loader's position."""
        found = leaves(self._state.read())
        matrices = {n: v for n, v in found if torch.is_tensor(v) and v.ndim > 1}
        return {name: each.bits for name, each in measure(matrices).items()}

    def _decode_shards(self, saved: Encoded) -> dict[str, Any]:
        from torch.distributed.tensor import DTensor

        own = (value for _, value in leaves(self._state.read()) if encoding.is_sharded(value))
        meshes = {encoding.describe_mesh(tensor): tensor.device_mesh for tensor in own}

        def assemble(piece: Piece) -> Any:
            mesh = meshes.get(piece.mesh) or _no_mesh(piece)
            whole: dict[str, Any] = {"shape": torch.Size(piece.shape), "stride": piece.stride}
            return DTensor.from_local(piece.values, mesh, piece.placements, **whole)

        def mesh_of_any_size(piece: Piece) -> Any:
            shape, names = piece.mesh
            alike = [
                m for m in meshes.values() if (m.ndim, m.mesh_dim_names) == (len(shape), names)
            ]
            return alike[0] if len(alike) == 1 else _no_mesh(piece)

        if self._save and len(self._save.shards) != self._manager.ranks:
            return resharded(self._save, mesh_of_any_size)
        return saved.decode(assemble)


def _no_mesh(piece: Piece) -> Any:
    mesh = f"a mesh of shape {list(piece.mesh[0])}"
    raise SystemExit(f"ftjobs: the saved state is sharded over {mesh}, which the script lacks")
