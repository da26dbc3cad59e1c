"""The pool of spare nodes: who gets one, and how the pool is kept full."""

import math
from collections.abc import Iterator

from ftjobs.control.launches import Job, Launch
from ftjobs.control.policy.budget import may_restart
from ftjobs.control.policy.failures import give_up_nodes, is_worth_mending, retire
from ftjobs.control.policy.launching import request
from ftjobs.control.policy.time_limits import deadline, one_has_no_job
from ftjobs.control.state import Group, RunState
from ftjobs.model import events as ev
from ftjobs.model.lifecycle import Phase

_QUEUED_SECS = 10
_SLOW_SECS = 60
# If a spare is slow in the same place, the script is the cause, and more swaps would not help.
_SLOW_AGAIN_SECS = 86_400
# For this long after a whole group is queued, the pool takes no node that the group may need.
_RIGHT_OF_WAY_SECS = 300
_STARVED_SECS = 60


def release_used_spares(state: RunState, now: float) -> Iterator[ev.Event]:
    """A spare's job ends with its place in a group, once the workers there have stopped."""
    for spare in state.pool.launches:
        if spare.retired or not spare.serves:
            continue
        if not (launch := state.served_by(spare)):
            yield retire(spare, "requeued")
            continue
        why = launch.vacant.get(spare.serves[2], launch.retired)
        if why and not state.groups[launch.group].has_attempt_in(launch):
            yield retire(spare, why.cause, why.detail)


def swap_harmful_nodes(state: RunState, now: float) -> Iterator[ev.Event]:
    """Slow and poisonous nodes still train, so they go only when a spare is there for them."""
    if {spare.hosts[0] for spare in state.ready_spares()} <= state.avoided_hosts(now):
        return
    if any(launch.vacant and not launch.retired for launch in state.launches()):
        return
    for group in state.trainers():
        attempt, launch = group.attempt, group.launch
        if not (attempt and launch and attempt.launch is launch):
            continue
        if attempt.running and (slow := attempt.straggling):
            node = slow.rank // launch.workers_per_node
            is_new = now - group.swapped_for_speed.get(node, -math.inf) > _SLOW_AGAIN_SECS
            if is_new and now - slow.at + slow.since_secs > _SLOW_SECS and state.can_spare(group):
                host = launch.hosts[node]
                yield from give_up_nodes(state, launch, [node], "straggler", slow.detail, host)
                return
        stop, suspect = attempt.stop, attempt.suspect_node
        was_poisoned = attempt.phase is Phase.ENDED and stop and stop.cause == "bad-gradients"
        # A swap clears the failures, so this happens once.
        if stop and was_poisoned and launch.failures and suspect is not None:
            host = launch.hosts[suspect]
            yield from give_up_nodes(state, launch, [suspect], "bad-node", stop.detail, host)
            return


def fill_vacancies(state: RunState, now: float) -> Iterator[ev.Event]:
    """A launch gets all the spares that it lacks or none, so that none is tied up for nothing."""
    if not state.plan.spare_nodes:
        return
    ready = state.ready_spares()
    for group in state.trainers():
        for launch in group.launches:
            if launch.retired or group.has_attempt_in(launch):
                continue
            nodes = list(launch.vacant)
            since = _queued_since(group) if launch is group.launch else None
            # A group that has failed, or whose job does not start, can run on spares alone.
            if since is not None and (group.setback or now - since > _QUEUED_SECS):
                nodes = list(range(state.plan.nodes))
            if 0 < len(nodes) <= len(ready):
                ready.sort(key=lambda spare: _drawbacks(state, spare, now))
                for node, spare in zip(nodes, ready, strict=False):
                    host = spare.hosts[0]
                    yield ev.SpareTaken(**launch.whose, node=node, spare=spare.number, host=host)
                return
            if launch.vacant and (why := _reason_to_stop_waiting(state, launch, now)):
                yield retire(launch, "requeued", why)


def keep_the_pool_full(state: RunState, now: float) -> Iterator[ev.Event]:
    if not state.plan.spare_nodes:
        return
    # Groups of one node need no right of way, because they take any spare that starts.
    queued = [
        since
        for group in (state.trainers() if state.plan.nodes > 1 else [])
        if (since := _queued_since(group)) is not None and now - since < _RIGHT_OF_WAY_SECS
    ]
    wanted = sum(len(launch.vacant) for launch in state.launches() if not launch.retired)
    may_ask = wanted or not (queued or one_has_no_job(state))
    starved_since = min((at for at in queued if now - at > _STARVED_SECS), default=math.inf)
    idle = state.idle_spares()
    lasting = [spare for spare in idle if not _expires_soon(spare.job, now)]
    enough_last = sum(spare.is_ready for spare in lasting) >= wanted + state.plan.spare_nodes
    for spare in idle:
        if _expires_soon(spare.job, now) and (enough_last or now >= deadline(state, spare)):
            yield retire(spare, "time-limit", "its time limit is near")
            return
        took_its_node = (spare.job.running_since or 0) > starved_since - _STARVED_SECS
        if took_its_node and spare.is_ready and not wanted:
            yield retire(spare, "scaled-down", "a queued group may need its node")
            return
    surplus = len(lasting) - wanted - state.plan.spare_nodes
    if surplus > 0 and not any(_may_be_in_use(state, spare) for spare in lasting):
        last = max(lasting, key=lambda spare: (not spare.is_ready, spare.number))
        yield retire(last, "scaled-down", "the pool has enough without it")
    elif surplus < 0 and may_ask and may_restart(state, state.pool, now):
        yield request(state, state.pool, now)


def _queued_since(group: Group) -> float | None:
    """Since when the group has waited for a whole job, if it does."""
    launch, stopping = group.launch, group.attempt and group.attempt.stop
    if launch is None or launch.hosts or launch.job.running_since is not None:
        return None
    is_inherited = launch.contact_changed_at > launch.job.requested_at
    if is_inherited and not launch.job.is_known_to_wait:
        return None  # it may be training, with no record of its start
    return max(launch.job.requested_at, stopping.at if stopping else 0)


def _reason_to_stop_waiting(state: RunState, launch: Launch, now: float) -> str | None:
    patience = state.plan.recovery.spare_wait_secs
    if not is_worth_mending(state, launch):
        return "too few of its nodes are left"
    if now - min(why.at for why in launch.vacant.values()) > patience:
        return f"no spare node came within {patience:g} s"
    return None


def _may_be_in_use(state: RunState, spare: Launch) -> bool:
    """An earlier runner may have given it to a group, with no record of that."""
    is_inherited = spare.hosts or spare.job.looked_up or spare.job.unconfirmed
    return bool(is_inherited) and not (spare.job.is_known_to_wait or spare.is_ready)


def _drawbacks(state: RunState, spare: Launch, now: float) -> tuple[bool, float]:
    return spare.hosts[0] in state.avoided_hosts(now), -(spare.job.expires_at or math.inf)


def _expires_soon(job: Job, now: float) -> bool:
    """A group that took it now would have to queue a successor at once."""
    return job.expires_at is not None and job.expires_at - now < (job.time_limit_secs or 0) / 3
