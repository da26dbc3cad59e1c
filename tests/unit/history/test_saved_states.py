import os

import pytest

from ftjobs.history.saved_states import MANIFEST, Save, SavedStates, Shard, newest_first


@pytest.fixture
def states(tmp_path):
    return SavedStates(tmp_path / "state")


def save(states, step, group=0, attempt=0, checksums=(1,)):
    shards = [Shard(f"rank-{rank}.0", 0, each) for rank, each in enumerate(checksums)]
    (made := Save(states.claim(step, ()), step, group, attempt, shards, step, 60)).publish()
    states.prune()
    return made


def steps(states):
    return [each.step for each in states.usable()]


def test_two_are_kept_and_one_of_them_is_verified_if_any_is(states):
    for step in (8, 9, 10):
        save(states, step)
    assert steps(states) == [10, 9]
    states.mark_verified(through_step=10)
    for step in (11, 12, 100):
        save(states, step)
    assert steps(states) == [100, 10]
    states.mark_verified(through_step=100)
    states.keep_the_newest()
    assert os.listdir(states.folder) == ["step-100.0"]


def test_a_draft_has_one_writer_and_is_never_loaded(states):
    save(states, 1)
    draft = states.claim(2, ())
    assert states.claim(2, ()) is None and steps(states) == [1]
    assert states.claim(2, [draft.name]) not in (None, draft)
    save(states, 3)
    assert sorted(os.listdir(states.folder)) == ["step-1.0", "step-3.0"]


def test_a_killed_writers_draft_makes_room_for_the_next(states):
    abandoned = states.claim(9, ())
    os.utime(abandoned, (0, 0))
    assert os.listdir(states.claim(5, ()).parent) == ["step-5.0"]


@pytest.mark.parametrize("content", [b"", b'{"format": 1, "st', bytes(100), b"[]", b"{}"])
def test_a_damaged_manifest_is_named_and_the_save_before_it_is_used(states, content):
    save(states, 1)
    (manifest := save(states, 2).path / MANIFEST).write_bytes(content)
    warnings = []
    assert [each.step for each in newest_first([states.folder], warnings.append)] == [1]
    assert str(manifest) in warnings[0]


def test_what_an_attempt_saves_after_the_run_went_on_without_it_never_counts(states):
    save(states, 10, group=1)
    states.write_dead_ends([(1, 0, 12)])
    save(states, 50, group=1)
    assert steps(states) == [10] and not states.has(12)
    save(states, 20, group=1, attempt=1)
    assert steps(states) == [20, 10]


def test_other_ranks_fit_only_if_all_saved_the_same(states):
    assert save(states, 1, checksums=(7, 7)).misfit(3) is None
    sharded = save(states, 2, checksums=(7, 8))
    (first := sharded.path / sharded.shards[0].name).write_text("[{}, [], false]\n")
    assert sharded.misfit(2) is None and "a group now has 3" in sharded.misfit(3)
    first.write_text("[{}, [], true]\n")  # DTensors can be sharded anew
    assert sharded.misfit(3) is None
