"""Applies the events that are about launches: their jobs and their slots."""

from ftjobs.control.fold.blame import charge, count_failure, excuse_failed_rounds, forgive
from ftjobs.control.launches import Job, Launch, Role, Slot
from ftjobs.control.state import CheckRecord, Group, RunState
from ftjobs.model import events as ev
from ftjobs.model.causes import Reason

# A spare that lasted this long shows that the pool's jobs work, so the next needs no backoff.
_SOUND_SPARE_SECS = 60


def apply_to_launch(state: RunState, event: ev.LaunchEvent) -> bool:
    if not state.has_owner(event.group):
        return False
    group = state.owner(event.group)
    if isinstance(event, ev.LaunchRequested):
        job = Job(group.number, event.launch, event.at, event.exclude, event.inside)
        job.unconfirmed, job.starved, group.starved = bool(event.adopted), group.starved, False
        group.launches.append(Launch.in_job(job, state.nodes_of(group.number)))
        group.launch_count = event.launch + 1
        return True
    launch = group.find_launch(event.launch)
    if launch is None:
        return False
    job = launch.job
    match event:
        case ev.NodeEvent():
            return 0 <= event.node < len(launch.slots) and _apply_to_slot(state, launch, event)
        case ev.LaunchSubmitted():
            job.looked_up |= job.unconfirmed
            job.id, job.unconfirmed = event.job_id, False
            job.exclude = job.exclude + (event.apart_from or [])
            group.rejection = None
        case ev.SubmitFailed():
            _note_failed_submit(group, launch, event)
        case ev.JobSeen():
            if job.waiting_reason and not event.reason:
                job.running_since = None  # its last node starts only now
            job.waiting_reason = event.reason
            job.expires_at, job.time_limit_secs = event.expires_at, event.time_limit_secs
            job.running_since = (job.running_since or event.at) if event.running else None
        case ev.JobEnded():
            if job.gone:
                return False
            _note_end(state, launch, event)
        case ev.CheckOverruled():
            state.checks[event.check].overruled = event.detail
            for slot in launch.slots:
                slot.unfit = None if slot.unfit and slot.unfit.check == event.check else slot.unfit
        case ev.LaunchRetired():
            _retire(state, launch, event)
    for each in filter(None, [state.served_by(launch), launch]):
        if each.retired and each.all_jobs_gone:
            state.owner(each.group).launches.remove(each)
    return True


def _apply_to_slot(state: RunState, launch: Launch, event: ev.NodeEvent) -> bool:
    slot = launch.slots[event.node]
    match event:
        case ev.AgentConnected():
            _note_agent(state, launch, slot, event)
        case ev.AgentSilent():
            slot.connected, launch.contact_changed_at = False, event.at
        case ev.AgentLeaving():
            detail = f"the agent on {slot.host or 'its node'} was told to leave"
            return _note_trouble(state, launch, slot, Reason("terminated", detail, event.at))
        case ev.AgentLost():
            slot.lost, slot.connected, silent = True, False, event.cause == "node-lost"
            detail = f"the agent on {slot.host} {'fell silent' if silent else 'died'}"
            suspect = slot.host if silent and not event.never_heard else None
            _note_trouble(state, launch, slot, Reason(event.cause, detail, event.at, host=suspect))
        case ev.NodeChecked():
            _note_check(state, slot, event)
        case ev.NodeDropped():
            _drop(state, launch, slot, event)
        case ev.SpareTaken():
            return _take_spare(state, launch, event)
    return True


def _note_failed_submit(group: Group, launch: Launch, event: ev.SubmitFailed) -> None:
    job = launch.job
    job.unconfirmed, job.gone = not event.rejected, event.rejected
    if job not in launch.jobs:
        return
    job.waiting_reason = event.message
    is_final = event.rejected and not event.for_now
    if is_final and job.exclude:  # perhaps too few nodes were left
        _mark_unusable(launch, Reason("requeued", event.message, event.at))
    elif event.rejected:
        group.rejection = event.message if is_final else None
        _mark_unusable(launch, Reason("not-submitted", event.message, event.at))


