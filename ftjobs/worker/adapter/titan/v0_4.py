"""What is particular to torchtitan 0.4. A recipe's `join_run` applies it."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torchtitan.experiments.torchft import trainer as ft_trainer
from torchtitan.experiments.torchft.manager import TorchFTManager

from ftjobs.worker.adapter import patching
from ftjobs.worker.adapter.titan.data_positions import keep_the_split
from ftjobs.worker.adapter.titan.training import Training, end_on_a_sync


def adapt(config: Any) -> Any:
    patching.wrap(ft_trainer.FaultTolerantTrainer, "__init__", _build)
    patching.wrap(ft_trainer.FaultTolerantTrainer, "train", _train)
    TorchFTManager.loss_sync_pg = None  # see Training.average_loss
    training = config.training
    if not config.fault_tolerance.semi_sync_method:
        # The allreduce between groups is in the backward pass, and a graph's replay would skip it.
        training = replace(
            training, disable_cuda_graphs=True, cuda_graph_per_microbatch_group=False
        )
    # Otherwise a source reads its model during the forward pass, while FSDP has it half gathered.
    fault_tolerance = replace(config.fault_tolerance, use_async_quorum=False)
    return replace(config, training=training, fault_tolerance=fault_tolerance)


def _build(build: Callable[..., None], trainer: Any, config: Any) -> None:
    end_on_a_sync(config)
    checkpoints = os.path.join(config.dump_folder, config.checkpointer.folder)
    keep_the_split(checkpoints, config.fault_tolerance)
    build(trainer, config)


def _train(train: Callable[[Any], None], trainer: Any) -> None:
    engine = trainer.engine
    training = Training(engine.checkpointer, trainer.metrics_processor, ft_trainer)

    def forward_backward(compute: Callable[..., Any], **batches: Any) -> Any:
        result = compute(**batches)
        training.average_loss(result.loss)
        return result

    def step_optimizer(step: Callable[[], Any]) -> Any:
        """It ends by writing back the count from its start, even if a heal has brought another."""
        gradient_norm = step()
        training.count_step()
        return gradient_norm

    patching.wrap(engine, "forward_backward", forward_backward)
    patching.wrap(engine, "optim_step", step_optimizer)
    train(trainer)
