"""Whether the timeouts are in a workable order. docs/workloads.md explains each relation."""

import os
import re
from collections.abc import Iterator

from ftjobs.model.config import RunConfig
from ftjobs.model.findings import Finding
from ftjobs.model.nccl import SURVIVAL_SETTINGS

# torchft's defaults. What a script passes to its Manager cannot be seen from here.
_HEARTBEAT_SECS = 0.1
_QUORUM_TIMEOUT_SECS = 60.0
# torch's default.
_NCCL_MONITOR_SECS = 480


def check_timeouts(config: RunConfig) -> Iterator[Finding]:
    relations = list(_relations(config))
    if config.process_group not in ("gloo", "baby-gloo"):
        relations += _nccl_relations(config)
    problems = [advice for holds, advice in relations if not holds]
    yield Finding("the timeouts are in a workable order", "\n".join(problems) or None)


def _relations(config: RunConfig) -> Iterator[tuple[bool, str]]:
    lighthouse, recovery = config.lighthouse, config.recovery
    heartbeat = lighthouse.heartbeat_timeout_secs
    yield (
        heartbeat >= 5 * _HEARTBEAT_SECS,
        "raise lighthouse.heartbeat_timeout_secs to 0.5 or more, or healthy groups are dropped",
    )
    yield (
        lighthouse.quorum_tick_ms / 1000 <= heartbeat,
        "lower lighthouse.quorum_tick_ms below the heartbeat timeout, or it delays every recovery",
    )
    yield (
        lighthouse.join_timeout_secs > heartbeat,
        "raise lighthouse.join_timeout_secs above the heartbeat timeout, or stragglers are evicted",
    )
    yield (
        recovery.node_timeout_secs >= heartbeat,
        "raise recovery.node_timeout_secs to the heartbeat timeout, or a hiccup costs a new job",
    )
    yield (
        recovery.hang_timeout_secs > recovery.node_timeout_secs,
        "raise recovery.hang_timeout_secs above the node timeout, or a lost node reads as a hang",
    )
    chosen = {**os.environ, **config.env}.get("TORCHFT_QUORUM_TIMEOUT_SEC")
    if chosen is not None and not chosen.isdecimal():
        yield False, "set TORCHFT_QUORUM_TIMEOUT_SEC to a whole number, as torchft requires"
    elif chosen is not None or not recovery.assist or config.no_python:
        yield (
            float(chosen or _QUORUM_TIMEOUT_SECS) > recovery.hang_timeout_secs,
            "set TORCHFT_QUORUM_TIMEOUT_SEC above recovery.hang_timeout_secs, or the healthy "
            "groups time out before a hung one is killed",
        )


def _nccl_relations(config: RunConfig) -> Iterator[tuple[bool, str]]:
    """ftjobs' defaults hold these, but a cluster's modules often export other values."""
    env = {**SURVIVAL_SETTINGS, **os.environ, **config.env}
    hang_secs = config.recovery.hang_timeout_secs

    def is_on(name: str) -> bool:
        return env.get(f"TORCH_NCCL_{name}", "0").lower() not in ("0", "n", "no", "f", "false")

    def number(name: str, default: int) -> int:
        """torch reads the leading digits, so 0.5 is 0."""
        digits = re.match(r"\d+", env.get(f"TORCH_NCCL_{name}", ""))
        return int(digits[0]) if digits else default

    yield (
        not is_on("ASYNC_ERROR_HANDLING"),
        "unset TORCH_NCCL_ASYNC_ERROR_HANDLING, or torch ends the survivors of a peer's death",
    )
    yield (
        not is_on("DESYNC_DEBUG") and env.get("TORCH_DISTRIBUTED_DEBUG", "").upper() != "DETAIL",
        "unset TORCH_NCCL_DESYNC_DEBUG and TORCH_DISTRIBUTED_DEBUG=DETAIL, or torch ends the "
        "survivors of a peer's death",
    )
    if is_on("ENABLE_MONITORING"):
        yield (
            not is_on("DUMP_ON_TIMEOUT"),
            "unset TORCH_NCCL_ENABLE_MONITORING or TORCH_NCCL_DUMP_ON_TIMEOUT, or survivors are "
            "aborted minutes after each recovery",
        )
        yield (
            number("HEARTBEAT_TIMEOUT_SEC", _NCCL_MONITOR_SECS) > hang_secs,
            "raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC above recovery.hang_timeout_secs, or torch "
            "kills a stuck rank first, even the last that holds the state",
        )
    yield (
        4 * number("WAIT_TIMEOUT_DUMP_MILSEC", 0) / 1000 < config.lighthouse.join_timeout_secs,
        "lower TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC: a survivor sleeps four times that after an "
        "error, which must be less than lighthouse.join_timeout_secs",
    )
    if "TORCH_NCCL_NONBLOCKING_TIMEOUT" in env:  # otherwise torchft sets its group's timeout
        yield (
            1 <= number("NONBLOCKING_TIMEOUT", 0) < hang_secs,
            "set TORCH_NCCL_NONBLOCKING_TIMEOUT to whole seconds below recovery.hang_timeout_secs, "
            "or a peer's death during a reconfigure can look like a hang",
        )
