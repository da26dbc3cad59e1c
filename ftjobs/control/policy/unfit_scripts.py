"""Scripts that cannot give one right model, however well their processes are kept alive."""

from collections.abc import Iterator

from ftjobs.control.state import RunState
from ftjobs.model import events as ev
from ftjobs.model.guides import PORTING

END_BY_THE_STEP = f"end its loop by `manager.current_step()`, as {PORTING} shows"


def refuse_separate_trainings(state: RunState, now: float) -> Iterator[ev.Event]:
    if state.lacks_torchft and (failure := without_torchft(state)):
        yield failure


def without_torchft(state: RunState) -> ev.RunEnding | None:
    """A continued run may find that there is nothing left to do, before it makes a Manager."""
    may_be_done = state.plan.continues and not state.lacks_torchft
    if state.uses_torchft or state.step or may_be_done or state.replica_count == 1:
        return None
    message = (
        f"the script makes no torchft Manager, so its {state.replica_count} groups are separate "
        f"trainings, which write the same files; port it as {PORTING} shows, or give "
        "--replica-count 1"
    )
    return ev.RunEnding(outcome="failed", message=message)


def stop_if_none_knows_the_end(state: RunState, now: float) -> Iterator[ev.Event]:
    """While one group has counted every step, the run goes on to that group's end."""
    if not state.counted_loops:
        return
    signs = [group.attempt.false_count for group in state.holders() if group.attempt]
    if signs and all(sign and sign.where for sign in signs) and signs[0]:
        message = (
            f"the script would train past its end: at step {signs[0].step}, {signs[0].detail}, in "
            f"every group; {END_BY_THE_STEP}, and `ftjobs continue` the run"
        )
        yield ev.StopRequested(message=message, fails=True)
