"""Stragglers, which are named and never punished."""

import pytest

from ftjobs.control.outliers import Outliers
from ftjobs.control.status import describe
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Pace, Vitals
from tests.unit.control.driver import Driver


class Watched(Driver):
    def __init__(self, groups):
        super().__init__(groups=groups)
        self.outliers = Outliers()
        self.train()

    def go(self, steps, **by_group):
        """A step a second. Each keyword is a field of Pace, with a value for each group."""
        groups = range(self.state.replica_count)
        for _ in range(steps):
            self.now += 1
            self.commit(*groups)
            vitals = []
            for group in groups:
                own = {name: {0: values[group]} for name, values in by_group.items()}
                pace = Pace(lags={}, pause_secs=0, **own)
                idle = {"idle_secs": 0, "state": "running", "waiting": False}
                attempt = self.state.groups[group].attempt
                vitals.append((attempt, Vitals(attempt=0, rank=0, pace=pace, **idle)))
            self.tell(*self.outliers.check(self.state, vitals, self.now))
        return self


@pytest.mark.parametrize(
    ("busy_secs", "slow"),
    [
        ([1, 3, 1], [1]),
        ([3, 1], [0]),
        ([1, 2, 2, 1], [1, 2]),
        ([3, 3, 3], []),
        ([1, 1.2, 1], []),
        ([0.01, 0.03, 0.01], []),
        ([3], []),
    ],
)
def test_a_straggler_is_much_slower_than_its_peers(busy_secs, slow):
    run = Watched(len(busy_secs)).go(40, busy_secs=busy_secs)
    assert [event.group for event in run.of(ev.Straggling)] == slow
    assert not run.of(ev.AttemptStopping)


def test_a_few_slow_steps_make_no_straggler():
    run = Watched(2)
    for _ in range(5):
        run.go(8, busy_secs=[1, 3]).go(1, busy_secs=[1, 1])
    assert not run.of(ev.Straggling)


def test_status_names_a_straggler_for_as_long_as_it_is_one():
    run = Watched(2).go(12, busy_secs=[1, 3])
    assert describe(run.state, runner_alive=True).warnings == [
        "group 1 on host1.0 is a straggler: rank 0 takes 3.0 times as long as its peers, "
        "which adds 2 s to each step"
    ]
    run.go(12, busy_secs=[1, 9])
    assert [event.excess_secs for event in run.of(ev.Straggling)] == [2, 8]
    run.go(1, busy_secs=[1, 1.1])
    assert describe(run.state, runner_alive=True).warnings == []
