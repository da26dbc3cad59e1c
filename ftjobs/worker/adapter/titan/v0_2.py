"""Runs torchtitan 0.2.2's fault-tolerant trainer, with what is particular to that version."""

import os
from collections.abc import Callable
from typing import Any

from torchtitan.components.ft import FTManager
from torchtitan.experiments.ft import train as ft_train
from torchtitan.train import main

from ftjobs.worker.adapter import patching
from ftjobs.worker.adapter.titan.data_positions import keep_the_split
from ftjobs.worker.adapter.titan.training import Training, end_on_a_sync


def make_trainer(config: Any) -> Any:
    end_on_a_sync(config)
    checkpoints = os.path.join(config.job.dump_folder, config.checkpoint.folder)
    keep_the_split(checkpoints, config.fault_tolerance)
    trainer = ft_train.FTTrainer(config)
    if config.checkpoint.create_seed_checkpoint or not config.fault_tolerance.enable:
        return trainer
    # A healer then loads before its forward pass, and its source is read between two steps.
    trainer.ft_manager.manager._use_async_quorum = False
    training = Training(trainer.checkpointer, trainer.metrics_processor, ft_train)

    def forward_backward(compute: Callable[..., Any], **batch: Any) -> Any:
        training.average_loss(loss := compute(**batch))
        return loss

    def step_schedule(step: Callable[[], None]) -> None:
        step()
        training.count_step()

    FTManager.loss_sync_pg = None  # it would log the sum over the groups
    patching.wrap(trainer, "forward_backward_step", forward_backward)
    patching.wrap(trainer.lr_schedulers, "step", step_schedule)
    if config.checkpoint.enable:
        _load_initial_weights_into_an_empty_folder(trainer.checkpointer)
    return trainer


def _load_initial_weights_into_an_empty_folder(checkpointer: Any) -> None:
    """torchtitan reads `initial_load_path` only if its folder is missing, and ftjobs makes it."""

    def load(original: Callable[..., bool], step: int = -1) -> bool:
        folder = checkpointer.folder
        if step == -1 and checkpointer._find_load_step() == -1:
            checkpointer.folder = os.path.join(folder, "no-checkpoint-yet")
        try:
            return original(step)
        finally:
            checkpointer.folder = folder

    patching.wrap(checkpointer, "load", load)


if __name__ == "__main__":
    main(make_trainer)
