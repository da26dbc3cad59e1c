"""Models, arguments and habits with which the loop could not keep its word."""

from numbers import Integral
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from ftjobs.loop._plan import Plan
from ftjobs.model.guides import PORTING
from ftjobs.worker.state.encoding import is_sharded


def misuse(text: str) -> RuntimeError:
    return RuntimeError(f"{text}; see {PORTING}")


def too_early(what: str) -> RuntimeError:
    return misuse(f"{what} after `for batch in step:` has run to its end")


def check_model(model: nn.Module, ranks: int) -> None:
    for name, module in model.named_modules():
        if why := _why_not_this_module(module, ranks):
            raise ValueError(f"{name or 'the model'} {why}")


def check_parameters(model: nn.Module, parameters: list[Any], ranks: int, exact: bool) -> None:
    names = {id(each): name for name, each in model.named_parameters()}
    has_fsdp = any(hasattr(module, "reshard") for module in model.modules())
    for each in parameters:
        if why := _why_not_this_parameter(each, ranks, has_fsdp, exact):
            raise ValueError(f"{names.get(id(each), 'a parameter of the optimizer')} {why}")
    if not any(each.requires_grad for each in parameters):
        raise ValueError("no parameter requires a gradient, so there is nothing to train")


def length_of(dataset: Any) -> int:
    if isinstance(dataset, DataLoader):
        raise TypeError("loop.steps() takes the dataset, and makes the DataLoader itself")
    is_map_style = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not is_map_style:
        raise TypeError(
            "loop.steps() needs a dataset with __len__ and __getitem__, because any rank may have "
            f"to load any sample; {type(dataset).__name__} is not one"
        )
    return len(dataset)


def check_plan(plan: Plan) -> None:
    least = {"batch_size": 1, "micro_batch_size": 1}
    least |= {name: 0 for name in ("epochs", "max_steps") if getattr(plan, name) is not None}
    for name in least:
        if not (isinstance(value := getattr(plan, name), Integral) and int(value) >= least[name]):
            raise ValueError(f"{name} must be an int, {least[name]} or more, and is {value!r}")
        setattr(plan, name, int(value))
    if not plan.samples:
        raise ValueError("the dataset is empty")
    if plan.drop_last and plan.samples < plan.batch_size:
        raise ValueError(
            f"drop_last leaves no batch of {plan.batch_size} in {plan.samples} samples"
        )


def _why_not_this_module(module: nn.Module, ranks: int) -> str | None:
    wrappers = {"DistributedDataParallel", "DataParallel", "FullyShardedDataParallel"}
    if found := wrappers & {kind.__name__ for kind in type(module).__mro__}:
        return f"is wrapped in {found.pop()}; the loop averages by itself, and shards with FSDP2"
    if isinstance(module, nn.SyncBatchNorm) and ranks > 1:
        return "is a SyncBatchNorm, but ranks get different numbers of micro-batches; use BatchNorm"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        return "has a max_norm, and so changes its weights only on the rank that looks them up"
    return None


def _why_not_this_parameter(parameter: Any, ranks: int, has_fsdp: bool, exact: bool) -> str | None:
    if nn.parameter.is_lazy(parameter):
        return "has no shape yet; run one batch through the model before you make the Loop"
    if is_sharded(parameter):
        *outer, inner = parameter.placements
        is_fsdps = has_fsdp and inner.is_shard() and all(each.is_replicate() for each in outer)
        if not (is_fsdps and parameter.device_mesh.size() == ranks):
            return "is not sharded by fully_shard alone, over all the ranks of its group"
    if parameter.requires_grad and parameter.is_complex():
        return "is complex, and the loop sums only real gradients"
    if parameter.requires_grad and exact and parameter.dtype == torch.float64:
        return "cannot be exact, because a float64 has more bits than the grid; use float32"
    return None
