"""What a Hugging Face Trainer has to heal and save, beside its model and its optimizer."""

import copy
import math
from dataclasses import asdict
from typing import Any

import torch
from transformers.trainer_callback import ExportableState, TrainerState

from ftjobs.loop._plan import Plan, Position
from ftjobs.loop._refusals import check_plan
from ftjobs.loop._step import Step

_SHARED = ("global_step", "epoch", "best_metric", "best_global_step", "best_model_checkpoint")
_TIMINGS = ("_runtime", "_per_second", "_time")


class TrainersProgress:
    def __init__(self, trainer: Any) -> None:
        self._trainer, args = trainer, trainer.args
        self._per_rank = args.per_device_train_batch_size * args.gradient_accumulation_steps
        self._makes_the_schedule = trainer.lr_scheduler is None
        self.unlogged_loss = torch.zeros((), device=args.device)
        # The latest step at which a checkpoint was due.
        self.owed_checkpoint: int | None = None

    def begin(self, plan: Plan, ranks: int) -> None:
        """The batch is that of all ranks at the start of training. A loaded state knows better."""
        trainer, self.plan = self._trainer, plan
        trainer.state = TrainerState(train_batch_size=trainer.args.per_device_train_batch_size)
        trainer.state.is_local_process_zero = trainer.is_local_process_zero()
        trainer._total_loss_scalar, trainer._globalstep_last_logged = 0.0, 0
        self._set_the_batch(self._per_rank * ranks)

    def count(self, step: Step) -> None:
        state, per_epoch = self._trainer.state, self._steps_per_epoch()
        state.global_step, state.epoch = step.number, step.number / per_epoch
        self.unlogged_loss += step.loss

    def steps_into_the_epoch(self) -> int:
        return int(self._trainer.state.global_step % self._steps_per_epoch())

    def total_loss(self) -> float:
        return float(self._trainer._total_loss_scalar + self.unlogged_loss)

    def take_the_loaded_state(self) -> Position:
        """For a Trainer's own checkpoint, which has no position but its step."""
        trainer = self._trainer
        done = trainer._globalstep_last_logged = trainer.state.global_step
        self._load_callbacks(trainer.state.stateful_callbacks)
        self._tell_the_state_its_length()
        epoch, steps = divmod(done, self._steps_per_epoch())
        return Position(done, epoch, steps * self.plan.batch_size)

    def callbacks(self) -> dict[str, Any]:
        return {name: each.state() for name, each in self._stateful_callbacks().items()}

    def state_dict(self) -> dict[str, Any]:
        """It is the same on all ranks, so it has no timings."""
        trainer, state = self._trainer, asdict(self._trainer.state)
        return {
            "batch": (self._per_rank, self.plan.batch_size),
            "scheduler": trainer.lr_scheduler.state_dict(),
            "state": {name: state[name] for name in _SHARED},
            "log_history": [
                {name: value for name, value in each.items() if not name.endswith(_TIMINGS)}
                for each in state["log_history"]
            ],
            "callbacks": self.callbacks(),
            "losses": (trainer._total_loss_scalar, float(self.unlogged_loss)),
            "logged_at": trainer._globalstep_last_logged,
            "owed_checkpoint": self.owed_checkpoint,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer, (per_rank, batch_size) = self._trainer, saved["batch"]
        if per_rank == self._per_rank and batch_size != self.plan.batch_size:
            self._set_the_batch(batch_size)
        trainer.lr_scheduler.load_state_dict(saved["scheduler"])
        vars(trainer.state).update(saved["state"], log_history=copy.deepcopy(saved["log_history"]))
        self._load_callbacks(saved["callbacks"])
        trainer._total_loss_scalar, unlogged = saved["losses"]
        self.unlogged_loss.fill_(unlogged)
        trainer._globalstep_last_logged = saved["logged_at"]
        self.owed_checkpoint = saved["owed_checkpoint"]

    def _steps_per_epoch(self) -> int:
        whole, rest = divmod(self.plan.samples, self.plan.batch_size)
        return whole + bool(rest and not self.plan.drop_last)

    def _set_the_batch(self, batch_size: int) -> None:
        """The number of steps follows from it, and the schedule from that."""
        trainer, args, plan = self._trainer, self._trainer.args, self.plan
        plan.batch_size, by_epochs = batch_size, args.max_steps < 0
        check_plan(plan)
        steps = args.num_train_epochs * self._steps_per_epoch() if by_epochs else args.max_steps
        plan.max_steps = math.ceil(steps)
        self._tell_the_state_its_length()
        if self._makes_the_schedule:
            groups, had_one = trainer.optimizer.param_groups, trainer.lr_scheduler is not None
            rates, trainer.lr_scheduler = [group["lr"] for group in groups], None
            trainer.create_scheduler(num_training_steps=plan.max_steps)
            for group, rate in zip(groups, rates, strict=True) if had_one else ():
                group["lr"] = rate  # a new schedule sets the first step's rate
        for name in ("model", "optimizer", "lr_scheduler"):
            setattr(trainer.callback_handler, name, getattr(trainer, name))

    def _tell_the_state_its_length(self) -> None:
        state, steps = self._trainer.state, self.plan.max_steps or 0
        state.max_steps, state.num_train_epochs = steps, math.ceil(steps / self._steps_per_epoch())
        state.compute_steps(self._trainer.args, steps)

    def _stateful_callbacks(self) -> dict[str, Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return {
            type(each).__name__: each for each in callbacks if isinstance(each, ExportableState)
        }

    def _load_callbacks(self, saved: dict[str, Any]) -> None:
        for name, callback in self._stateful_callbacks().items():
            vars(callback).update(saved.get(name, {}).get("attributes", {}))