def _note_end(state: RunState, owner: Launch, event: ev.JobEnded) -> None:
    """A launch can span jobs, so this ends only the slots of this job."""
    job, reason = owner.job, Reason(event.cause, event.detail, event.at)
    job.gone, launch = True, state.served_by(owner) or owner
    if state.can_lose_a_node(launch):
        for slot in launch.slots:
            if slot.job is job and slot.host is not None:
                slot.lost, slot.connected = True, False
                _note_trouble(state, launch, slot, reason)
    else:
        _mark_unusable(owner, reason._replace(host=event.suspect_host))
    # Only now is it known that the signal which its agents got was for a cancellation.
    group = state.owner(owner.serves[0] if owner.serves else owner.group)
    if event.cause == "cancelled" and job.was_signalled and group.was_signalled:
        group.was_signalled = False  # it may span several jobs, which end one by one
        count_failure(state, group)


def _note_agent(state: RunState, launch: Launch, slot: Slot, event: ev.AgentConnected) -> None:
    slot.host, slot.address, slot.connected = event.host, event.address or slot.address, True
    launch.workers_per_node, launch.contact_changed_at = event.workers, event.at
    launch.job.running_since = launch.job.running_since or event.at
    if state.owner(launch.group).has_attempt_in(launch):  # it was out of touch
        excuse_failed_rounds(state)
    for number, attempt in (event.attempts_used or {}).items():
        group = state.groups.setdefault(number, Group(number))
        group.attempt_count = max(group.attempt_count, attempt + 1)


def _note_check(state: RunState, slot: Slot, event: ev.NodeChecked) -> None:
    record = state.checks.setdefault(event.check, CheckRecord())
    record.hosts.add(event.host)
    if event.problem is None:
        record.passed_at, record.failed_on, record.overruled = event.at, set(), None
        return
    record.failed_on.add(event.host)
    if not slot.dropped:
        slot.unfit = slot.unfit or event


def _drop(state: RunState, launch: Launch, slot: Slot, event: ev.NodeDropped) -> None:
    group = state.groups[launch.group]
    slot.dropped, slot.trouble, slot.unfit = Reason(event.cause, event.detail, event.at), None, None
    if event.avoid_host:
        state.bad_hosts[event.avoid_host] = event.at
    if event.cause == "straggler":
        group.swapped_for_speed[event.node] = event.at
    charge(state, group, launch, slot.dropped)
    launch.failures = []
    for guest in state.guests_in(launch) if event.node == 0 else ():
        _mark_unusable(guest, Reason("requeued", "the node that it ran on is replaced", event.at))


def _take_spare(state: RunState, launch: Launch, event: ev.SpareTaken) -> bool:
    spare, job = state.pool.find_launch(event.spare), launch.job
    if spare is None:
        return False
    spare.serves = (launch.group, launch.number, event.node)
    why = launch.slots[event.node].dropped
    # It is connected once its agent has said hello as this node.
    launch.slots[event.node] = Slot(spare.job, spare.slots[0].host, spare.slots[0].address)
    if job not in launch.jobs and not job.released:
        job.released = why or Reason("requeued", "spares have taken its place", event.at)
    forgive(state.pool)  # its jobs work, so the refill needs no backoff
    # From now on the launch runs, even if its own job never started.
    launch.contact_changed_at, job.waiting_reason = event.at, ""
    job.running_since = job.running_since or event.at
    return True


def _retire(state: RunState, launch: Launch, event: ev.LaunchRetired) -> None:
    group, job = state.owner(launch.group), launch.job
    launch.retired = Reason(event.cause, event.detail, event.at)
    job.released = job.released or launch.retired
    if launch.serves:  # the group that it served has had the blame
        return
    group.starved |= event.cause == "requeued" and job.may_exclude_hosts
    if event.avoid_host:
        state.bad_hosts[event.avoid_host] = event.at
    has_lasted = event.at - (job.running_since or event.at) > _SOUND_SPARE_SECS
    if launch.role is Role.SPARE and has_lasted and launch.hosts and not launch.slots[0].unfit:
        forgive(group)
    charge(state, group, launch, launch.retired)


def _note_trouble(state: RunState, launch: Launch, slot: Slot, reason: Reason) -> bool:
    """Returns whether it is the first sign, which is the only one that counts."""
    # A spare that has just been taken reports under its own name until it hears of that.
    if launch.serves and (served := state.served_by(launch)):
        slot, launch = served.slots[launch.serves[2]], served
    if not state.can_lose_a_node(launch):
        return _mark_unusable(launch, reason)
    is_first = not (launch.retired or slot.dropped or slot.trouble)
    if is_first:
        slot.trouble = reason
    return is_first


def _mark_unusable(launch: Launch, reason: Reason) -> bool:
    is_first = launch.trouble is None and launch.retired is None
    if is_first:
        launch.trouble = reason
    return is_first
