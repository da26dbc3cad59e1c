"""Whether the timeouts are in a workable order. docs/workloads.md explains each relation."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ftjobs.config.model import RunConfig
from ftjobs.doctor.findings import Finding

# torchft's defaults. What a script passes to its Manager cannot be seen from here.
_HEARTBEAT_SECS = 0.1
_QUORUM_TIMEOUT_SECS = 60.0


def check_timeouts(config: RunConfig) -> Iterator[Finding]:
    problems = [advice for holds, advice in _relations(config) if not holds]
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
