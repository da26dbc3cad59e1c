import math
import random

import pytest

from ftjobs.simulate.world import Cluster, FailureCost, Scenario, restart_goodput, simulate


def outcome(groups, cost, mtbf_secs=100, interval_secs=50, failures=400, **rest):
    return simulate(
        Scenario(groups, 1, 1.0, mtbf_secs, failures * mtbf_secs, interval_secs, [cost], **rest)
    )


def test_stalls_cost_everyone_and_recoveries_cost_one_group():
    stalled = outcome(10, FailureCost(stall=5))
    assert stalled.goodput == pytest.approx(1 - 5 * stalled.failures / 40_000, abs=0.003)
    slow = outcome(10, FailureCost(start=15, heal=5))
    assert slow.goodput == pytest.approx(1 - 20 * slow.failures / 400_000, abs=0.002)
    assert stalled.rollbacks == slow.rollbacks == 0
    assert [stalled.failures, slow.failures] == pytest.approx([400, 400], rel=0.2)


def test_a_finished_step_costs_only_the_failed_group_and_that_two_steps():
    cost = FailureCost(join=0.05, heal=0.1).with_longer_steps(0.9, finishes_steps=True)
    finished = outcome(10, cost, finishes_steps=True)
    assert (1 - finished.goodput) * 400_000 / finished.failures == pytest.approx(2, abs=0.1)


def test_one_group_alone_is_no_better_than_restarting_from_a_checkpoint():
    alone = outcome(1, FailureCost(start=1), failures=1500)
    assert alone.rollbacks > 1400
    assert alone.goodput == pytest.approx(restart_goodput(100, 50, 0, 1), rel=0.03)


def test_the_restart_formula_matches_a_direct_simulation():
    rng, elapsed, kept = random.Random(0), 0.0, 0
    for _ in range(20_000):
        life = rng.expovariate(1 / 100)
        elapsed += life
        kept += max(0, (life - 20) // (40 + 10)) * 40
    assert restart_goodput(100, 40, 10, 20) == pytest.approx(kept / elapsed, rel=0.02)


def test_spares_take_the_queue_out_of_a_nodes_loss():
    def with_spares(count):
        cluster = Cluster(queue_secs=600, spare_queue_secs=600, nodes=4, spare_nodes=count)
        return outcome(20, FailureCost(start=10), mtbf_secs=600, failures=150, cluster=cluster)

    none, one, plenty = map(with_spares, (0, 1, 6))
    assert none.node_wait_secs == pytest.approx(600, abs=5)
    assert none.goodput == pytest.approx(1 - 610 * none.failures / (20 * 90_000), abs=0.004)
    # With one failure per refill, a pool of one is short for 600 / e seconds on average.
    assert one.node_wait_secs == pytest.approx(600 / math.e, rel=0.25)
    assert plenty.node_wait_secs < 1 and plenty.goodput > 0.999
