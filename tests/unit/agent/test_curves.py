import asyncio
from types import SimpleNamespace

from ftjobs.agent.attempts import curves
from ftjobs.history.rank_logs import LogReader

LOSS = {"loss": r"loss=(\S+)"}


def read(tmp_path, rounds, patterns=LOSS):
    """`rounds` are pairs of a step and what was printed in it. Returns the points and warnings."""
    path = tmp_path / "logs/group-0/attempt-0/rank-0.log"
    path.parent.mkdir(parents=True)
    points, warnings = {}, []

    async def train():
        log = LogReader(SimpleNamespace(path=tmp_path), 0, 0, 0)
        reader = curves.CurveReader(log, patterns, points.__setitem__, warnings.append)
        with path.open("a", buffering=1) as file:
            for step, text in rounds:
                print(text, file=file)
                reader.note_round(step)
                reader.read_soon()
                if reader._reading:
                    await reader._reading
        await reader.close()

    asyncio.run(train())
    return points, warnings


def test_numbers_are_read_as_scripts_print_them(tmp_path):
    printed = ["loss=2.5, lr=1", "\x1b[31mloss=1e-3\x1b[0m", "loss=1\nloss=2", "loss=nan", "loss=?"]
    points, _ = read(tmp_path, enumerate(printed, 1))
    assert points == {1: {"loss": 2.5}, 2: {"loss": 0.001}, 3: {"loss": 1.5}, 4: {"loss": None}}


def test_what_an_untrained_model_printed_before_its_heal_is_skipped(tmp_path):
    rounds = [(None, "loss=99"), (7, "loss=98"), (8, "loss=1")]
    assert read(tmp_path, rounds)[0] == {8: {"loss": 1}}


def test_a_long_run_stores_a_fixed_number_of_points_for_each_doubling(tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "_POINTS_PER_DOUBLING", 4)
    monkeypatch.setattr(curves, "_SETTLE_SECS", 0)
    points, _ = read(tmp_path, ((step, f"loss={step}") for step in range(1, 35)))
    assert list(points) == [*range(1, 8), *range(8, 16, 2), *range(16, 32, 4), 32, 34]
    assert points[20] == {"loss": 18.5}


def test_a_pattern_that_never_ends_is_dropped_and_the_rest_go_on(tmp_path):
    rounds = [(step, f"{'a' * 200} loss={step}") for step in (1, 2)]
    points, warnings = read(tmp_path, rounds, {"slow": r"(a|aa)+\1$"} | LOSS)
    assert points == {1: {"loss": 1}, 2: {"loss": 2}}
    assert warnings == ["the pattern of the curve slow is too slow, so it is dropped"]
