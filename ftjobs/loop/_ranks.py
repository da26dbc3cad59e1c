"""This rank's device, and the process group of its replica group's ranks."""

import os

import torch
import torch.distributed as dist


def init() -> torch.device:
    """Claims this rank's device and returns it, and joins the ranks of its group."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        number = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        device = torch.device("cuda", number % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            dist.init_process_group(backend)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return device


def sum_and_scatter(part: torch.Tensor, whole: torch.Tensor) -> None:
    # torch 2.13 has renamed this function and the next.
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(part, whole)


def gather(whole: torch.Tensor, part: torch.Tensor) -> None:
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(whole, part)
