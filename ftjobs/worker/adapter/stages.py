"""The places in a step at which the adapter calls ftjobs, and what it passes there."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

Context = Callable[[], AbstractContextManager[Any]]


class Stage:
    """Calls its functions in order. None stands for one whose feature is off."""

    def __init__(self, *calls: Callable[..., object] | None) -> None:
        self._calls = [call for call in calls if call]

    def __call__(self, *args: Any) -> None:
        for call in self._calls:
            call(*args)


class Span:
    """Enters its contexts in order. None stands for one whose feature is off."""

    def __init__(self, *contexts: Context | None) -> None:
        self._contexts = [context for context in contexts if context]

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with contextlib.ExitStack() as entered:
            for context in self._contexts:
                entered.enter_context(context())
            yield


@dataclass
class Quorum:
    """What the lighthouse has granted this rank."""

    id: int
    # The step of the members that are furthest.
    step: int
    # This group's place among the members.
    position: int
    members: int
    store_address: str
    # Some member is to fetch the state in this round.
    has_healer: bool
    # Who heals from whom, by torchft's own names. A stage may change it.
    roles: dict[str, Any]
    # The GPU of the script's thread, or -1.
    device: int

    @property
    def heals(self) -> bool:
        return bool(self.roles["heal"])

    @property
    def serves(self) -> bool:
        return bool(self.roles["recover_dst_replica_ranks"])


class HealPutOff(BaseException):
    """`serve` or `fetch` may raise it. torchft would take an Exception for a failed round."""


@dataclass
class Reduction:
    """One call of `Manager.allreduce`."""

    tensor: Any
    operation: Any
    is_quantized: bool = False
    # The tensor's `ddp.BucketContents`, if it is a bucket.
    contents: Any = None
    # If a stage sets this, torchft uses `operation`, and gets its collective from `start(options)`.
    start: Callable[[Any], Any] | None = None
    # These are entered while the script waits for the result.
    while_awaited: list[Context] = field(default_factory=list)


@dataclass
class Vote:
    step: int
    in_favour: bool
    timeout: timedelta


@dataclass
class Stages:
    """Those from `ask` to `joined` run in torchft's quorum thread, and the rest in the script's."""

    # The script asks the Manager for its step, as a loop's condition does.
    step_asked: Stage
    # `start_quorum` was called, so the optimizer has applied the last step.
    begin: Stage
    ask: Stage
    granted: Stage  # (Quorum)
    reconfiguring: Span
    # A source is about to read its state.
    serve: Stage
    # It has handed its state to the transport.
    staged: Stage
    fetch: Stage  # (the source's position)
    fetched: Stage  # (the state)
    # The reconfigure and any transfer are over, whether they worked or not.
    joined: Stage  # (Quorum)
    # `start_quorum` is about to return.
    begun: Stage
    reduce: Stage  # (Reduction)
    # torchft starts a collective on its process group.
    before_collective: Stage
    after_collective: Stage
    # `should_commit` was called.
    computed: Stage
    vote: Stage  # (Vote)
    # The group has decided, and torchft has yet to count the step.
    voted: Stage  # (whether it commits)
    ended: Stage  # (whether it committed)

    # The script shuts its Manager or its process groups down, or ends. This can come twice.
    finished: Stage

    # Under LocalSGD and DiLoCo, around each step of the inner optimizer.
    before_local_step: Stage
    after_local_step: Stage
    error: Stage  # (the exception that torchft was told of)

    # Wherever in the step they happen:
    in_torchft: Span
    waiting_for_groups: Span
    waiting_for_the_gpu: Span
    joining: Span
    # Now and then, while the script waits for a quorum.
    while_waiting: Stage

    # If it says so, `start_quorum` waits for the quorum, so that the state can be read or loaded.
    may_heal: Callable[[], bool] | None
    # If it says so, the round fails without a quorum being asked for.
    skips_round: Callable[[], bool] | None

    # Each of these is called in place of torchft's own, unless it is None.
    collective: Callable[[Any, Any], Any] | None
    group_error: Callable[[], Exception | None] | None
    # It gets a call that waits for a peer and that nothing can wake.
    blocking_call: Callable[[Callable[[], Any]], Any] | None
