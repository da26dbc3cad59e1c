"""What a run's config.json holds."""

import json

import pytest

from ftjobs import __version__
from ftjobs.history.run_dir import RunDir
from ftjobs.model.config import RunConfig, Section
from ftjobs.model.errors import UsageError


@pytest.fixture
def run(tmp_path):
    run = RunDir(tmp_path / "run")
    run.create(RunConfig(scheduler="local"))
    return run


def test_every_setting_is_recorded_so_that_a_new_default_cannot_change_the_run(run):
    stored = json.loads((run.path / "config.json").read_text())
    assert stored.keys() == RunConfig.model_fields.keys()
    for name, section in RunConfig():
        if isinstance(section, Section):
            assert stored[name].keys() == type(section).model_fields.keys()


def test_a_setting_from_a_later_release_is_named_with_both_releases(run):
    run.history.write_text(run.history.read_text().replace(__version__, "9.0.0"))
    (run.path / "config.json").write_text('{"recovery": {"telepathy": true}}')
    with pytest.raises(UsageError, match=rf"9\.0\.0.*{__version__}.*recovery\.telepathy"):
        run.config()
