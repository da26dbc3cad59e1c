"""Applies the events that are about jobs and their nodes."""

from ftjobs.control.fold.blame import charge, count_failure, excuse_failed_rounds, forgive
from ftjobs.control.state import CheckRecord, Group, Launch, Reason, RunState
from ftjobs.model import events as ev

# A spare that lasted this long shows that the pool's jobs work, so the next needs no backoff.
_SOUND_SPARE_SECS = 60


def apply_to_launch(state: RunState, event: ev.LaunchEvent) -> bool:
    if not state.has_owner(event.group):
        return False
    group = state.owner(event.group)
    if isinstance(event, ev.LaunchRequested):
        new = Launch(group.number, event.launch, event.at, event.exclude, event.inside)
        new.unconfirmed, new.starved, group.starved = bool(event.adopted), group.starved, False
        group.launches.append(new)
        group.launch_count = event.launch + 1
        return True
    launch = group.find_launch(event.launch)
    if launch is None:
        return False
    match event:
        case ev.LaunchSubmitted():
            launch.looked_up |= launch.unconfirmed
            launch.job_id, launch.unconfirmed = event.job_id, False
            launch.exclude = launch.exclude + (event.apart_from or [])
            group.rejection = None
        case ev.SubmitFailed():
            _note_failed_submit(group, launch, event)
        case ev.JobSeen():
            if launch.waiting_reason and not event.reason:
                launch.running_since = None  # its last node starts only now
            launch.waiting_reason = event.reason
            launch.expires_at, launch.time_limit_secs = event.expires_at, event.time_limit_secs
            launch.running_since = (launch.running_since or event.at) if event.running else None
        case ev.JobEnded():
            if launch.gone:
                return False
            _note_end(state, launch, event)
        case ev.AgentConnected():
            _note_agent(state, launch, event)
        case ev.AgentSilent():
            launch.connected.discard(event.node)
            launch.contact_changed_at = event.at
        case ev.AgentLeaving():
            detail = f"the agent on {launch.hosts.get(event.node, 'its node')} was told to leave"
            return _note_trouble(state, launch, event.node, Reason("terminated", detail, event.at))
        case ev.AgentLost():
            launch.lost.add(event.node)
            launch.connected.discard(event.node)
            host, silent = launch.hosts.get(event.node), event.cause == "node-lost"
            detail = f"the agent on {host} {'fell silent' if silent else 'died'}"
            suspect = host if silent and not event.never_heard else None
            _note_trouble(state, launch, event.node, Reason(event.cause, detail, event.at), suspect)
        case ev.NodeChecked():
            _note_check(state, launch, event)
        case ev.CheckOverruled():
            state.checks[event.check].overruled = event.detail
            launch.unfit = {n: e for n, e in launch.unfit.items() if e.check != event.check}
        case ev.NodeDropped():
            _drop_node(state, launch, event)
        case ev.SpareTaken():
            return _take_spare(state, launch, event)
        case ev.LaunchRetired():
            _retire(state, launch, event)
    for each in filter(None, [state.served_by(launch), launch]):
        if each.retired and each.all_jobs_gone:
            state.owner(each.group).launches.remove(each)
    return True


def _note_failed_submit(group: Group, launch: Launch, event: ev.SubmitFailed) -> None:
    launch.unconfirmed, launch.gone = not event.rejected, event.rejected
    if launch.emptied:
        return
    launch.waiting_reason = event.message
    is_final = event.rejected and not event.for_now
    if is_final and launch.exclude:  # perhaps too few nodes were left
        _doom(launch, Reason("requeued", event.message, event.at))
    elif event.rejected:
        group.rejection = event.message if is_final else None
        _doom(launch, Reason("not-submitted", event.message, event.at))


def _note_end(state: RunState, job: Launch, event: ev.JobEnded) -> None:
    """A launch can span jobs, so this ends only the nodes that were in this job."""
    job.gone, reason = True, Reason(event.cause, event.detail, event.at)
    launch = state.served_by(job) or job
    nodes = [node for node in launch.hosts if launch.stand_ins.get(node, launch) is job]
    if not state.can_lose_a_node(launch):
        _doom(job, reason, event.suspect_host)
    else:
        launch.lost.update(nodes)
        launch.connected.difference_update(nodes)
        for node in nodes:
            _note_trouble(state, launch, node, reason)
    # Only now is it known that the signal which its agents got was for a cancellation.
    group = state.owner(job.user)
    if event.cause == "cancelled" and job.was_signalled and group.was_signalled:
        group.was_signalled = False  # it may span several jobs, which end one by one
        count_failure(state, group)


