import contextlib
import json
import os
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ftjobs import api
from ftjobs.history import records
from ftjobs.history.rank_logs import LogReader
from ftjobs.history.records import HistoryReader, HistoryWriter, read_history
from ftjobs.history.run_dir import RunDir, find_run, home
from ftjobs.model import events as ev
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UsageError
from ftjobs.worker.process.log_pump import LogPump
from tests.harness import ROOT
from tests.plain_run import digest_of

# A run in each format, with its paths and host name replaced. Never regenerate one: users have
# its like.
STORED = {
    sample.name.removeprefix("format-"): next(sample.glob("*/history.jsonl"))
    for sample in (ROOT / "tests" / "fixtures").glob("format-*")
}
assert str(ev.FORMAT) in STORED
HISTORY = STORED["1"].read_bytes()


def is_within(expected, actual):
    """Later releases may add keys."""
    if isinstance(expected, dict):
        return all(
            key in actual and is_within(value, actual[key]) for key, value in expected.items()
        )
    if isinstance(expected, list):
        return len(expected) == len(actual) and all(map(is_within, expected, actual))
    return actual == (pytest.approx(expected) if isinstance(expected, float) else expected)


@pytest.mark.parametrize(
    ("sample", "groups", "logged"),
    [
        ("1", 3, "done step"),
        ("2", 3, "OSError: the planted cable"),
        ("2-spares", 2, "commit 1 "),
        ("3", 2, "done 150"),
        ("4", 3, "done 119"),
    ],
)
def test_a_stored_run_opens_whole(tmp_path, sample, groups, logged):
    stored, number = STORED[sample].parent, int(sample[0])
    run = api.Run(str(shutil.copytree(stored, tmp_path / stored.name)))
    records = list(HistoryReader(run.directory / "history.jsonl").read())
    assert (records[0].format, len(records)) == (number, STORED[sample].read_bytes().count(b"\n"))
    for name, value in (("status", run.status()), ("report", run.report())):
        expected = json.loads((stored.parent / f"{name}.json").read_text())
        assert is_within(expected, value.model_dump(mode="json")), name
    assert RunDir(run.directory).config().replica_count == groups
    assert any(line.startswith(logged) for line in run.logs(group=0))


@pytest.mark.parametrize(("sample", "step"), [("3", 150), ("4", 119)])
def test_a_stored_state_gives_the_weights_that_its_script_ended_with(tmp_path, sample, step):
    run = api.Run(str(STORED[sample].parent))
    assert run.export(tmp_path / "state.pt") == step
    weights = torch.load(tmp_path / "state.pt")["default"]["model"].values()
    assert f"done {step} {digest_of(weights)}" in run.logs(group=0)


def test_a_history_cut_at_any_byte_keeps_its_whole_records_and_can_be_continued(tmp_path):
    path, content = tmp_path / "history.jsonl", HISTORY[:1500]
    for cut in range(content.index(b"\n") + 1, len(content)):
        path.write_bytes(content[:cut])
        reader = HistoryReader(path)
        assert len(list(reader.read())) == content[:cut].count(b"\n")
        with contextlib.closing(HistoryWriter(path, reader.offset)) as writer:
            writer.append(ev.RunEnded(at=1))
        assert list(reader.read()) == [ev.RunEnded(at=1)]


def test_a_newer_format_is_refused_by_name(tmp_path):
    path = tmp_path / "history.jsonl"
    path.write_bytes(HISTORY.replace(b'"format":1', b'"format":9'))
    with pytest.raises(UsageError, match="format 9, and this ftjobs reads up to format 4"):
        read_history(path)


@given(
    st.integers(0, 4000),
    st.integers(0, 30),
    st.binary(max_size=12) | st.sampled_from([b"-", b"9", b"null"]),
)
def test_a_damaged_history_is_read_or_refused_but_never_crashes(tmp_path_factory, at, length, junk):
    directory = tmp_path_factory.getbasetemp() / "damaged"
    directory.mkdir(exist_ok=True)
    (directory / "history.jsonl").write_bytes(HISTORY[:at] + junk + HISTORY[at + length :])
    try:
        assert api.Run(str(directory)).status().step > 0
    except UsageError as error:
        assert "history.jsonl" in str(error)


def test_a_run_may_go_unnamed_only_when_that_is_unambiguous():
    def create(run_id, ended):
        run = RunDir(home() / run_id)
        run.create(RunConfig(name=run_id[0]))
        if ended:
            with contextlib.closing(
                HistoryWriter(run.history, run.history.stat().st_size)
            ) as writer:
                writer.append(ev.RunEnded(at=1))
        return run

    with pytest.raises(UsageError, match="there is no run in"):
        find_run(None)
    old = create("a-1", ended=True)
    assert find_run(None) == old
    live = create("a-2", ended=False)
    assert find_run(None) == find_run("a") == live and find_run("a-1") == old
    create("b-1", ended=False)
    with pytest.raises(UsageError, match="several runs fit"):
        find_run(None)
    with pytest.raises(UsageError, match="there is no run"):
        find_run(f"../{home().name}/a-1")


def test_a_follower_sees_each_line_once_while_the_log_rotates(tmp_path):
    run = RunDir(tmp_path)
    output, source = os.pipe()
    log = run.attempt_logs(0, 0) / "rank-0.log"
    pump, reader, seen = LogPump(output, log, limit_bytes=100), LogReader(run), []
    for number in range(100):
        os.write(source, b"line %d\n" % number)
        pump.pump()
        seen += [line.text for line in reader.read()]
    pump.close()
    os.close(source)
    assert seen == [f"line {number}" for number in range(100)]
    assert sum(part.stat().st_size for part in log.parent.iterdir()) <= 200


def test_a_long_reading_tells_of_its_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_PROGRESS_SECS", 0)
    commit = records.encode(ev.StepCommitted(step=1, quorum_id=1, contributors=1))
    (path := tmp_path / "history.jsonl").write_bytes(
        records.encode(records.header_for("long", RunConfig(name="long"))) + commit * 20_000
    )
    with records.telling_of_progress((said := []).append):
        assert len(list(records.read_history(path)[1])) == 20_000
    assert said == ["reading the history: 50%", "reading the history: 100%"]
