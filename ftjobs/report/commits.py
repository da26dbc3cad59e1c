"""The run's commits, kept in flat arrays because there can be millions."""

from array import array
from bisect import bisect_left, bisect_right
from typing import NamedTuple

from ftjobs.model.events import GroupRanges, StepCommitted, StepFailed
from ftjobs.report.model import Verdict


class Membership(NamedTuple):
    first_commit: int
    members: GroupRanges


class Rewind(NamedTuple):
    """The commits from index `next_commit` on continue from `step`."""

    next_commit: int
    step: int


class Commits:
    def __init__(self) -> None:
        self.times = array("d")  # never decreasing
        self.steps = array("q")  # increasing between rewinds
        self.quorum_ids = array("q")
        self.contributors = array("q")
        self.memberships: list[Membership] = []
        self.rewinds: list[Rewind] = []
        self.failed_rounds: set[tuple[int, int]] = set()
        self.latest_step = 0
        self.steps_lost = 0
        self.disorder: Verdict | None = None
        self._latest_time = float("-inf")

    def add(self, event: StepCommitted) -> None:
        if event.step <= self.latest_step and not self._accept_old_step(event):
            return
        if event.members is not None:
            self.memberships.append(Membership(len(self.times), event.members))
        if event.at > self._latest_time:
            self._latest_time = event.at
        self.latest_step = event.step
        self.times.append(self._latest_time)
        self.steps.append(event.step)
        self.quorum_ids.append(event.quorum_id)
        self.contributors.append(event.contributors)

    def add_failure(self, event: StepFailed) -> None:
        self.failed_rounds.add((event.step, event.quorum_id))

    def roll_back(self, step: int) -> int:
        """Return the number of steps that are lost."""
        lost = max(0, self.latest_step - step)
        self.steps_lost += lost
        self.rewinds.append(Rewind(len(self.times), step))
        self.latest_step = step
        return lost

    def first_after(self, at: float) -> float | None:
        index = bisect_left(self.times, at)
        return self.times[index] if index < len(self.times) else None

    def step_at(self, at: float) -> int:
        index = bisect_right(self.times, at)
        return self.steps[index - 1] if index else 0

    def last_with(self, group: int, since: float, until: float) -> float:
        """When `group` last took part in a commit, given that it did not rejoin after `since`.

        The others can train on long before a lost or hung group is noticed, so the run's last
        commit would hide most of the time to detect it.
        """

        def is_too_late(membership: Membership) -> bool:
            at = self.times[membership.first_commit]
            present = any(low <= group <= high for low, high in membership.members)
            return at > until or (at > since and not present)

        stop = bisect_right(self.times, until)
        position = bisect_left(self.memberships, True, key=is_too_late)
        if position < len(self.memberships):
            stop = min(stop, self.memberships[position].first_commit)
        return max(since, self.times[stop - 1]) if stop else since

    def _accept_old_step(self, event: StepCommitted) -> bool:
        step = event.step
        if step < self.latest_step and event.at > self._latest_time:
            self._note(f"steps went back from {self.latest_step} to {step} with no rollback", step)
            self.rewinds.append(Rewind(len(self.times), step - 1))
            return True
        first = self.rewinds[-1].next_commit if self.rewinds else 0
        index = bisect_left(self.steps, step, first)
        if index < len(self.steps) and self.steps[index] == step:
            self._note(f"two quorums committed step {step}", step)
        # Otherwise an agent's buffer arrived late, and the jump over this step already counts it.
        return False

    def _note(self, reason: str, step: int) -> None:
        self.disorder = self.disorder or Verdict(result="fail", reason=reason, step=step)
