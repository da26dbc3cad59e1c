"""Nobody trains without a lighthouse, so one that gets no job starts inside a group's job."""

import math
from collections.abc import Iterator

from ftjobs.control.policy.failures import retire
from ftjobs.control.state import RunState
from ftjobs.model import events as ev

_QUEUED_SECS = 10
_START_SECS = 60
# A guest whose record was lost says hello within this long of the groups' agents.
_SETTLE_SECS = 3


def request(state: RunState, now: float) -> Iterator[ev.Event]:
    group = state.groups.get(ev.LIGHTHOUSE)
    if group is None or group.live_attempt or group.successor:
        return
    if own := group.launch:
        waits = own.job.running_since is None and not own.job.inside
        if not waits or now - max(own.job.requested_at, own.contact_changed_at) < _QUEUED_SECS:
            return
    elif not (group.setback and group.setback.cause == "not-submitted"):
        return
    hosts = [
        launch
        for launch in (each.launch for each in state.trainers())
        if launch and launch.is_ready
        if state.generation <= 1 or now - launch.contact_changed_at > _SETTLE_SECS
    ]
    if hosts:
        host = max(hosts, key=lambda launch: launch.first_to_expire.expires_at or math.inf)
        yield ev.LaunchRequested(group=ev.LIGHTHOUSE, launch=group.launch_count, inside=host.key)


def withdraw(state: RunState, now: float) -> Iterator[ev.Event]:
    group = state.groups.get(ev.LIGHTHOUSE)
    if group is None or group.launch is None:
        return
    guest = group.successor or group.launch
    if guest.job.inside is None or group.has_attempt_in(guest):
        return
    if guest is not group.launch and group.launch.is_ready:
        yield retire(guest, "requeued", "the lighthouse has got a job after all")
    elif not guest.hosts and now - guest.job.requested_at > _START_SECS:
        detail = f"it did not start inside group {guest.job.inside[0]}'s job"
        yield retire(guest, "false-start", detail)
