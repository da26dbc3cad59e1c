"""`transformers.Trainer` on the loop. See docs/loop.md."""

import math
import os
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers.trainer_utils import TrainOutput, speed_metrics

from ftjobs.loop import _hf_checkpoints as checkpoints
from ftjobs.loop._hf_state import TrainersProgress
from ftjobs.loop._loop import Loop
from ftjobs.loop._ranks import init
from ftjobs.loop._refusals import length_of
from ftjobs.loop._step import Step

__all__ = ["Trainer"]

# Trainer has no public way to replace its loop, and keep all that is around it.
_PRIVATE = ("_inner_training_loop", "_maybe_log_save_evaluate", "_evaluate", "_load_best_model")
_UNSUPPORTED = ("deepspeed", "fsdp", "parallelism_config", "auto_find_batch_size")
_CHOOSE_THE_SAMPLES = ("get_train_dataloader", "_get_train_sampler")


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """It takes the same arguments, and `exact` as `Loop` does."""

    def __init__(self, *args: Any, exact: bool = False, **kwargs: Any) -> None:
        if lacking := [name for name in _PRIVATE if not hasattr(transformers.Trainer, name)]:
            version = transformers.__version__
            raise ImportError(f"ftjobs does not fit transformers {version}: no {lacking[0]}")
        self._exact = exact
        self._loop: Loop | None = None
        self._callbacks_know_it_leads: bool | None = None
        super().__init__(*args, **kwargs)

    def is_world_process_zero(self) -> bool:
        """True on the leader alone."""
        if self._loop:
            return self._loop.is_leader
        return all(int(os.environ.get(name, 0)) == 0 for name in ("REPLICA_GROUP_ID", "RANK"))

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            super().save_model(*args, **kwargs)

    def _inner_training_loop(self, *_: int, **given: Any) -> TrainOutput:
        self._refuse_what_it_cannot_do(given["trial"])
        self._ignored_keys, self._began_at = given["ignore_keys_for_eval"], time.time()
        steps = self._make_the_loop(given["resume_from_checkpoint"])
        progress, trained = self._progress, 0
        for step in steps:
            self._begin_the_callbacks()
            self._train(step)
            self._report(step)
            trained += 1
        self._begin_the_callbacks()
        checkpoints.write_if_owed(self, progress.owed_checkpoint)

        loss = progress.total_loss() / max(1, self.state.global_step)
        samples = trained * progress.plan.batch_size
        metrics = speed_metrics("train", self._began_at, samples, trained) | {"train_loss": loss}
        self.log(metrics)
        if self.args.load_best_model_at_end and checkpoints.has_a_better_one(self.state):
            self._load_best_model()
        self._call("on_train_end")
        if self.neftune_noise_alpha is not None:
            self.neftune_hook_handle.remove()
        self.is_in_train = False
        return TrainOutput(self.state.global_step, loss, metrics)

    def _refuse_what_it_cannot_do(self, trial: object) -> None:
        args, stock = self.args, transformers.Trainer
        order = getattr(args, "train_sampling_strategy", "random")
        found = {name: getattr(args, name, None) for name in _UNSUPPORTED} | {
            "a second call of train()": self._loop,
            "hyperparameter_search": trial,
            "several GPUs in one process": args.n_gpu > 1,
            "include_num_input_tokens_seen": args.include_num_input_tokens_seen != "no",
            f"train_sampling_strategy={order}": order not in ("random", "sequential"),
        }
        for name in _CHOOSE_THE_SAMPLES:
            found[f"your own {name}"] = getattr(type(self), name) is not getattr(stock, name)
        if what := next((name for name, is_there in found.items() if is_there), None):
            raise ValueError(f"ftjobs' Trainer cannot train with {what}")
        length_of(self.train_dataset)

    def _make_the_loop(self, resume_from: str | None) -> Any:
        args, loader = self.args, self.get_train_dataloader()
        # The loop weighs each micro-batch by its own tokens.
        args.average_tokens_across_devices, self.current_gradient_accumulation_steps = False, 1
        init()
        # This adds autocast and torch.compile, and no DDP.
        self.model_wrapped = self.accelerator.prepare_model(self.model, evaluation_mode=True)
        self.create_optimizer()
        self._scaler = self.accelerator.scaler or torch.amp.GradScaler("cpu", enabled=False)
        self._progress = progress = TrainersProgress(self)
        self._loop = loop = Loop(
            *(self.model, self.optimizer),
            scaler=self._scaler,
            state={"trainer": progress},
            exact=self._exact,
            seed=args.seed if args.data_seed is None else args.data_seed,
        )
        steps = loop.steps(
            loader.dataset,
            batch_size=args.per_device_train_batch_size,
            micro_batch_size=args.per_device_train_batch_size,
            shuffle=getattr(args, "train_sampling_strategy", "random") == "random",
            drop_last=args.dataloader_drop_last,
            collate_fn=loader.collate_fn,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and torch.cuda.is_available(),
            prefetch_factor=args.dataloader_prefetch_factor,
        )
        progress.begin(loop._plan, dist.get_world_size() * loop._team.manager.first_group_count)
        self.callback_handler.train_dataloader = loader
        if resume_from:
            checkpoints.load(self, Path(resume_from))
            loop._state.progress.position = progress.take_the_loaded_state()
            loop._state.progress.order = loop._plan.order
        return steps

    def _begin_the_callbacks(self) -> None:
        """Once more in a process that becomes the leader, so that it opens its logs."""
        leads = self.state.is_world_process_zero = self.is_world_process_zero()
        is_first = self._callbacks_know_it_leads is None
        if is_first or (leads and not self._callbacks_know_it_leads):
            self._callbacks_know_it_leads = leads
            self._call("on_train_begin")
        if is_first and self.args.eval_on_start and self.state.global_step == 0:
            self._evaluate(None, self._ignored_keys, skip_scheduler=True)

    def _train(self, step: Step) -> None:
        args, scaler, optimizer = self.args, self._scaler, self.optimizer
        if self._progress.steps_into_the_epoch() == 0:
            self._call("on_epoch_begin")
        self._call("on_step_begin")
        for inputs in step:
            self._pass_backward(step, inputs)
        self._begin_the_callbacks()
        # The weights are still the last step's, whose checkpoint a lost leader may still owe.
        checkpoints.write_if_owed(self, self._progress.owed_checkpoint)
        scaler.unscale_(optimizer)
        limit = args.max_grad_norm if args.max_grad_norm > 0 else math.inf
        self._grad_norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit)
        self._call("on_pre_optimizer_step")
        scale, self._rate = scaler.get_scale(), float(optimizer.param_groups[0]["lr"])
        scaler.step(optimizer)
        scaler.update()
        self._call("on_optimizer_step")
        follows_a_metric = type(self.lr_scheduler).__name__ in ("ReduceLROnPlateau", "GreedyLR")
        if scaler.get_scale() >= scale and not follows_a_metric:
            self.lr_scheduler.step()

    def _pass_backward(self, step: Step, inputs: Any) -> None:
        """Through `training_step`, which a subclass may have changed."""
        _, tokens = self.get_batch_samples(iter([inputs]), 1, self.args.device)
        weight = None if getattr(self, "loss_is_scaled_for_ga", None) is False else tokens
        self.accelerator.backward = lambda loss, **_: step.backward(loss, weight)
        try:
            self.training_step(self.model_wrapped, inputs, tokens)
        finally:
            del self.accelerator.backward

    def _report(self, step: Step) -> None:
        assert self._loop is not None
        self._progress.count(step)
        step.log(grad_norm=self._grad_norm, learning_rate=self._rate)
        ends_an_epoch = self._progress.steps_into_the_epoch() == 0
        self._call("on_step_end")
        self._log_evaluate_and_save(step)
        if self.control.should_epoch_stop and not ends_an_epoch:
            raise ValueError("ftjobs' Trainer cannot end an epoch early, as a callback has asked")
        if ends_an_epoch or self.control.should_training_stop:
            self._call("on_epoch_end")
            self._log_evaluate_and_save(step)
        if self.control.should_training_stop:
            self._loop.stop()

    def _log_evaluate_and_save(self, step: Step) -> None:
        self._maybe_log_save_evaluate(
            *(self._progress.unlogged_loss, self._grad_norm, self.model_wrapped, None, step.epoch),
            *(self._ignored_keys, self._began_at),
            learning_rate=self._rate,
        )

    def _save_checkpoint(self, *_: Any, **__: Any) -> None:
        self._progress.owed_checkpoint = self.state.global_step
        checkpoints.write(self)

    def _call(self, event: str) -> None:
        self.control: Any = getattr(self.callback_handler, event)(
            self.args, self.state, self.control
        )
