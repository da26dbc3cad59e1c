"""A power cut can leave any one file of a run empty, cut short or holed."""

import json
import shutil

import pytest

from ftjobs import api
from ftjobs.history import files
from ftjobs.history.run_dir import home
from ftjobs.model.errors import FtjobsError
from tests.harness import ROOT

(SAMPLE,) = (each.parent for each in ROOT.glob("tests/fixtures/format-3/*/history.jsonl"))
DAMAGES = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "holed": lambda data: data[: len(data) // 3] + bytes(len(data) // 3) + data[-len(data) // 3 :],
}
READ = ("history.jsonl", "config.json", "notify.json", "token", "runners/1/runner.json")


@pytest.fixture
def directory():
    copy = shutil.copytree(SAMPLE, home() / SAMPLE.name)
    (copy / "notify.json").write_text(json.dumps({"events": ["ended"]}))
    files.warn_of_damage.cache_clear()
    return copy


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", READ)
def test_it_is_listed_stopped_and_removed_and_the_rest_name_the_file(directory, name, damage):
    (directory / name).write_bytes(DAMAGES[damage]((directory / name).read_bytes()))
    (run,) = api.runs()
    assert run.status().run_id == SAMPLE.name and list(run.logs(group=0))
    assert run.stop().ended
    for command in (run.report, run.settings, lambda: list(run.runner_lines())):
        try:
            command()
        except FtjobsError as error:
            assert name in str(error)
    assert api.remove(run, checkpoints=True) == [] and not directory.exists()


def test_a_history_that_has_lost_any_stretch_of_records_can_be_read(directory, caplog):
    lines = (directory / "history.jsonl").read_bytes().splitlines(keepends=True)
    rare = [number for number, line in enumerate(lines) if b'"type":"step"' not in line]
    for first, length in ((first, length) for first in rare for length in (1, 12)):
        kept = [*lines[:first], b"\0\0\n", *lines[first + length :]]
        (directory / "history.jsonl").write_bytes(b"".join(kept))
        run = api.Run(str(directory))
        assert run.status().run_id == run.report().run_id == SAMPLE.name
        assert list(run.runner_lines())
    assert "history.jsonl is damaged" in caplog.text
