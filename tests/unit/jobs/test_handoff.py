"""What `torchx run` is given for a job, and what that job then reads."""

import stat

import pytest

from ftjobs import api, components
from ftjobs.jobs import handoff
from ftjobs.model.errors import UsageError


@pytest.mark.parametrize("component", ["train", "replica_group"])
def test_no_variable_or_argument_is_in_the_batch_script(tmp_path, monkeypatch, component):
    monkeypatch.setenv("FTJOBS_HOME", str(tmp_path))
    make = getattr(components, component)
    app = make("--key=hush-1", env={"KEY": "hush-2"}, lighthouse="http://127.0.0.1:1")
    (role,) = app.roles
    assert role.env == {"FTJOBS_HOME": str(tmp_path)} and "hush" not in repr(app)

    name = app.name + handoff.OF_A_RUN * (component == "train")
    assert (api.queued() is not None) == (component == "train")
    config = handoff.read(name)
    assert (config.args, config.env) == (["--key=hush-1"], {"KEY": "hush-2"})
    (file,) = tmp_path.glob(".submitted/*")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    handoff.discard(name)
    with pytest.raises(UsageError, match="FTJOBS_HOME must be shared"):
        handoff.read(name)
