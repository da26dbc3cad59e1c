"""Tells the agent how each round ended, and why rounds keep failing."""

from ftjobs.model import worker_messages as messages
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.state.registered import RegisteredState

_NO_STATE = (
    "the script registered no state, so no group can heal from another; give its Manager "
    "`state_dict` and `load_state_dict`"
)


class RoundReporter:
    """The relay would learn of a commit only at the next quorum, and never of the last one."""

    def __init__(self, manager: Manager, link: AgentLink, state: RegisteredState) -> None:
        self._manager, self._link, self._state = manager, link, state
        self._first_error = ""

    def note_error(self, error: Exception) -> None:
        """torchft keeps a round's last error, and that is only a consequence of its first."""
        if isinstance(error, AssertionError) and self._state.is_empty:
            self._first_error = self._first_error or _NO_STATE
        self._first_error = self._first_error or f"{type(error).__name__}: {error}"

    def report(self, committed: bool) -> None:
        manager = self._manager
        error, self._first_error = self._first_error, ""
        if manager.quorum_id < 0:  # a finale's round, which had no quorum
            return
        groups, needed = manager.public.num_participants(), manager.min_groups
        if groups < needed and not error:
            error = f"the script's min_replica_size is {needed}, and {groups} group(s) took part"
        # One failed round is any fault's normal cost. After that, at the 2nd, 4th, 8th and so on.
        failures = manager.failed_commits
        if error and failures > 1 and failures.bit_count() == 1:
            self._link.send(messages.RoundsFail(error))
        if manager.rank == 0:
            step = manager.public.current_step() + (not committed)
            enough = groups >= needed
            self._link.send(messages.RoundEnded(step, committed, manager.quorum_id, groups, enough))

    def report_end(self) -> None:
        if self._manager.rank == 0:
            self._link.send(messages.ReachedEnd(self._manager.public.state_dict()["step"]))
