"""From the first sign of a failure to the end of the attempt that had it."""

from collections.abc import Iterator

from ftjobs.control.state import Launch, RunState
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Stop
from ftjobs.model.causes import CAUSES, Cause
from ftjobs.model.config import Recovery

# An agent gets this long after the grace period to clean up. After that it never will.
_CLEANUP_SECS = 45


def stop_order(cause: Cause, recovery: Recovery) -> Stop:
    if CAUSES[cause].stuck:
        return Stop(signal="SIGKILL", grace_secs=1, failed=True, dump_stacks=True)
    if CAUSES[cause].fatal or cause == "rollback":
        return Stop.after_failure(recovery)
    if cause == "time-limit":
        return Stop(signal=recovery.warning_signal, grace_secs=recovery.warning_secs)
    return Stop(grace_secs=recovery.stop_grace_secs)


def retire(
    launch: Launch, cause: Cause, detail: str = "", avoid_host: str | None = None
) -> ev.LaunchRetired:
    return ev.LaunchRetired(
        group=launch.group, launch=launch.number, cause=cause, detail=detail, avoid_host=avoid_host
    )


def is_in_use(launch: Launch | None) -> bool:
    return launch is not None and launch.retired is None


def retire_broken_launches(state: RunState, now: float) -> Iterator[ev.Event]:
    timeout = state.plan.recovery.startup_timeout_secs
    for launch in state.launches():
        if launch.retired:
            continue
        if trouble := launch.trouble:
            blames_node = trouble.cause in ("node-lost", "job-failed", "false-start")
            host = launch.suspect_host if blames_node else None
            yield retire(launch, trouble.cause, trouble.detail, host)
        elif launch.inside and not is_in_use(state.find_launch(*launch.inside)):
            yield retire(launch, "requeued", "the job that it ran in is ending")
        elif (
            launch.running_since is not None
            and not launch.waiting_reason  # some of its nodes are still queued
            and now - max(launch.running_since, launch.contact_changed_at) > timeout
            and len(launch.hosts) < state.nodes_of(launch.group)
        ):
            detail = f"its job ran for {timeout:g} s, but not every agent reached the runner"
            yield retire(launch, "startup-timeout", detail)


def stop_broken_attempts(state: RunState, now: float) -> Iterator[ev.Event]:
    for group in state.groups.values():
        attempt = group.attempt
        if (
            attempt
            and attempt.stopping is None
            and (why := attempt.launch.retired or attempt.trouble)
        ):
            yield ev.AttemptStopping(
                group=group.number, attempt=attempt.number, cause=why.cause, detail=why.detail
            )


def end_stopped_attempts(state: RunState, now: float) -> Iterator[ev.Event]:
    for group in state.groups.values():
        attempt = group.attempt
        if attempt is None or attempt.stopping is None or attempt.ended:
            continue
        launch = attempt.launch
        if launch.gone or len(attempt.exited | launch.lost) >= state.nodes_of(group.number):
            yield ev.AttemptEnded(group=group.number, attempt=attempt.number)
            continue
        recovery = state.plan.recovery
        grace = stop_order(attempt.stopping.cause, recovery).grace_secs
        if attempt.stopping.cause == "terminated":  # perhaps by a warning signal
            grace = max(grace, recovery.warning_secs)
        if now - max(attempt.stopping.at, launch.contact_changed_at) > grace + _CLEANUP_SECS:
            if launch.retired is None and state.is_ready(launch):
                yield retire(launch, "bad-node", "its workers would not die", launch.suspect_host)
            elif launch.retired is None:
                yield retire(launch, "requeued", "the runner cannot hear all of its agents")
            yield ev.AttemptEnded(group=group.number, attempt=attempt.number)