def _note_agent(state: RunState, launch: Launch, event: ev.AgentConnected) -> None:
    launch.hosts[event.node] = event.host
    if event.address:
        launch.addresses[event.node] = event.address
    launch.workers_per_node = event.workers
    launch.connected.add(event.node)
    launch.contact_changed_at = event.at
    launch.running_since = launch.running_since or event.at
    if state.owner(launch.group).has_attempt_in(launch):  # it was out of touch
        excuse_failed_rounds(state)
    for number, attempt in (event.attempts_used or {}).items():
        group = state.groups.setdefault(number, Group(number))
        group.attempt_count = max(group.attempt_count, attempt + 1)


def _note_check(state: RunState, launch: Launch, event: ev.NodeChecked) -> None:
    record = state.checks.setdefault(event.check, CheckRecord())
    record.hosts.add(event.host)
    if event.problem is None:
        record.passed_at, record.failed_on, record.overruled = event.at, set(), None
        return
    record.failed_on.add(event.host)
    if event.node not in launch.vacant:
        launch.unfit.setdefault(event.node, event)


def _drop_node(state: RunState, launch: Launch, event: ev.NodeDropped) -> None:
    group = state.groups[launch.group]
    reason = launch.vacant[event.node] = Reason(event.cause, event.detail, event.at)
    launch.node_troubles.pop(event.node, None)
    launch.unfit.pop(event.node, None)
    if event.avoid_host:
        state.bad_hosts[event.avoid_host] = event.at
    if event.cause == "straggler":
        group.swapped_for_speed[event.node] = event.at
    charge(state, group, launch, reason)
    launch.failures = []
    for guest in state.groups[ev.LIGHTHOUSE].launches if ev.LIGHTHOUSE in state.groups else ():
        if guest.inside == (launch.group, launch.number) and event.node == 0:
            _doom(guest, Reason("requeued", "the node that it ran on is replaced", event.at))


def _take_spare(state: RunState, launch: Launch, event: ev.SpareTaken) -> bool:
    spare, node = state.pool.find_launch(event.spare), event.node
    if spare is None:
        return False
    spare.serves, launch.stand_ins[node] = (launch.group, launch.number, node), spare
    why = launch.vacant.pop(node, Reason("requeued", "spares have taken its place", event.at))
    if len(launch.stand_ins) == state.plan.nodes:
        launch.emptied = launch.emptied or why
    for ours, its in ((launch.hosts, spare.hosts), (launch.addresses, spare.addresses)):
        ours.pop(node, None)
        ours |= {node: its[0]} if its else {}
    forgive(state.pool)  # its jobs work, so the refill needs no backoff
    # It is connected once it has said hello as this node.
    launch.connected.discard(node)
    launch.lost.discard(node)
    launch.node_troubles.pop(node, None)
    launch.contact_changed_at, launch.waiting_reason = event.at, ""
    launch.running_since = launch.running_since or event.at
    return True


def _retire(state: RunState, launch: Launch, event: ev.LaunchRetired) -> None:
    group = state.owner(launch.group)
    launch.retired = Reason(event.cause, event.detail, event.at)
    if launch.serves:  # the group that it served has had the blame
        return
    group.starved |= event.cause == "requeued" and launch.may_exclude_hosts
    if event.avoid_host:
        state.bad_hosts[event.avoid_host] = event.at
    has_lasted = event.at - (launch.running_since or event.at) > _SOUND_SPARE_SECS
    if group is state.pool and has_lasted and launch.hosts and not launch.unfit:
        forgive(group)
    charge(state, group, launch, launch.retired)


def _note_trouble(
    state: RunState, launch: Launch, node: int, reason: Reason, suspect_host: str | None = None
) -> bool:
    """Returns whether it is the first sign, which is the only one that counts."""
    # A spare that has just been taken reports under its own name until it hears of that.
    if launch.serves and (served := state.served_by(launch)):
        node, launch = launch.serves[2], served
    if not state.can_lose_a_node(launch):
        return _doom(launch, reason, suspect_host)
    is_first = not (launch.retired or node in launch.vacant or node in launch.node_troubles)
    if is_first:
        launch.node_troubles[node] = (reason, suspect_host)
    return is_first


def _doom(launch: Launch, reason: Reason, suspect_host: str | None = None) -> bool:
    is_first = launch.trouble is None and launch.retired is None
    if is_first:
        launch.trouble, launch.suspect_host = reason, suspect_host
    return is_first
