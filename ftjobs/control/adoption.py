"""Makes up for the end of a history that never reached the disk, from what really runs.

That happens when a runner dies with its node, or while the disk is full.
"""

from collections.abc import Iterator
from typing import Any

from ftjobs.control.state import RunState
from ftjobs.model import agent_messages as wire
from ftjobs.model import events as ev


def adopt_launch(
    state: RunState, group: int, launch: int, inside: tuple[int, int] | None = None
) -> Iterator[ev.Event]:
    """Each event must be applied before the next is asked for, here and below."""
    if group == ev.SPARES:  # several are in use at once, so none may be skipped
        for number in range(state.pool.launch_count, launch + 1):
            yield ev.LaunchRequested(group=group, launch=number, adopted=True)
        return
    known = state.groups.get(group)
    if (known and launch < known.launch_count) or (not known and group < 0):
        return
    if inside:
        yield from adopt_launch(state, *inside)
    if group >= state.replica_count:
        yield ev.Scaled(replica_count=group + 1)
    yield ev.LaunchRequested(group=group, launch=launch, inside=inside, adopted=True)


def adopt_spares(state: RunState, hello: wire.Hello) -> Iterator[ev.Event]:
    """A spare that never got an attempt is not worth the risk, and is told to leave."""
    if not _has_a_later_attempt(state, hello):
        return
    for node, number in hello.stand_ins.items():
        yield from adopt_launch(state, ev.SPARES, number)
        spare = state.pool.find_launch(number)
        whose: dict[str, Any] = {"group": hello.group, "launch": hello.launch, "node": node}
        if spare and not (spare.serves or spare.retired):
            yield ev.SpareTaken(**whose, spare=number)
        elif not spare or spare.serves != (hello.group, hello.launch, node):
            # The spare is gone too, and the node that it replaced must not get its place back.
            yield ev.AgentLost(**whose, cause="node-lost", never_heard=True)


def adopt_attempt(state: RunState, hello: wire.Hello) -> Iterator[ev.Event]:
    if hello.attempt is None or not _has_a_later_attempt(state, hello):
        return
    if replaced := state.groups[hello.group].live_attempt:
        if replaced.running:
            yield replaced.stopping("unrecorded")
        yield ev.AttemptEnded(**replaced.whose)
    yield ev.AttemptStarted(group=hello.group, launch=hello.launch, attempt=hello.attempt)


def missing_milestones(state: RunState, hello: wire.Hello) -> list[wire.Report]:
    attempt = state.owner(hello.group).live_attempt
    if attempt is None or attempt.number != hello.attempt:
        return []
    known = {
        ev.ServiceReady: attempt.address,
        ev.StepOffered: attempt.has_asked,
        ev.QuorumJoined: attempt.has_joined,
        wire.Round: attempt.has_committed,
        ev.WorkerFailed: attempt.trouble,
        ev.WorkersExited: hello.node in attempt.exited,
    }
    return [report for report in hello.milestones if not known.get(type(report), True)]


def attempts_used(state: RunState, hello: wire.Hello) -> dict[int, int] | None:
    """Relays refuse an attempt whose number they know as dead, so none may be used twice."""
    return {
        number: attempt
        for number, attempt in hello.attempts_heard_of.items()
        if number not in state.groups or attempt >= state.groups[number].attempt_count
    } or None


def _has_a_later_attempt(state: RunState, hello: wire.Hello) -> bool:
    known = state.owner(hello.group).attempt
    return hello.attempt is not None and (known is None or hello.attempt > known.number)
