"""Which groups get a job, and which jobs get an attempt. Restarting in place comes first."""

from collections.abc import Iterator

from ftjobs.control.launches import Role
from ftjobs.control.policy.budget import may_restart
from ftjobs.control.policy.failures import give_up_nodes, retire
from ftjobs.control.state import AVOID_HOST_SECS, Group, RunState
from ftjobs.model import events as ev

_STARVED_SECS = 60
_FAILURES_PER_LAUNCH = 3
# By then an unheard holder has been found lost, or is alive and will be in the next quorum.
_UNHEARD_SECS = 70


def request(state: RunState, group: Group, now: float) -> ev.LaunchRequested:
    avoid = [] if group.starved else sorted(state.avoided_hosts(now))
    return ev.LaunchRequested(group=group.number, launch=group.launch_count, exclude=avoid)


def keep_the_state(state: RunState, now: float) -> Iterator[ev.Event]:
    """Takes a shrinking back if the groups that were to stay are given up before they heal."""
    if len(state.groups) - (ev.LIGHTHOUSE in state.groups) == state.replica_count:
        return
    leaving = [group.number for group in state.holders() if group.number >= state.replica_count]
    if leaving and len(state.trainers()) < state.plan.min_replicas:
        reason = "too few of the groups that were to stay can take over the state"
        yield ev.Scaled(replica_count=max(leaving) + 1, reason=reason)


def retire_unwanted_groups(state: RunState, now: float) -> Iterator[ev.Event]:
    unwanted = [g for g in state.groups.values() if not state.is_wanted(g) and g.launch]
    if not unwanted:
        return
    state_is_safe = sum(group.holds_state for group in state.trainers()) >= state.plan.min_replicas
    for group in unwanted:
        if group.launch and (state_is_safe or not group.holds_state):
            yield retire(group.launch, "abandoned" if group.abandoned else "scaled-down")


def leave_bad_nodes(state: RunState, now: float) -> Iterator[ev.Event]:
    for group in state.groups.values():
        if group.live_attempt or not (launch := group.launch):
            continue
        # If the script has never trained anywhere, it is more likely at fault than the node.
        if len(launch.failures) >= _FAILURES_PER_LAUNCH and state.high_water > 0:
            detail = f"{len(launch.failures)} attempts in a row failed there"
            node, *others = set(launch.failures)
            hosts = [launch.hosts.get(each) for each in launch.failures if each is not None]
            host = hosts[-1] if hosts else None
            if node is None or others:  # no one node is to blame
                yield retire(launch, "bad-node", detail, host)
            else:
                yield from give_up_nodes(state, launch, [node], "bad-node", detail, host)


def stop_excluding_nodes(state: RunState, now: float) -> Iterator[ev.Event]:
    """Queues a job again if it may be waiting for exactly the nodes that it excludes."""
    for launch in state.launches():
        if launch.job.may_exclude_hosts and launch.job.running_since is None and not launch.retired:
            # Going back to where the script crashed could cost the group its restart budget.
            can_wait = launch.role is not Role.SPARE and state.groups[launch.group].strikes
            patience = AVOID_HOST_SECS if can_wait and state.holders() else _STARVED_SECS
            # A new runner needs a moment to learn whether the job has started.
            is_known = now > launch.contact_changed_at + _STARVED_SECS
            if is_known and now > launch.job.requested_at + patience:
                yield retire(launch, "requeued", "it no longer avoids any node")


def request_launches(state: RunState, now: float) -> Iterator[ev.Event]:
    for group in state.groups.values():
        # A failed attempt is held against the restart budget only once it has ended.
        is_due = group.launch is None and not (group.setback and group.live_attempt)
        if is_due and state.is_wanted(group) and may_restart(state, group, now):
            yield request(state, group, now)


def start_attempts(state: RunState, now: float) -> Iterator[ev.Event]:
    idle = [group for group in state.groups.values() if not group.live_attempt]
    # Workers that are still stopping may yet write the checkpoint to go on from.
    stopping = (g.live_attempt and not g.live_attempt.running for g in state.groups.values())
    may_yet_save = any(stopping) if state.rolling_back else idle and state.last_holder_is_leaving()
    hold_groups = bool(idle) and (
        state.lighthouse()[0] is None or may_yet_save or _latest_step_is_unknown(state, now)
    )
    for group in idle:
        launch = group.launch
        if launch is None or (hold_groups and group.role is not Role.LIGHTHOUSE):
            continue
        if launch.is_ready and state.is_wanted(group) and may_restart(state, group, now):
            snapshot = state.snapshot_of(group) or None
            yield ev.AttemptStarted(**launch.whose, attempt=group.attempt_count, snapshot=snapshot)


def _latest_step_is_unknown(state: RunState, now: float) -> bool:
    """While no holder is heard, new attempts could train from a checkpoint that is behind them."""
    launches = [group.attempt.launch for group in state.holders() if group.attempt]
    if any(launch.slots[0].connected for launch in launches):
        return False
    unheard_since = [launch.contact_changed_at for launch in launches]
    # The history may have lost a group's heal, its attempt or its whole job.
    for group in state.trainers():
        if not (launch := group.launch) or any(s.connected or s.lost for s in launch.slots):
            continue
        if launch.hosts:
            unheard_since.append(launch.contact_changed_at)
        elif launch.job.looked_up and launch.job.running_since is not None:
            unheard_since.append(launch.job.requested_at)
    return any(now - since < _UNHEARD_SECS for since in unheard_since)


def gather_groups(state: RunState, now: float) -> Iterator[ev.Event]:
    """Delays the first quorum until every running group has asked, so that none trains alone.

    It does not wait for groups that are queued or have failed already.
    """
    if state.gathered or state.first_offer_at is None:
        return
    awaited = any(
        group.launch
        and group.launch.job.running_since is not None
        and group.setbacks == 0
        and not (group.attempt and group.attempt.has_asked)
        for group in state.trainers()
    )
    if awaited and now - state.first_offer_at <= state.plan.join_timeout_secs:
        return
    attempts = (group.attempt for group in state.trainers())
    offers = [a.offer for a in attempts if a and a.running and a.offer is not None]
    if not state.plan.continues:
        yield ev.GroupsGathered()
    elif any(offers):
        yield ev.GroupsGathered(step=max(offers))
    elif offers and not awaited:
        message = (
            f"it was to continue {state.plan.continues}, but the script came back at step 0; with "
            "no saved state, it must load a checkpoint with `manager.state_dict()` in it"
        )
        yield ev.RunEnding(outcome="failed", message=message)
