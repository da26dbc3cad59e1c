"""Who: the groups that a strike goes to."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from ftjobs.model.client_messages import Inject, RunStatus
from ftjobs.model.errors import UsageError, require_group
from ftjobs.model.events import Moment
from ftjobs.model.faults import FAULTS
from ftjobs.punisher.schedule import Strike

_RUNNING = ("starting", "joining", "healing", "training", "behind")


@dataclass(frozen=True)
class Aim:
    groups: Sequence[int] = ()
    protect: Sequence[int] = ()
    node: int | None = None
    rank: int | None = None
    # How many groups one strike hits. None: every one that it can, queued ones included.
    burst: int | None = 1
    during: Moment | None = None
    secs: float | None = None
    allow_last_holder: bool = False
    at_step: int | None = None


def aim_strike(strike: Strike, aim: Aim, status: RunStatus) -> Inject | str:
    """The request to send, or what to wait for."""
    rng = random.Random(strike.seed)
    request = Inject(
        kind=strike.kind,
        node=aim.node if strike.node is None else strike.node,
        rank=aim.rank if strike.rank is None else strike.rank,
        draw=rng.random(),
        secs=strike.secs or aim.secs,
        during=aim.during,
        at_step=aim.at_step,
        allow_last_holder=aim.allow_last_holder,
    )
    if FAULTS[strike.kind].hits == "control":
        return request if status.step > 0 else "training has not begun"
    allowed = _allowed_groups(strike.groups or aim.groups, aim.protect, status)
    if not allowed:
        return "no group that can be hit is in the run"
    rng.shuffle(allowed)  # all of them, so that the choice does not depend on who is up
    if strike.groups or request.hits_whoever_comes:
        request.groups = allowed
        return request

    by_number = {group.group: group for group in status.groups}
    if aim.burst is None and strike.kind == "cancel":
        ready = [number for number in allowed if by_number[number].job_id]
    elif (aim.at_step or 0) > status.step + 1:  # whoever is down now should be back by then
        ready = allowed
    elif aim.burst is None or aim.groups:
        ready = [number for number in allowed if by_number[number].state in _RUNNING]
    else:
        # Hitting groups that are still coming back would use up their no-progress budget.
        ready = [number for number in allowed if by_number[number].state == "training"]
    if not ready:
        return "no group that can be hit is up"
    if len(ready) < (aim.burst or 1):
        return "too few of the groups that can be hit are training"
    request.groups = ready[: aim.burst]
    return request


def check_aim(aim: Aim, strike: Strike, status: RunStatus) -> None:
    """Refuses a mistake at the start. If the run shrinks later, a strike waits instead."""
    if FAULTS[strike.kind].hits == "control" and (aim.during or aim.at_step):
        raise UsageError(f"the {strike.kind} has no steps, so it takes no --during or --at-step")
    if FAULTS[strike.kind].hits == "control":
        return
    for number in (*(strike.groups or aim.groups), *aim.protect):
        require_group(number, status.replica_count)
    allowed = _allowed_groups(strike.groups or aim.groups, aim.protect, status)
    if not allowed:
        raise UsageError("every group that could be hit is protected")
    if aim.burst and aim.burst > len(allowed) and not (strike.groups or aim.during):
        raise UsageError(f"--burst {aim.burst}: only {len(allowed)} group(s) can be hit")


def _allowed_groups(named: Sequence[int], protect: Sequence[int], status: RunStatus) -> list[int]:
    present = set(range(status.replica_count))
    return sorted(present.intersection(named or present) - set(protect))
