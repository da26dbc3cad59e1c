"""A fixed set of random episodes, and proof that the checkers find faults that we once had."""

import pytest

from ftjobs.agent.relay import quorums
from ftjobs.control import adoption
from ftjobs.control.liveness import Liveness
from ftjobs.control.policy import rollback
from ftjobs.control.state import RunState
from ftjobs.model.causes import CAUSES, CauseTraits
from ftjobs.runner import in_process
from ftjobs.worker.step import kept_results
from tests.simulation import rounds
from tests.simulation.checkers import Violation
from tests.simulation.faults import run_episode
from tests.simulation.training import Training

SEEDS = range(20)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_invariant_is_broken(seed):
    run_episode(seed)


def test_a_seed_always_gives_the_same_trace():
    traces = [], []
    for trace in traces:
        run_episode(3, trace.append)
    first, second = ([line for line in trace if "cannot write to" not in line] for trace in traces)
    assert first == second and sum("FAULT" in line for line in first) >= 40


def take_silence_for_loss(patch):
    def miss_them_all(liveness, suspects, now):
        for key in suspects:
            liveness.contacts[key].missed_at = now
        return []

    patch.setattr(Liveness, "_order_probes", miss_them_all)
    patch.setattr(Liveness, "_is_lost", lambda self, key, now, *_: now - self._seen_at(key) > 3)
    patch.setattr(Liveness, "_reasons_to_wait", lambda *_: {})


def leave_the_run_to_a_doomed_runner(patch):
    patch.setattr(in_process, "_has_lost_its_job", lambda *_: False)


def blame_the_script_for_a_refusal(patch):
    patch.setitem(CAUSES, "not-submitted", CauseTraits("script"))


def trust_only_the_history(patch):
    patch.setattr(adoption, "adopt_attempt", lambda *_: ())


def ignore_jumps_in_quorum_ids(patch):
    patch.setattr(quorums.Quorum, "could_fork", lambda quorum: False)


def let_each_rank_keep_what_it_can(patch):
    patch.setattr(kept_results, "results_to_keep", lambda by_rank: rounds.ALLREDUCES)


def keep_weights_of_its_own(patch):
    commit = Training.commit

    def commit_and_drift(training, round_, teams, alone):
        commit(training, round_, teams, alone)
        teams[-1].weights += 1

    patch.setattr(Training, "commit", commit_and_drift)


def succeed_without_group_0(patch):
    patch.setattr(RunState, "has_run_its_end", True)


def go_on_from_a_sleeper(patch):
    patch.setattr(rollback, "_disk_may_be_ahead", lambda *_: False)


@pytest.mark.parametrize(
    ("put_back", "seed", "invariant"),
    [
        (take_silence_for_loss, 0, "no healthy (node avoided|group stopped)"),
        (leave_the_run_to_a_doomed_runner, 8, "always a runner or one queued"),
        (blame_the_script_for_a_refusal, 3, "no healthy group given up"),
        (trust_only_the_history, 31, "no healthy group stopped|every group trains again"),
        (ignore_jumps_in_quorum_ids, 109, "one copy of the model"),
        (let_each_rank_keep_what_it_can, 0, "averaged over the same groups"),
        (keep_weights_of_its_own, 0, "have the same weights"),
        (succeed_without_group_0, 40, "group 0 has saved the final model"),
        (go_on_from_a_sleeper, 77, "no step is trained again that is saved"),
    ],
)
def test_a_random_episode_finds_a_fault_that_is_put_back(monkeypatch, put_back, seed, invariant):
    put_back(monkeypatch)
    with pytest.raises(Violation, match=invariant):
        run_episode(seed)
