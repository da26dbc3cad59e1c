"""From the first sign of a failure to the end of the attempt that had it."""

from collections.abc import Collection, Iterator
from typing import Any

from ftjobs.control.attempts import Attempt
from ftjobs.control.launches import Launch
from ftjobs.control.state import RunState
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Stop
from ftjobs.model.causes import CAUSES, Cause
from ftjobs.model.config import Recovery

# An agent gets this long after the grace period to clean up. After that it never will.
_CLEANUP_SECS = 45


def stop_order(attempt: Attempt, recovery: Recovery) -> Stop:
    assert attempt.stop is not None
    cause, save = attempt.stop.cause, attempt.must_save
    if CAUSES[cause].stuck:
        return Stop(signal="SIGKILL", grace_secs=1, failed=True, dump_stacks=True, check_node=True)
    if cause == "rollback" and save:
        return Stop(grace_secs=max(recovery.stop_grace_secs, recovery.warning_secs), save=True)
    if CAUSES[cause].fatal or cause == "rollback":
        return Stop.after_failure(recovery, check_node=CAUSES[cause].blame == "script")
    if cause == "time-limit":
        return Stop(signal=recovery.warning_signal, grace_secs=recovery.warning_secs, save=save)
    return Stop(grace_secs=recovery.stop_grace_secs, save=save)


def retire(
    launch: Launch, cause: Cause, detail: str = "", avoid_host: str | None = None
) -> ev.LaunchRetired:
    return ev.LaunchRetired(**launch.whose, cause=cause, detail=detail, avoid_host=avoid_host)


def give_up_nodes(
    state: RunState,
    launch: Launch,
    nodes: Collection[int],
    cause: Cause,
    detail: str,
    avoid_host: str | None = None,
) -> list[ev.Event]:
    """Only those nodes if spares can take their place, and otherwise the whole launch."""
    if not (state.can_lose_a_node(launch) and is_worth_mending(state, launch, nodes)):
        return [retire(launch, cause, detail, avoid_host)]
    why: dict[str, Any] = {"cause": cause, "detail": detail, "avoid_host": avoid_host}
    return [ev.NodeDropped(**launch.whose, node=n, **why) for n in nodes if n not in launch.vacant]


def is_worth_mending(state: RunState, launch: Launch, nodes: Collection[int] = ()) -> bool:
    """A launch that has lost most of its nodes is better queued whole than node by node."""
    lost = (node for node, slot in enumerate(launch.slots) if slot.dropped or slot.trouble)
    missing = len({*nodes, *lost})
    return 2 * missing <= state.plan.nodes or missing <= len(state.ready_spares())


def _is_in_use(launch: Launch | None) -> bool:
    return launch is not None and launch.retired is None


def retire_broken_launches(state: RunState, now: float) -> Iterator[ev.Event]:
    timeout = state.plan.recovery.startup_timeout_secs
    for launch in state.launches():
        if launch.retired or launch.serves:
            continue
        if trouble := launch.trouble:
            yield retire(launch, trouble.cause, trouble.detail, trouble.host)
        elif troubles := {n: slot.trouble for n, slot in enumerate(launch.slots) if slot.trouble}:
            node, why = min(troubles.items(), key=lambda each: each[1].at)
            yield from give_up_nodes(state, launch, [node], why.cause, why.detail, why.host)
        elif launch.job.inside and not _is_in_use(state.find_launch(*launch.job.inside)):
            yield retire(launch, "requeued", "the job that it ran in is ending")
        elif (
            launch.job.running_since is not None
            and not launch.job.waiting_reason  # some of its nodes are still queued
            and now - max(launch.job.running_since, launch.contact_changed_at) > timeout
            and launch.lacks_agents
        ):
            detail = f"its job ran for {timeout:g} s, but not every agent reached the runner"
            yield retire(launch, "startup-timeout", detail)


def stop_broken_attempts(state: RunState, now: float) -> Iterator[ev.Event]:
    for attempt in state.running_attempts().values():
        launch = attempt.launch
        if why := launch.retired or next(iter(launch.vacant.values()), attempt.trouble):
            slow = attempt.straggling if why.cause == "straggler" else None
            yield attempt.stopping(why.cause, why.detail, slow.rank if slow else why.rank)


def end_stopped_attempts(state: RunState, now: float) -> Iterator[ev.Event]:
    for group in state.groups.values():
        attempt = group.live_attempt
        if attempt is None or attempt.stop is None:
            continue
        launch = attempt.launch
        busy = {node for node, slot in enumerate(launch.slots) if not slot.lost} - attempt.exited
        if launch.all_jobs_gone or not busy:
            yield ev.AttemptEnded(**attempt.whose)
            continue
        recovery = state.plan.recovery
        grace = stop_order(attempt, recovery).grace_secs
        if attempt.stop.cause == "terminated":  # perhaps by a warning signal
            grace = max(grace, recovery.warning_secs)
        if state.plan.has_health_check and not launch.retired:  # it is part of the cleaning up
            grace += recovery.health_check_secs
        if now - max(attempt.stop.at, launch.contact_changed_at) > grace + _CLEANUP_SECS:
            if launch.retired is None and all(launch.slots[node].connected for node in busy):
                detail, host = "its workers would not die", launch.hosts[min(busy)]
                yield from give_up_nodes(state, launch, busy, "bad-node", detail, host)
            elif launch.retired is None:
                yield retire(launch, "requeued", "the runner cannot hear all of its agents")
            yield ev.AttemptEnded(**attempt.whose)
