"""Recipes for torchtitan 0.4 that take a group's identity from the environment."""

import os
from dataclasses import replace

from torchtitan.experiments.torchft.checkpoint import TorchFTCheckpointManager
from torchtitan.experiments.torchft.trainer import FaultTolerantTrainer
from torchtitan_recipes.torchft.llama3 import llama3_torchft_replica_0

from ftjobs.worker.adapter.titan.v0_4 import adapt

STEPS_PER_SYNC = 5


def llama3() -> FaultTolerantTrainer.Config:
    """torchtitan's debug-size Llama 3, sharded over however many GPUs the group has."""
    stock = llama3_torchft_replica_0()
    # A rank waiting for other groups must give up before its own group's watchdog fires.
    watchdog_secs = 2 * stock.fault_tolerance.timeout_ms // 1000
    return join_run(
        replace(
            stock,
            parallelism=replace(stock.parallelism, data_parallel_shard_degree=-1),
            comm=replace(stock.comm, train_timeout_seconds=watchdog_secs),
            profiler=replace(stock.profiler, enable_profiling=False),
            checkpointer=TorchFTCheckpointManager.Config(interval=20, last_save_model_only=False),
        )
    )


def join_run(config: FaultTolerantTrainer.Config) -> FaultTolerantTrainer.Config:
    """`config` as this group of the run. End a recipe of your own with it."""
    method = os.environ.get("FTJOBS_SEMI_SYNC_METHOD") or None
    fragments = int(os.environ.get("FTJOBS_NUM_FRAGMENTS", 2)) if method == "diloco" else 1
    fault_tolerance = replace(
        config.fault_tolerance,
        enable=True,
        replica_id=int(os.environ["REPLICA_GROUP_ID"]),
        group_size=int(os.environ["NUM_REPLICA_GROUPS"]),
        min_replica_size=int(os.environ.get("FTJOBS_MIN_REPLICAS", 1)),
        process_group=os.environ.get("FTJOBS_PROCESS_GROUP") or "nccl",
        semi_sync_method=method,
        num_fragments=fragments,
        sync_steps=STEPS_PER_SYNC * fragments,
    )
    # Never None: it is the checkpointer that registers the state which groups heal from.
    checkpointer = replace(
        config.checkpointer or TorchFTCheckpointManager.Config(last_save_model_only=False),
        folder=os.path.abspath(os.environ["FTJOBS_CHECKPOINT_DIR"]),
    )
    return adapt(replace(config, fault_tolerance=fault_tolerance, checkpointer=checkpointer))
