"""Makes up for the end of a history that never reached the disk, from what really runs.

That happens when a runner dies with its node, or while the disk is full.
"""

from collections.abc import Iterator

from ftjobs.control.state import RunState
from ftjobs.model import agent_messages as wire
from ftjobs.model import events as ev


def adopt_launch(
    state: RunState, group: int, launch: int, inside: tuple[int, int] | None = None
) -> Iterator[ev.Event]:
    """Each event must be applied before the next is asked for, here and below."""
    known = state.groups.get(group)
    if (known and launch < known.launch_count) or (not known and group < 0):
        return
    if inside:
        yield from adopt_launch(state, *inside)
    if group >= state.replica_count:
        yield ev.Scaled(replica_count=group + 1)
    yield ev.LaunchRequested(group=group, launch=launch, inside=inside, adopted=True)


def adopt_attempt(state: RunState, hello: wire.Hello) -> Iterator[ev.Event]:
    group = state.groups[hello.group]
    if hello.attempt is None or (group.attempt and hello.attempt <= group.attempt.number):
        return
    if replaced := group.live_attempt:
        if replaced.running:
            yield ev.AttemptStopping(group=hello.group, attempt=replaced.number, cause="unrecorded")
        yield ev.AttemptEnded(group=hello.group, attempt=replaced.number)
    yield ev.AttemptStarted(group=hello.group, launch=hello.launch, attempt=hello.attempt)


def missing_milestones(state: RunState, hello: wire.Hello) -> list[wire.Report]:
    attempt = state.groups[hello.group].live_attempt
    if attempt is None or attempt.number != hello.attempt:
        return []
    known = {
        ev.ServiceReady: attempt.address,
        ev.StepOffered: attempt.has_asked,
        ev.QuorumJoined: attempt.joined,
        wire.Round: attempt.committed,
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
