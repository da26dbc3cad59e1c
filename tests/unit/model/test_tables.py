"""The tables and messages that other packages rely on."""

import re
from typing import get_args

import pytest

from ftjobs import platforms
from ftjobs.model import worker_messages as messages
from ftjobs.model.causes import CAUSES, Cause
from ftjobs.model.platforms import PLATFORMS
from tests.harness import ROOT


def test_every_cause_has_its_traits():
    assert list(CAUSES) == list(get_args(Cause))


def test_every_platform_has_a_folder_and_no_other_code_asks_for_it_by_name():
    assert len({platforms.named(name) for name in PLATFORMS}) == len(PLATFORMS)
    asks = re.compile(rf"""scheduler (==|!=|in|not in) \(?"({"|".join(PLATFORMS)})""")
    assert asks.search('config.scheduler == "slurm"')
    assert [path for path in ROOT.glob("ftjobs/**/*.py") if asks.search(path.read_text())] == []


def test_a_worker_message_arrives_as_it_was_sent():
    sent = messages.Fingerprinted(step=3, rank=1, entries={"é": -(1 << 63)}, trained=None)
    assert messages.decode(messages.encode(1, sent)) == (1, sent)


@pytest.mark.parametrize(
    "line", [b"\xff", b"{}", b"7", b'[0, "Nothing", {}]', b'[0, "Pulse", {"waiting": true}]']
)
def test_a_bad_worker_message_is_refused(line):
    with pytest.raises(ValueError, match="not a message of this ftjobs"):
        messages.decode(line)
