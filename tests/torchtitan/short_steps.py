"""The recipe for torchtitan 0.4, made small enough for a CPU."""

import os

import torch
from torchtitan.experiments.torchft.llama3 import build_model_config

from ftjobs.examples.torchtitan_recipe import llama3

TOKENS = 16


def config():
    config = llama3()
    config.model = build_model_config("debugmodel", parallelism=config.parallelism, seq_len=TOKENS)
    config.model.local_compile_regions = []
    config.activation_remat = None  # it needs a newer torch
    config.dataloader.max_num_documents = TOKENS
    training = config.training
    training.max_context_length = training.num_tokens_per_microbatch_per_dp_rank = TOKENS
    training.steps = int(os.environ["STEPS"])
    if not torch.cuda.is_available():
        training.mixed_precision_param = "float32"
    config.checkpointer.interval, config.checkpointer.keep_latest_k = 10, 2
    config.checkpointer.initial_load_path = os.environ.get("PRETRAINED")
    return config
