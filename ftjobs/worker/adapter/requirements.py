"""What each feature needs of torch and torchft. One that lacks anything stays wholly off."""

import functools
import inspect
from types import SimpleNamespace
from typing import Any

import torch
import torchft

from ftjobs.worker.adapter.manager import innermost_group


def _names(owner: str, names: str) -> list[str]:
    return [f"{owner}.{name}" for name in names.split()]


# By every feature.
_ALWAYS = [
    *_names("manager", "_pg _client _checkpoint_transport _async_quorum _timeout _quorum_id"),
    *_names("manager", "_group_rank _group_world_size _store _min_replica_size _commit_failures"),
    *_names("torchft", "manager.synchronize process_group.synchronize"),
    *_names("manager", "_client._quorum _quorum_future _use_async_quorum"),
]
# A name under `wrapped` or `baby` is needed only with that kind of process group.
_BY_FEATURE = {
    "one-address": _names("torchft", "manager.ManagerServer process_group.TCPStore"),
    "checkpoints": ["torch.serialization._open_file_like"],
    "interrupts": [
        *_names("torchft.process_group", "create_store_client _MonitoredPipe.recv"),
        *_names("wrapped", "_create_pg _timeout _pg"),
        "torchft.manager.ManagerClient",
        "manager._client._checkpoint_metadata",
    ],
    "whole-heals": [
        *_names("manager", "_manager_state_dict _pending_state_dict _apply_pending_state_dict"),
        "torch._C._AutoDispatchBelowADInplaceOrView",
    ],
    "finish-step": _names(
        "manager", "_participating_replica_rank _participating_replica_world_size"
    ),
    "saves": [
        *_names("manager", "_pending_state_dict _store.clone"),
        *_names("manager", "_participating_replica_rank _participating_replica_world_size"),
    ],
    "patient-quorum": ["manager._quorum_timeout"],
    "fingerprints": ["torch.Tensor._version", "torch.distributed.distributed_c10d._world.pg_map"],
    "ddp": ["torchft.ddp.DistributedDataParallel._comm_hook", "torch.Tensor._version"],
    "baby-groups": _names(
        "baby",
        "reconfigure _p _pipe _future_pipe _next_op_id _del _future_handler _futures _futures_lock",
    ),
    "gradient-guard": ["torch.amp.GradScaler._lazy_init_scale_growth_tracker"],
}


def first_missing(manager: Any, feature: str | None = None) -> str | None:
    """Without `feature`, of what all features need. Ask that first."""
    owners = {"torch": torch, "torchft": torchft, "manager": manager}
    if feature is None:
        return next((name for name in _ALWAYS if not has(owners, name)), None)
    group, kinds = innermost_group(manager), torchft.process_group
    if isinstance(group, kinds.ProcessGroupGloo | kinds.ProcessGroupNCCL):
        owners["wrapped"] = group
    if isinstance(group, kinds.ProcessGroupBaby):
        owners["baby"] = group
    if feature in ("finish-step", "gradient-guard") and not _takes_reduce_op(manager):
        return "the reduce_op of Manager.allreduce"
    needed = (name for name in _BY_FEATURE.get(feature, []) if name.partition(".")[0] in owners)
    return next((name for name in needed if not has(owners, name)), None)


def has(owners: dict[str, Any], dotted_name: str) -> bool:
    try:
        functools.reduce(getattr, dotted_name.split("."), SimpleNamespace(**owners))
    except AttributeError:
        return False
    return True


def _takes_reduce_op(manager: Any) -> bool:
    try:
        inspect.signature(manager.allreduce).bind(None, reduce_op=None)
    except TypeError:
        return False
    return True
