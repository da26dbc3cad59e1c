"""What to do about a node that failed a health check. The check may be what is broken."""

from collections.abc import Iterator

from ftjobs.control.launches import Launch, Role
from ftjobs.control.policy.failures import give_up_nodes
from ftjobs.control.state import RunState
from ftjobs.model import events as ev

# A pass anywhere, no longer than this before a failure, shows that the check works.
_RECENT_SECS = 60
# With no such pass, failures on this many hosts in a row show that it does not.
_SUSPICIOUS_HOSTS = 3
_OTHERS_SECS = 30


def judge_unfit_nodes(state: RunState, now: float) -> Iterator[ev.Event]:
    for launch in state.launches():
        failure = next((slot.unfit for slot in launch.slots if slot.unfit), None)
        if failure is None or launch.retired:
            continue
        attempt = state.owner(launch.group).live_attempt
        if attempt and attempt.launch is launch and not attempt.running:
            continue  # its other nodes are still being checked
        record = state.checks[failure.check]
        if record.passed_at is None or record.passed_at < failure.at - _RECENT_SECS:
            if not record.overruled and _others_are_due(state, launch, failure, now):
                continue
            if len(record.failed_on) >= min(_SUSPICIOUS_HOSTS, len(record.hosts)):
                fields = failure.model_dump(include={"group", "launch", "check", "problem"})
                yield ev.CheckOverruled(**fields)
                continue
        detail = f"{failure.host} is unfit: {failure.problem}"
        yield from give_up_nodes(state, launch, [failure.node], "unfit", detail, failure.host)


def _others_are_due(state: RunState, launch: Launch, failure: ev.NodeChecked, now: float) -> bool:
    """Without this wait, a typo in the check would cost the first job that starts its nodes."""
    never_passed = state.checks[failure.check].passed_at is None
    return now - failure.at < _OTHERS_SECS and any(
        each.lacks_agents
        for each in (state.launches() if never_passed else [launch])
        if each.role is not Role.LIGHTHOUSE and not each.retired
    )
