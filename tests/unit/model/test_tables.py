"""The tables and messages that other packages rely on."""

import re
from typing import get_args

import pytest

from ftjobs import platforms
from ftjobs.history.records import encode
from ftjobs.model import events
from ftjobs.model import worker_messages as messages
from ftjobs.model.causes import CAUSES, Cause
from ftjobs.model.client_messages import StopRun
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
    sent = messages.FoundNotFinite(step=3, entries=["é"])
    assert messages.decode(messages.encode(1, sent)) == (1, sent)


@pytest.mark.parametrize(
    "line", [b"\xff", b"{}", b"7", b'[0, "Nothing", {}]', b'[0, "Pulse", {"waiting": true}]']
)
def test_a_bad_worker_message_is_refused(line):
    with pytest.raises(ValueError, match="not a message of this ftjobs"):
        messages.decode(line)


STORED_TYPES = """
agent_connected agent_leaving agent_lost agent_silent attempt_ended attempt_started attempt_stopping
bad_gradients check_overruled checkpoint_loaded code_seen curves_read end_reached fault_delivered
fault_injected fault_missed fault_survived gradient_spiked group_abandoned groups_gathered
hang_detected heal_started hooks_installed job_ended job_seen launch_requested launch_retired
launch_submitted lead_changed left_behind left_early node_checked node_dropped notice quorum_joined
restart_requested rollback_ended rollback_started rounds_failing run_created run_ended run_ending
runner_started save_began save_failed save_found save_settled scaled service_ready settings_changed
spare_taken state_compared state_fetched state_held state_not_finite state_saved step step_failed
step_offered stop_refused stop_requested straggling straggling_ended submit_failed turn_began
turn_ended worker_failed workers_exited
group_count_used model_failed no_torchft_seen own_count_seen state_differed
"""


def test_no_stored_record_has_lost_its_name():
    kinds = get_args(get_args(events.Stored)[0])
    assert sorted(kind.model_fields["type"].default for kind in kinds) == sorted(
        STORED_TYPES.split()
    )


def test_the_records_that_every_release_compares_as_bytes_stay_the_same():
    assert encode(events.RunEnded(at=1)) == b'{"at":1.0,"type":"run_ended"}\n'
    assert StopRun().model_dump_json() == '{"type":"stop"}'
