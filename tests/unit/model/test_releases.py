"""A client, a runner and an image can be of different releases."""

import json

import pytest

from ftjobs import __version__, api
from ftjobs.agent.runner_link import RunnerLink
from ftjobs.control.state import RunState
from ftjobs.control.status import describe
from ftjobs.history.run_dir import RunDir
from ftjobs.model.agent_messages import Assignment, Hello, Update
from ftjobs.model.client_messages import Reply
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UsageError
from ftjobs.platforms.access import Access
from tests.harness import STORED_RUN


@pytest.fixture
def run(tmp_path):
    run = RunDir(tmp_path / "run")
    run.create(RunConfig(scheduler="local"))
    return run


def test_a_report_of_an_unknown_kind_is_skipped_and_the_next_is_taken():
    reports = [[1, {"type": "from the future"}], [2, {"type": "fault_delivered", "fault": 7}]]
    update = Update.model_validate_json(json.dumps({"sent": 0, "reports": reports}))
    (_, skipped), (_, taken) = update.reports
    assert "newer ftjobs" in skipped.message and taken.fault == 7


def test_an_order_of_an_unknown_kind_is_skipped_and_the_next_is_obeyed(run):
    link, obeyed = RunnerLink(run, Hello(group=0, launch=0, node=0, host="h"), 1), []
    link._take(b'{"type": "from the future"}', obeyed.append)
    link._take(b'{"type": "assignment", "attempt": 3, "from the future": 1}', obeyed.append)
    assert obeyed == [Assignment(attempt=3)]
    assert "newer ftjobs" in link._outbox.after(0)[0][1].message


def test_status_names_a_runner_of_the_first_release_which_does_not_name_itself(run, monkeypatch):
    status = describe(RunState.new(run.header()), True).model_dump(exclude={"release", "warnings"})
    monkeypatch.setattr(Access, "call", lambda *_: Reply(status=status))
    expected = f"the runner has ftjobs 0.1.0, and this command has {__version__}"
    assert api.Run(run).status().warnings == [expected]


def test_settings_that_are_left_alone_hold_no_key_that_the_first_release_refuses():
    def keys(section):
        nested = {f"{k}.{name}" for k, v in section.items() if isinstance(v, dict) for name in v}
        return {*section, *nested}

    first = json.loads((STORED_RUN / "config.json").read_text())
    assert keys(RunConfig().model_dump()) <= keys(first)


def test_a_setting_from_a_later_release_is_named_with_both_releases(run):
    run.history.write_text(run.history.read_text().replace(__version__, "9.0.0"))
    (run.path / "config.json").write_text('{"recovery": {"telepathy": true}}')
    with pytest.raises(UsageError, match=rf"9\.0\.0.*{__version__}.*recovery\.telepathy"):
        run.config()
