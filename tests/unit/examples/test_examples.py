"""The bundled trainer's checkpoints and data position, in one process."""

import importlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from threading import Barrier, local

import pytest
import torch
import torch.distributed as dist
from torchft.coordination import LighthouseServer

EXAMPLES = Path(__file__).parents[3] / "examples"


class Killed(BaseException):
    pass


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def checkpoints(example):
    return example("checkpoints")


@pytest.fixture
def on_two_ranks(checkpoints, tmp_path, monkeypatch):
    """Runs `action(store, rank)` on two threads that stand in for one group's ranks."""

    def run(action):
        barrier, values, thread = Barrier(2, timeout=30), [None, None], local()

        def gather(value):
            values[thread.rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        def as_rank(rank):
            thread.rank = rank
            try:
                return action(checkpoints.Checkpoints(tmp_path, rank, 2), rank)
            except Killed:
                barrier.abort()
                raise

        monkeypatch.setattr(checkpoints, "from_all_ranks", gather)
        with ThreadPoolExecutor(2) as pool:
            return [pool.submit(as_rank, rank) for rank in range(2)]

    return run


class DiesWhenSaved:
    def __reduce__(self):
        raise Killed


def names(directory):
    return {path.name for path in directory.iterdir()}


def test_the_newest_is_loaded_and_old_ones_are_pruned(checkpoints, tmp_path):
    store = checkpoints.Checkpoints(tmp_path)
    assert store.load() is None
    for step in (8, 9, 10, 11, 100):
        store.save(step, {"step": step})
    assert store.load() == {"step": 100}
    assert names(tmp_path) == {"step-10", "step-11", "step-100"}


def test_a_killed_writer_leaves_the_last_checkpoint_and_its_draft_is_pruned(checkpoints, tmp_path):
    store = checkpoints.Checkpoints(tmp_path)
    store.save(1, {"step": 1})
    with pytest.raises(Killed):
        store.save(2, {"step": DiesWhenSaved()})
    assert store.load() == {"step": 1}
    for step in (3, 4, 5):
        store.save(step, {"step": step})
    assert names(tmp_path) == {"step-3", "step-4", "step-5"}


@pytest.mark.parametrize("victim", [0, 1])
def test_shards_of_a_killed_group_are_never_loaded_or_mixed_in(on_two_ranks, victim):
    def loaded():
        return [each.result() for each in on_two_ranks(lambda store, rank: store.load())]

    on_two_ranks(lambda store, rank: store.save(1, {"old": rank}))
    on_two_ranks(
        lambda store, rank: store.save(2, {"torn": DiesWhenSaved() if rank == victim else rank})
    )
    assert loaded() == [{"old": 0}, {"old": 1}]
    on_two_ranks(lambda store, rank: store.save(2, {"new": rank}))
    assert loaded() == [{"new": 0}, {"new": 1}]


def test_the_first_of_two_writers_of_a_step_wins(checkpoints, tmp_path):
    for group in (0, 1):
        checkpoints.Checkpoints(tmp_path).save(5, {"group": group})
    assert checkpoints.Checkpoints(tmp_path).load() == {"group": 0}
    assert names(tmp_path) == {"step-5"}


def test_loading_moves_on_when_its_checkpoint_is_pruned(checkpoints, tmp_path, monkeypatch):
    store = checkpoints.Checkpoints(tmp_path)
    store.save(1, {"step": 1})
    load = torch.load

    def load_after_others_trained_on(*args, **kwargs):
        monkeypatch.setattr(torch, "load", load)
        for step in (2, 3, 4):
            store.save(step, {"step": step})
        return load(*args, **kwargs)

    monkeypatch.setattr(torch, "load", load_after_others_trained_on)
    assert store.load() == {"step": 4}


def test_another_group_size_is_refused(checkpoints, tmp_path):
    checkpoints.Checkpoints(tmp_path).save(1, {})
    with pytest.raises(ValueError, match="group of 2 rank"):
        checkpoints.Checkpoints(tmp_path, 0, 2).load()


def test_a_batch_depends_on_group_rank_and_position_alone(example):
    def contexts(group, rank, position):
        return example("byte_lm").Batches(group, rank).at(position)[0]

    assert torch.equal(contexts(0, 0, 7), contexts(0, 0, 7))
    for other in ((1, 0, 7), (0, 1, 7), (0, 0, 8)):
        assert not torch.equal(contexts(0, 0, 7), contexts(*other))


@pytest.fixture
def train(example, tmp_path, monkeypatch, capsys):
    """Runs a script as a lone group against a real lighthouse, and returns its lines."""
    threads = torch.get_num_threads()

    def run(script, *args):
        lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=1, quorum_tick_ms=5)
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=30))
        variables = {
            "RANK": 0,
            "LOCAL_RANK": 0,
            "WORLD_SIZE": 1,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": store.port,
            "TORCHFT_LIGHTHOUSE": f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}",
            "FTJOBS_CHECKPOINT_DIR": tmp_path,
            "FTJOBS_PROCESS_GROUP": "gloo",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr("sys.argv", [script, "--step-secs=0", *args])
        try:
            example(script).main()
        finally:
            lighthouse.shutdown()
        return capsys.readouterr().out.splitlines()

    yield run
    torch.set_num_threads(threads)


def test_a_resumed_run_repeats_the_uninterrupted_one_bit_for_bit(train, tmp_path):
    args = ("train_ddp", "--steps=40", "--checkpoint-every=25", "--log-every=5")
    whole = train(*args)
    shutil.rmtree(tmp_path / "step-40")
    assert train(*args) == ["resumed step 25 data position 25", *whole[5:]]
    assert whole[-1].startswith("done step 40 weights ")
    losses = [float(line.split()[3]) for line in whole[:-1]]
    assert losses[-1] < losses[0] - 1


@pytest.mark.parametrize(
    ("script", "args"),
    [
        ("train_local_sgd", ["--sync-every=3"]),
        ("train_diloco", ["--sync-every=9", "--num-fragments=3", "--sync-delay=1", "--alpha=0.5"]),
    ],
)
def test_semi_sync_resumes_its_shared_weights_and_counts_inner_batches(train, script, args):
    [done] = train(script, "--steps=4", *args)
    assert train(script, "--steps=4", *args) == ["resumed step 4 data position 12", done]
    assert train(script, "--steps=5", *args)[-1].split()[-1] != done.split()[-1]
