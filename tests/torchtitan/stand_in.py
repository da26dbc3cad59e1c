"""Supplies what torchtitan needs and this machine lacks. Import it before torchtitan.

That is a device, where there is no GPU, and a few names of a newer torch.
"""

import sys
from importlib.metadata import version
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import fsdp, pipelining

IS_0_4 = version("torchtitan") != "0.2.2"


def use_the_cpu():
    device = mock.Mock(**{"current_device.return_value": 0, "memory_stats.return_value": {}})
    device.get_device_name.return_value = "cpu"
    del device.device_count
    device.get_device_properties.return_value = SimpleNamespace(total_memory=1 << 30)
    with mock.patch.multiple(
        "torch._utils",
        _get_available_device_type=lambda: "cpu",
        _get_device_module=lambda _: device,
    ):
        import torchtitan.tools.utils  # noqa: F401

    # For a factor of its own, FSDP would choose a reduction that only NCCL has.
    def set_factor(module, factor, original=fsdp.FSDPModule.set_gradient_divide_factor):
        original(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    fsdp.FSDPModule.set_gradient_divide_factor = set_factor


def add_newer_names():
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        vars(pipelining).setdefault(name, type(name, (), {}))
    if not hasattr(dist, "set_timeout"):
        dist.set_timeout = dist.distributed_c10d._set_pg_timeout
    if not hasattr(fsdp.MixedPrecisionPolicy, "param_dtype_override_fn"):
        import torchtitan.distributed.fsdp

        def policy(param_dtype_override_fn, **options):
            return fsdp.MixedPrecisionPolicy(**options)

        torchtitan.distributed.fsdp.MixedPrecisionPolicy = policy


def attend_within_documents(query, key, value, starts, *_, scale=None, enable_gqa=False, **__):
    """torch has this only as a CUDA kernel."""
    documents = torch.searchsorted(starts, torch.arange(len(query)), right=True)
    allowed = (documents[:, None] == documents[None, :]).tril()
    heads_first = [each.movedim(1, 0) for each in (query, key, value)]
    return torch.nn.functional.scaled_dot_product_attention(
        *heads_first, attn_mask=allowed, scale=scale, enable_gqa=enable_gqa
    ).movedim(0, 1)


if not torch.cuda.is_available():
    use_the_cpu()
if IS_0_4:
    add_newer_names()
if IS_0_4 and not torch.cuda.is_available():
    from torchtitan.models.common.attention import VarlenInnerAttention

    sys.modules[VarlenInnerAttention.__module__].varlen_attn = attend_within_documents
