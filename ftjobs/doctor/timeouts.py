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
# torch's default for NCCL.
_MONITOR_SECS = 480
_HANG = "recovery.hang_timeout_secs"


def check_timeouts(config: RunConfig) -> Iterator[Finding]:
    problems = list(_problems(config))
    if config.process_group not in ("gloo", "baby-gloo"):
        problems += _nccl_problems(config)
    advice = "\n".join(f"{remedy}, or {harm}" for remedy, harm in problems)
    yield Finding("the timeouts are in a workable order", advice or None)


def _problems(config: RunConfig) -> Iterator[tuple[str, str]]:
    """Each is what to do, and what happens otherwise."""
    lighthouse, recovery = config.lighthouse, config.recovery
    heartbeat, beats = lighthouse.heartbeat_timeout_secs, "the heartbeat timeout"
    if heartbeat < 5 * _HEARTBEAT_SECS:
        yield "raise lighthouse.heartbeat_timeout_secs to 0.5 or more", "healthy groups are dropped"
    if lighthouse.quorum_tick_ms / 1000 > heartbeat:
        yield f"lower lighthouse.quorum_tick_ms below {beats}", "it delays every recovery"
    if lighthouse.join_timeout_secs <= heartbeat:
        yield f"raise lighthouse.join_timeout_secs above {beats}", "stragglers are evicted"
    if recovery.node_timeout_secs < heartbeat:
        yield f"raise recovery.node_timeout_secs to {beats}", "a hiccup costs a new job"
    if recovery.hang_timeout_secs <= recovery.node_timeout_secs:
        yield f"raise {_HANG} above the node timeout", "a lost node reads as a hang"
    chosen = {**os.environ, **config.env}.get("TORCHFT_QUORUM_TIMEOUT_SEC")
    is_in_force = chosen is not None or not recovery.assist or config.no_python
    if chosen is not None and not chosen.isdecimal():
        yield "set TORCHFT_QUORUM_TIMEOUT_SEC to a whole number", "torchft refuses it"
    elif is_in_force and float(chosen or _QUORUM_TIMEOUT_SECS) <= recovery.hang_timeout_secs:
        harm = "the healthy groups time out before a hung one is killed"
        yield f"set TORCHFT_QUORUM_TIMEOUT_SEC above {_HANG}", harm


def _nccl_problems(config: RunConfig) -> Iterator[tuple[str, str]]:
    """ftjobs' defaults have none, but a cluster's modules often export other values."""
    env = {**SURVIVAL_SETTINGS, **os.environ, **config.env}
    hang_secs = config.recovery.hang_timeout_secs

    def is_on(name: str) -> bool:
        return env.get(f"TORCH_NCCL_{name}", "0").lower() not in ("0", "n", "no", "f", "false")

    def number(name: str, default: int) -> int:
        """torch reads the leading digits, so 0.5 is 0."""
        digits = re.match(r"\d+", env.get(f"TORCH_NCCL_{name}", ""))
        return int(digits[0]) if digits else default

    harm = "torch ends the survivors of a peer's death"
    if is_on("ASYNC_ERROR_HANDLING"):
        yield "unset TORCH_NCCL_ASYNC_ERROR_HANDLING", harm
    if is_on("DESYNC_DEBUG") or env.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL":
        yield "unset TORCH_NCCL_DESYNC_DEBUG and TORCH_DISTRIBUTED_DEBUG=DETAIL", harm
    if is_on("ENABLE_MONITORING") and is_on("DUMP_ON_TIMEOUT"):
        harm = "survivors are aborted minutes after each recovery"
        yield "unset TORCH_NCCL_ENABLE_MONITORING or TORCH_NCCL_DUMP_ON_TIMEOUT", harm
    if is_on("ENABLE_MONITORING") and number("HEARTBEAT_TIMEOUT_SEC", _MONITOR_SECS) <= hang_secs:
        harm = "torch kills a stuck rank first, even the last that holds the state"
        yield f"raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC above {_HANG}", harm
    if 4 * number("WAIT_TIMEOUT_DUMP_MILSEC", 0) / 1000 >= config.lighthouse.join_timeout_secs:
        harm = "a survivor, which sleeps four times that, outlasts lighthouse.join_timeout_secs"
        yield "lower TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", harm
    # Where it is unset, torchft takes its group's timeout.
    is_set = "TORCH_NCCL_NONBLOCKING_TIMEOUT" in env
    if is_set and not 1 <= number("NONBLOCKING_TIMEOUT", 0) < hang_secs:
        harm = "a peer's death during a reconfigure can look like a hang"
        yield f"set TORCH_NCCL_NONBLOCKING_TIMEOUT to whole seconds below {_HANG}", harm
