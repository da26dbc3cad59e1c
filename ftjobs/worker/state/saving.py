"""Saves the registered state: regularly, when the agent orders it, and at the script's end.

The state is read on the script's own thread. A regular save copies it, and is written while
training goes on. The others hold the script until they are written.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.distributed import PrefixStore

from ftjobs.history.saved_states import SavedStates
from ftjobs.model import worker_messages as messages
from ftjobs.worker import threads
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.adapter.stages import Context, Quorum, Vote
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.state import memory
from ftjobs.worker.state.encoding import Encoded, encode
from ftjobs.worker.state.registered import RegisteredState
from ftjobs.worker.state.save_schedule import ALONE_SECS, SaveSchedule, interval_for
from ftjobs.worker.state.save_writer import STALL_SECS, Author, SaveWriter, describe

_NO_STATE = "the script has registered no state with its Manager"
_WAIT_SECS = 0.1


@dataclass
class _Task:
    """One save, and what it costs."""

    step: int
    order: int | None = None
    began_at: float = field(default_factory=time.monotonic)
    # None if training stands for as long as the save takes.
    stall_secs: float | None = None
    shares_the_cpu: bool = False

    @property
    def secs(self) -> float:
        return round(time.monotonic() - self.began_at, 4)

    @property
    def stalled_secs(self) -> float:
        return self.secs if self.stall_secs is None else self.stall_secs

    def interval_secs(self) -> float:
        """Ask it in the writer's thread."""
        return interval_for(self.stalled_secs + time.thread_time() * self.shares_the_cpu)


