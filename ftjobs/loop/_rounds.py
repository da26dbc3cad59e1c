"""Takes one step through as many rounds as it needs to be committed.

A round is: a quorum, a roll call, each rank's share of the micro-batches that nobody has yet, the
sum of the gradients, a tally, and the vote. A rank keeps its own work through a failed round.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftjobs.loop import _refusals
from ftjobs.loop._buffers import Buffers
from ftjobs.loop._feed import Feed, seed_everything
from ftjobs.loop._gradients import Gradients
from ftjobs.loop._plan import MicroBatch, Plan, number_for
from ftjobs.loop._state import State
from ftjobs.loop._sums import ExactSums
from ftjobs.loop._team import Team
from ftjobs.loop._work import Tally, Work


class _RollCall(NamedTuple):
    """Each rank's answer. All get the largest of each, so a minus sign gives the smallest."""

    settings: int
    minus_settings: int
    steps_done: int
    minus_steps_done: int
    minus_group: int
    is_leader: int
    wants_to_stop: int
    is_inside_a_step: int
    has_work: int
    has_bad_work: int


class Rounds:
    def __init__(self, state: State, team: Team, plan: Plan, feed: Feed, exact: bool) -> None:
        self._state, self._team, self._plan, self._feed = state, team, plan, feed
        self._manager, self._exact = team.manager, exact
        self._work = Work(team, Buffers(state.models, team.device), exact)
        self._parameters = state.parameters()
        self._gradients = Gradients(self._parameters, self._work.sums, team, self._refuse_a_stray)
        self._has_committed = self._has_bad_work = self._is_last = False
        self._lacking: list[MicroBatch] = []
        self._leader = 0
        self._wants_to_stop = False
        # The script has been given a step that is not committed yet.
        self.is_inside_a_step = False
        # Where the latest round's step begins, and its mean loss once it is committed.
        self.position, self.loss = state.progress.position, 0.0
        # The micro-batch whose backward pass is due.
        self.current: MicroBatch | None = None
        state.on_load = self._forget
        self._forget()

    def begin(self, wants_to_stop: bool) -> bool:
        """Whether there is another step. If so, its first round has begun."""
        self._wants_to_stop = wants_to_stop
        if self._is_over():
            return False
        roll_call = self._join()
        while roll_call.wants_to_stop and not roll_call.is_inside_a_step:
            # It takes a commit of its own, or a failure could hide it from some groups.
            if self._manager.should_commit():
                progress = self._state.progress
                self._state.progress = replace(progress, leader=self._leader, stopped_in=_run_id())
                return False
            roll_call = self._join()
        self.is_inside_a_step = not self._is_over()
        seed_everything("before", self._plan.seed, self.position.steps_done)
        return self.is_inside_a_step

    def micro_batches(self) -> Iterator[Any]:
        """It ends when the step is committed."""
        self._follow_the_parameters()
        while True:
            yield from self._compute_own_share()
            self._gradients.reduce()
            tally = self._work.tally(len(self._wanted()), len(self._parameters), self._gradients)
            if tally and self._needs_another_pass(tally):
                continue
            if self._manager.should_commit():
                assert tally is not None
                self._apply(tally)
                return
            self._keep_what_is_sound()
            self._join()

    def backward(self, loss: Tensor, weight: float | None, scale: Callable[[Tensor], Any]) -> None:
        micro, self.current = self.current, None
        assert micro is not None
        weight = 0 if micro.is_filler else len(micro.samples) if weight is None else weight
        # With no weight the loss may be 0/0. But FSDP needs all ranks in the pass.
        if weight or self._team.is_sharded:
            share = weight / len(self._plan.batch_at(self.position))
            self._gradients.backward(scale(loss * share), self._is_last)
        if not micro.is_filler:
            self._work.note(micro, loss, weight)

    def close(self) -> None:
        self._gradients.close()
        self._feed.close()

    def _refuse_a_stray(self) -> None:
        if self.is_inside_a_step:
            raise _refusals.misuse("call step.backward(loss) in place of loss.backward()")

    def _is_over(self) -> bool:
        step = self._manager.current_step()  # this makes ftjobs load any saved state
        progress, final_step = self._state.progress, self._manager.final_step
        if progress.stopped_in == _run_id() or (final_step is not None and step >= final_step):
            return True
        return not self._plan.has_a_step_at(progress.position)

    def _wanted(self) -> list[MicroBatch]:
        return self._plan.micro_batches_at(self.position)

    def _join(self) -> _RollCall:
        """Returns in a round that has not failed so far. The state may have been healed."""
        self._manager.leads_between_steps = False
        while True:
            self._manager.start_quorum()
            self.position = self._state.progress.position
            self._follow_the_parameters()
            if (roll_call := self._call_the_roll()) and self._deal(roll_call):
                return roll_call
            self._manager.should_commit()

    def _follow_the_parameters(self) -> None:
        self._parameters = self._state.parameters()
        if not self._gradients.fits(self._parameters):
            team, model = self._team, self._state.models[0]
            _refusals.check_parameters(model, self._parameters, team.ranks, self._exact)
            self._gradients.close()
            self._gradients = Gradients(
                self._parameters, self._work.sums, team, self._refuse_a_stray
            )

    def _call_the_roll(self) -> _RollCall | None:
        plan, progress, group = self._plan, self._state.progress, self._team.group
        sizes = plan.batch_size, plan.micro_batch_size, plan.drop_last
        trained = [each.requires_grad for each in self._parameters]
        settings = number_for(plan.order, plan.seed, sizes, self._exact, trained)
        done = progress.position.steps_done
        own = _RollCall(
            *(settings, -settings, done, -done, -group, group == progress.leader),
            *(self._wants_to_stop, self.is_inside_a_step, bool(self._work), self._has_bad_work),
        )
        if (merged := self._team.largest(torch.tensor(own))) is None:
            return None
        roll_call = _RollCall(*merged.tolist())
        if why := self._why_they_disagree(own, roll_call):
            self._team.fail(why)
            return None
        return roll_call

    def _why_they_disagree(self, own: _RollCall, roll_call: _RollCall) -> str | None:
        """The rank that is at fault raises, and the others only lose the round."""
        plan, progress = self._plan, self._state.progress
        if own.steps_done < roll_call.steps_done:
            raise RuntimeError("this rank has missed its group's heal, so the group must restart")
        if roll_call.steps_done != -roll_call.minus_steps_done:
            return "a rank has missed its group's heal"
        if roll_call.settings != -roll_call.minus_settings:
            why = (
                "the ranks differ in the dataset's length, the batch sizes, the seed, `exact` or "
                "which parameters are trained; give every rank the whole dataset and equal settings"
            )
            if self._has_committed:
                return why
            raise ValueError(why)
        if progress.position.samples_done and progress.order != plan.order:
            raise ValueError(
                f"the state is from the middle of an epoch of {progress.order}, and this script "
                f"has {plan.order}; those can change only between two epochs"
            )
        return None

    def _deal(self, roll_call: _RollCall) -> bool:
        progress = self._state.progress
        self._leader = progress.leader if roll_call.is_leader else -roll_call.minus_group
        if roll_call.has_bad_work or not roll_call.has_work:
            self._forget()
        lacking = self._wanted()
        if roll_call.has_work and not roll_call.has_bad_work:
            if (found := self._work.lacking(lacking)) is None:
                return False
            lacking = found
        self._lacking = lacking
        return True

    def _compute_own_share(self) -> Iterator[Any]:
        seat, wanted, buffers = self._team.seat, self._wanted(), self._work.buffers
        share, at_the_start = seat.share_of(self._lacking), buffers.read()
        is_usual = self._lacking == wanted
        self._manager.has_the_longest_share = is_usual and seat.has_the_longest_share(wanted)
        self._gradients.begin()
        batches = self._feed.load(share, self.position, seat)
        for micro, batch in zip(share, batches, strict=True):
            seed_everything("model", self._plan.seed, micro.step, micro.place)
            self.current, self._is_last = micro, micro is share[-1]
            yield batch
            buffers.put(at_the_start)

    def _needs_another_pass(self, tally: Tally) -> bool:
        sums, wanted = self._work.sums, self._wanted()
        if isinstance(sums, ExactSums) and (misfits := sums.misfits(tally.peaks, len(wanted))):
            self._work.clear()
            sums.levels, self._lacking = sums.levels | misfits, wanted
            return True
        self._lacking = []
        return tally.must_send_again

    def _keep_what_is_sound(self) -> None:
        """Work on another grid than the state's could not be added to a healer's."""
        error, sums = self._manager.errored(), self._work.sums
        # That is how the gradient guard says that somebody's gradients are wrong.
        is_vetoed = isinstance(getattr(error, "original_exception", None), FloatingPointError)
        has_new_grid = isinstance(sums, ExactSums) and sums.levels != self._state.progress.levels
        self._has_bad_work = is_vetoed or has_new_grid
        self._gradients.abandon()

    def _apply(self, tally: Tally) -> None:
        progress, sums, plan = self._state.progress, self._work.sums, self._plan
        divisor = tally.weight / len(plan.batch_at(progress.position))
        self._gradients.deliver(set(tally.peaks), divisor or 1)
        self._work.buffers.put_words(tally.buffers)
        levels = progress.levels
        if isinstance(sums, ExactSums):
            levels = sums.next_levels(tally.peaks, len(self._wanted()))
        position = plan.after(progress.position)
        self._state.progress = replace(
            progress, position=position, order=plan.order, leader=self._leader, levels=levels
        )
        self.loss, self._has_committed, self.is_inside_a_step = tally.loss, True, False
        self._manager.leads_between_steps = self._leader == self._team.group
        self._forget()
        seed_everything("after", plan.seed, position.steps_done)

    def _forget(self) -> None:
        self._work.clear()
        self._has_bad_work = False
        if isinstance(self._work.sums, ExactSums):
            self._work.sums.levels = self._state.progress.levels


def _run_id() -> str:
    return os.environ.get("TORCHELASTIC_RUN_ID", "")
