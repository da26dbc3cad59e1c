"""Runs the test trainer under Ray Train's TorchftConfig. It needs an environment with Ray."""

import os
import runpy
import sys

os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_TRAIN_V2_ENABLED="1", OMP_NUM_THREADS="1")

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from ray.train.v2.torch.torchft_config import TorchftConfig

trainer, directory, groups = sys.argv[1], sys.argv[2], int(sys.argv[3])


def train() -> None:
    group = ray.train.get_context().get_world_rank()
    os.environ.update(REPLICA_GROUP_ID=str(group), RANK="0", WORLD_SIZE="1", RUST_LOG="warn")
    os.environ["TORCHELASTIC_RESTART_COUNT"] = "0"
    sys.argv = [trainer, "--step-secs=0.1"]
    with open(f"{directory}/{group}.log", "a", buffering=1) as sys.stdout:
        runpy.run_path(trainer, run_name="__main__")


ray.init(num_cpus=2 * groups + 2, include_dashboard=False, _node_ip_address="127.0.0.1")
TorchTrainer(
    train,
    scaling_config=ScalingConfig(num_workers=groups),
    torch_config=TorchftConfig(lighthouse_kwargs={"min_replicas": 1}, backend="gloo"),
    run_config=RunConfig(storage_path=directory, failure_config=FailureConfig(max_failures=-1)),
).fit()
