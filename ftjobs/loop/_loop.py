"""The loop as the script sees it."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ftjobs.history.files import replacing
from ftjobs.loop import _refusals
from ftjobs.loop._feed import Feed
from ftjobs.loop._plan import Plan
from ftjobs.loop._ranks import init
from ftjobs.loop._rounds import Rounds
from ftjobs.loop._state import State
from ftjobs.loop._step import Step
from ftjobs.loop._team import Team
from ftjobs.model import worker_messages as messages
from ftjobs.worker.state.encoding import is_sharded
from ftjobs.worker.state.registered import local_shard


class Loop:
    """Trains `model` with whichever groups are present.

    `state` maps names to anything else that has `state_dict` and `load_state_dict`. With `exact`,
    the weights' bits do not depend on who computed what. `seed` sets the order of the samples and
    each micro-batch's random numbers. `timeout_secs` limits a wait for other groups in a step.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        scheduler: Any = None,
        scaler: Any = None,
        state: Mapping[str, Any] | None = None,
        exact: bool = False,
        seed: int = 0,
        timeout_secs: float = 60,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError("Loop takes one nn.Module; put several into an nn.ModuleDict")
        device, self._exact, self._seed = init(), exact, int(seed)
        owners = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
        self._state = State(owners, state or {})
        parameters = self._state.parameters()
        _refusals.check_model(model, dist.get_world_size())
        _refusals.check_parameters(model, parameters, dist.get_world_size(), exact)
        meshes = {each.device_mesh.device_type for each in parameters if is_sharded(each)}
        if not meshes or device.type not in meshes:  # FSDP may keep its shards on the CPU
            device = parameters[0].device
        self._team = Team(device, bool(meshes), timeout_secs)
        self._team.manager.is_exact = exact
        self._start_the_ranks_alike(parameters)
        self._scale = scaler.scale if scaler else lambda loss: loss
        # A scaler cannot step before it has scaled a loss, and a rank may get no micro-batch.
        self._scale(torch.zeros((), device=device))
        self._state.register(self._team.manager)
        self._rounds: Rounds | None = None
        self._wants_to_stop = False
        # What the runner believes.
        self._leads = self._team.group == 0

    @property
    def is_leader(self) -> bool:
        """True on one rank of the whole run. It moves only when that rank is lost."""
        team, state = self._team, self._state
        leads = state.progress.leader == team.group and not state.is_stale
        return team.rank == 0 and (leads or team.manager.final_step is not None)

    def steps(
        self,
        dataset: Any,
        *,
        batch_size: int,
        micro_batch_size: int,
        epochs: int | None = None,
        max_steps: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
    ) -> Iterator[Step]:
        """The steps that are left. `batch_size` is that of the whole run.

        With neither `epochs` nor `max_steps`, it goes on until it is stopped. The arguments from
        `shuffle` on are DataLoader's.
        """
        if self._rounds:
            raise _refusals.misuse("call loop.steps() once, and give it `epochs`")
        sizes = _refusals.length_of(dataset), batch_size, micro_batch_size
        self._plan = plan = Plan(*sizes, epochs, max_steps, shuffle, drop_last, self._seed)
        _refusals.check_plan(plan)
        feed = Feed(
            *(dataset, plan, self._team.device, collate_fn),
            num_workers=num_workers,
            pin_memory=pin_memory,
            prefetch_factor=prefetch_factor,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
        )
        self._rounds = Rounds(self._state, self._team, plan, feed, self._exact)
        return self._steps(self._rounds)

    def stop(self) -> None:
        """Any rank may call it. All end after the same step."""
        self._wants_to_stop = True

    def save(self, value: Any, path: str | os.PathLike[str]) -> None:
        """Every rank calls it. The leader writes the file, whole or not at all."""
        value = _made_whole(value, keep=self.is_leader)
        if self.is_leader:
            (path := Path(path).resolve()).parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, mode=0o666) as file:
                torch.save(value, file)

    def _steps(self, rounds: Rounds) -> Iterator[Step]:
        optimizers = (each for each in self._state.optimizers if isinstance(each, Optimizer))
        hooks = [each.register_step_pre_hook(self._refuse_an_early_step) for each in optimizers]
        try:
            while rounds.begin(self._wants_to_stop):
                logged: dict[str, Any] = {}
                try:
                    yield Step(rounds, self._scale, logged)
                finally:
                    self._tell_who_leads()
                    self._tell_the_curves(rounds, logged)
                if rounds.is_inside_a_step:
                    raise _refusals.too_early("the next step can begin only")
        finally:
            self._tell_who_leads()
            rounds.close()
            for hook in hooks:
                hook.remove()
        self._team.manager.shutdown()

    def _start_the_ranks_alike(self, parameters: list[Any]) -> None:
        """As PyTorch's DDP does. torchft does the same for the groups."""
        buffers = (each for model in self._state.models for each in model.buffers())
        for tensor in [*parameters, *buffers] if self._team.ranks > 1 else ():
            if not is_sharded(tensor):
                values = tensor.detach().reshape(-1).contiguous().to(self._team.device)
                dist.broadcast(values.view(torch.uint8), 0)
                tensor.detach().copy_(values.view(tensor.shape))

    def _tell_who_leads(self) -> None:
        if self._team.rank == 0 and self.is_leader != self._leads:
            self._leads = self.is_leader
            self._team.manager.tell(messages.Leads(self._leads))

    def _tell_the_curves(self, rounds: Rounds, logged: dict[str, Any]) -> None:
        manager, numbers = self._team.manager, {"loss": rounds.loss, **logged}
        if self.is_leader and not rounds.is_inside_a_step:
            values = {name: float(local_shard(value)) for name, value in numbers.items()}
            manager.tell(messages.Logged(manager.current_step(), values))

    def _refuse_an_early_step(self, *_: Any) -> None:
        if self._rounds and self._rounds.is_inside_a_step:
            raise _refusals.too_early("call optimizer.step()")


def _made_whole(value: Any, keep: bool) -> Any:
    """One tensor at a time, so that only the leader needs room for all."""
    if is_sharded(value):
        whole = value.detach().full_tensor()
        return whole.cpu() if keep else None
    if isinstance(value, dict):
        (value := copy.copy(value)).update({k: _made_whole(v, keep) for k, v in value.items()})
    elif type(value) in (list, tuple):
        return type(value)(_made_whole(each, keep) for each in value)
    return value