class Saves:
    """Its public methods are stages of a step. None of them raises."""

    def __init__(
        self,
        manager: Manager,
        link: AgentLink,
        state: RegisteredState,
        settings: Callable[[], messages.HookSettings],
        excused: Context,
        while_writing: Callable[[], None] = lambda: None,
    ) -> None:
        """Inside `excused`, this rank is not left behind for keeping the others waiting."""
        self._manager, self._link, self._state = manager, link, state
        self._settings, self._excused, self._while_writing = settings, excused, while_writing
        self._states = SavedStates(Path(settings().state_dir or ""))
        self._schedule = SaveSchedule(self._states)
        self._author = Author(settings().group, settings().attempt, manager.rank, manager.ranks)
        self._has_committed = self._is_due = self._is_reading = False
        # Under LocalSGD and DiLoCo, the optimizer's steps since the last commit.
        self._local_steps = 0
        self._asking_since: float | None = None
        self._has_peers = settings().replica_count > 1
        self._alone_since: float | None = None
        self._order: int | None = None
        # The latest save that was tried for each reason.
        self._tried: dict[str, tuple[int, int]] = {}
        self._background: tuple[SaveWriter, threading.Thread] | None = None
        self._may_read_inside_a_step = False

    @property
    def is_in_background(self) -> bool:
        return self._background is not None and self._background[1].is_alive()

    def take_order(self, order: messages.SaveNow) -> None:
        self._order = order.number
        if order.number is not None and not self._has_committed:
            self._link.send(messages.Settled(order.number, 0))

    def save_if_due(self) -> None:
        """Between two steps."""
        is_due, self._is_due = self._is_due, False
        if self._order is not None:
            self._save(f"order-{self._order}", self._order)
        elif is_due:
            self._save("regular", may_copy=True)

    def note_asking(self) -> None:
        self._asking_since = time.monotonic()

    def note_granted(self, quorum: Quorum) -> None:
        self._asking_since = None

    def save_while_asking(self) -> None:
        """The script waits for a quorum. No step has begun, so its weights are the last step's."""
        if (since := self._asking_since) is None or self._is_reading:
            return
        may_read = self._manager.script.stands or self._may_read_inside_a_step
        if self._order is not None:
            self._save(f"order-{self._order}", self._order)
        elif time.monotonic() - since > ALONE_SECS and may_read:
            self._save("stall")  # too few groups may be left for a step

    def propose(self, vote: Vote) -> None:
        """Rank 0 of the quorum's first group decides for its other ranks."""
        self._check_background()
        manager = self._manager
        if manager.rank > 0 or not self._leads() or self.is_in_background:
            return
        is_alone = manager.public.num_participants() == 1
        self._has_peers |= not is_alone
        is_alone &= self._has_peers
        self._alone_since = (self._alone_since or time.monotonic()) if is_alone else None
        try:
            if self._schedule.is_due(self._settings().checkpoint_secs, self._alone_since):
                manager.store.add(f"ftjobs/saves/{vote.step}/due", 1)
                self._is_due = True
        except (OSError, RuntimeError) as error:
            self._fail(_Task(vote.step), error)

    def note_round(self, committed: bool) -> None:
        manager = self._manager
        if committed:
            self._has_committed, self._local_steps = True, 0
        if committed and manager.ranks > 1 and self._leads():
            self._is_due = manager.store.check([f"ftjobs/saves/{self._step()}/due"])
        else:
            self._is_due &= committed
        if not self._leads():
            self._alone_since, self._has_peers = None, True

    def note_local_step(self) -> None:
        self._local_steps += 1

    def save_the_end(self) -> None:
        self._save("end")

    def _leads(self) -> bool:
        return bool(self._manager.public.participating_rank() == 0)

    def _step(self) -> int:
        return int(self._manager.public.current_step())

    def _save(self, reason: str, order: int | None = None, may_copy: bool = False) -> None:
        step, moment = self._step(), self._local_steps
        is_whole = self._has_committed and not self._manager.has_unloaded_state
        if not is_whole or self._tried.get(reason) == (step, moment):
            return
        self._tried[reason], task = (step, moment), _Task(step, order)
        try:
            with self._excused():
                state = self._read()
                copy = self._copy_of(state) if may_copy else None
                store = PrefixStore(f"ftjobs/saves/{step}/{reason}", self._manager.store.clone())
                writer = SaveWriter(self._states, self._author, store, copy or state, moment)
                writer.while_writing = self._while_writing
                if copy:
                    task.stall_secs = task.secs
                    task.shares_the_cpu = not any(tensor.is_cuda for tensor in state.tensors)
                    self._background = writer, threads.start(self._write, writer, task)
                else:
                    threads.start(self._write, writer, task)
                    self._wait_for(writer)
        except Exception as error:
            self._fail(task, error)

    def _read(self) -> Encoded:
        if self._state.is_empty:
            raise RuntimeError(_NO_STATE)
        self._is_reading = True
        try:
            state = encode(self._manager.public.state_dict(), self._state.read())
        finally:
            self._is_reading = False
        # FSDP gives up its gathered weights when it is asked for its state.
        self._may_read_inside_a_step |= not state.is_sharded
        if torch.cuda.is_initialized():  # the writer's thread has a stream of its own
            torch.cuda.current_stream().synchronize()
        return state

    def _copy_of(self, state: Encoded) -> Encoded | None:
        settings = self._settings()
        has_room = memory.has_room(state.size_bytes, settings.ranks_on_node, settings.memory_mb)
        if has_room and not self.is_in_background:
            with contextlib.suppress(RuntimeError, MemoryError):
                return state.copied()
        return None

    def _wait_for(self, writer: SaveWriter) -> None:
        limit_secs = self._settings().hang_timeout_secs
        if not writer.has_let_go.wait(_WAIT_SECS):
            self._link.send(messages.BeganSave(writer.step))
        while not writer.has_let_go.wait(_WAIT_SECS):
            if writer.has_stalled or time.monotonic() - writer.began_at > limit_secs:
                writer.is_abandoned = True
                too_slow = TimeoutError(f"writing it takes more than {limit_secs:g} s")
                raise self._stall() if writer.has_stalled else too_slow

    def _write(self, writer: SaveWriter, task: _Task) -> None:
        """In a thread of its own."""
        try:
            if save := writer.run(task.interval_secs, self._settings().hang_timeout_secs):
                size_bytes = sum(shard.size_bytes for shard in save.shards)
                self._link.send(messages.Saved(save.step, size_bytes, task.stalled_secs, task.secs))
            self._link.send(messages.Settled(task.order, task.step))
        except Exception as error:
            self._fail(task, error)
        finally:
            writer.has_let_go.set()

    def _check_background(self) -> None:
        if self._background and (writer := self._background[0]).has_stalled:
            if not writer.is_abandoned:
                self._fail(_Task(writer.step), self._stall())
            writer.is_abandoned = True

    def _stall(self) -> TimeoutError:
        return TimeoutError(f"{self._states.folder} has taken nothing for {STALL_SECS} s")

    def _fail(self, task: _Task, error: Exception) -> None:
        self._schedule.note_failure(self._settings().checkpoint_secs, task.stalled_secs)
        why, has_state = describe(error), not self._state.is_empty
        self._link.send(messages.CouldNotSave(task.step, why))
        self._link.send(messages.Settled(task.order, task.step, why, has_state))
