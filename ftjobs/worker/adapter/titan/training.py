"""What both versions of torchtitan need: steps that follow the commits, and whole checkpoints.

torchft heals a group only if its count of commits is behind. So two groups with the same count must
have the same state, even if one has lived through failed steps and the other read a checkpoint.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torchft.local_sgd import DiLoCo

from ftjobs.worker.adapter import patching
from ftjobs.worker.adapter.titan.data_positions import DataPositions


def end_on_a_sync(config: Any) -> None:
    """Steps after the last sync would leave each group with weights of its own."""
    if config.fault_tolerance.semi_sync_method:
        steps = _round_up(config.training.steps, config.fault_tolerance.sync_steps)
        if steps != config.training.steps:
            print(f"ftjobs: training for {steps} steps, so that the last one is a sync")
            config.training.steps = steps


class Training:
    """Make it once the trainer is built, and before that loads a checkpoint."""

    def __init__(self, checkpointer: Any, metrics: Any, trainer_module: Any) -> None:
        self._checkpointer, self._manager = checkpointer, checkpointer.ft_manager
        self._counters = checkpointer.states["train_state"]
        self._semi_sync: Any = None
        self._steps_per_commit = self._fragments = 1
        self._steps_since_vote = 0
        # The outcome of this step's vote. Under semi-sync most steps have none.
        self._committed: bool | None = None
        self._diloco_savers: dict[str, Callable[[], Any]] = {}
        patching.wrap(trainer_module, "maybe_semi_sync_training", self._begin)
        patching.wrap(checkpointer, "save", self._save)
        patching.wrap(metrics, "log", self._log)
        patching.wrap(self._manager, "should_commit", self._note_vote)
        # torchtitan caches the optimizer's state, with the first step's learning rate in it.
        optimizers = checkpointer.states["optimizer"]
        patching.before(optimizers, "state_dict", optimizers.init_cache_state_dict)

    def average_loss(self, loss: torch.Tensor) -> None:
        """Over the groups, in place, for the log.

        torchtitan reduces it after the vote, where a failure goes unnoticed, and only in steps that
        it logs, on which a group that has just healed can disagree.
        """
        if not self._semi_sync:
            self._manager.allreduce(getattr(loss, "_local_tensor", loss).detach()).wait()

    def count_step(self) -> None:
        """Call it once the optimizer and the schedule have stepped. A failed vote is taken back."""
        self._steps_since_vote = (self._steps_since_vote + 1) % self._steps_per_commit
        if self._steps_since_vote:
            self._committed = None
        step = self._manager.current_step() * self._steps_per_commit + self._steps_since_vote
        counted = self._counters.state_dict()
        tokens = counted["ntokens_seen"]
        if self._committed is False:
            tokens = tokens * step // (step + self._steps_per_commit)
            self._move_schedule(-self._steps_per_commit)
        if counted != (right := counted | {"step": step, "ntokens_seen": tokens}):
            self._counters.load_state_dict(right)

    def _begin(self, make_semi_sync: Callable[..., Any], settings: Any, **kwargs: Any) -> Any:
        """torchtitan has loaded its checkpoint, if it has one, and is about to train."""
        step = self._counters.state_dict()["step"]
        self._fragments = getattr(settings, "num_fragments", 1)
        self._restore_diloco_as_it_registers(step)
        context = make_semi_sync(settings, **kwargs)
        if steps := getattr(context, "_sync_every", None):
            self._semi_sync, self._steps_per_commit = context, steps
        # Its checkpoints lack the Manager's state, so a resumed group would offer step 0.
        commits = step // self._steps_per_commit
        self._manager.load_state_dict(self._manager.state_dict() | {"step": commits})
        # Asking for the step loads the state that ftjobs has saved, if that is no older.
        commits = self._manager.current_step()
        if self._counters.state_dict()["step"] != step:
            self._go_back_to(commits * self._steps_per_commit)
        self._move_schedule(0)

        checkpointer = self._checkpointer
        if hasattr(checkpointer, "interval"):  # 0.2.2 has none if it saves nothing at all
            checkpointer.interval = _round_up(checkpointer.interval, self._steps_per_commit)
        if checkpointer.enable_ft_dataloader_checkpoints:
            self._keep_data_positions(settings, commits)
        return context

    def _go_back_to(self, step: int) -> None:
        """A saved state has counted the step that was under way, and any since the last sync."""
        counted = self._counters.state_dict()
        done = self._checkpointer.states["lr_scheduler"].schedulers[0].last_epoch
        tokens = counted["ntokens_seen"] * step // max(done, step, 1)
        self._counters.load_state_dict(counted | {"step": step, "ntokens_seen": tokens})
        self._move_schedule(step - done)

    def _keep_data_positions(self, fault_tolerance: Any, commits: int) -> None:
        checkpointer, manager = self._checkpointer, self._manager
        positions = DataPositions(
            checkpointer.states["dataloader"],
            fault_tolerance,
            Path(checkpointer.folder),
            commits_per_checkpoint=checkpointer.interval // self._steps_per_commit,
            checkpoints_kept=checkpointer.keep_latest_k,
        )
        will_heal = os.environ.get("FTJOBS_WILL_HEAL") == "1"
        positions.restore(None if will_heal else commits)
        checkpointer._ft_save = lambda step: None
        patching.before(
            manager, "should_commit", lambda: positions.save(manager.current_step() + 1)
        )

    def _note_vote(self, vote: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        self._committed = vote(*args, **kwargs)
        return self._committed

    def _move_schedule(self, steps: int) -> None:
        """It also gives the optimizer the schedule's rate, whatever a checkpoint held."""
        for schedule in self._checkpointer.states["lr_scheduler"].schedulers:
            schedule.last_epoch += steps
            factors = (factor(schedule.last_epoch) for factor in schedule.lr_lambdas)
            schedule._last_lr = [a * b for a, b in zip(schedule.base_lrs, factors, strict=True)]
            for group, rate in zip(schedule.optimizer.param_groups, schedule._last_lr, strict=True):
                group["lr"] = rate

    def _log(self, log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._committed is not False:
            log(*args, **kwargs)

    def _save(self, save: Callable[..., Any], step: int, last_step: bool = False) -> Any:
        """Only right after a commit, because only then is one group's state that of all."""
        if not self._committed:
            return False
        if last_step and isinstance(self._semi_sync, DiLoCo):
            # All fragments but the one just synced have this group's own steps in them.
            self._semi_sync._restore_parameters()
        if self._manager.participating_rank() != 0:
            return False
        if self._diloco_savers and self._checkpointer._should_save(step, last_step):
            path = self._diloco_file(step)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:  # torchtitan marks the folder as whole after this
                torch.save({key: read() for key, read in self._diloco_savers.items()}, file)
                file.flush()
                os.fsync(file.fileno())
        return save(step, last_step)

    def _restore_diloco_as_it_registers(self, step: int) -> None:
        """torchtitan's checkpoints lack DiLoCo's shared weights and its outer optimizer."""
        saved = {}
        if step and (path := self._diloco_file(step)).exists():
            saved = torch.load(path, weights_only=False)
        elif step and (other := next(path.parent.glob("diloco-in-*.pt"), None)):
            raise SystemExit(
                f"ftjobs: {other} is for another number of ranks or fragments. Go back to those, "
                "or delete the files like it to start DiLoCo's outer optimizer afresh"
            )

        def register(original: Callable[..., None], key: str, load: Any, read: Any) -> None:
            original(key, load, read)
            self._diloco_savers[key] = read
            if key in saved:
                load(saved.pop(key))

        patching.wrap(self._manager, "register_state_dict_fn", register)

    def _diloco_file(self, step: int) -> Path:
        """It has this rank's shards, so it fits only a model that is split alike."""
        name = f"diloco-in-{self._fragments}-rank-{dist.get_rank()}-of-{dist.get_world_size()}.pt"
        return Path(self._checkpointer._create_checkpoint_id(step), name)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
