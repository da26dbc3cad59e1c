import itertools
import statistics
from collections import Counter

import pytest

from ftjobs.control.status import describe
from ftjobs.model import events as ev
from ftjobs.model.client_messages import Hit, Reply
from ftjobs.model.errors import UsageError
from ftjobs.punisher.loop import Punisher
from ftjobs.punisher.mixes import parse_mix
from ftjobs.punisher.schedule import Strike, draw_strikes, recorded_strikes
from ftjobs.punisher.targets import Aim, aim_strike, check_aim
from tests.unit.control.driver import Driver


def strikes(count, fault="cancel", distribution="exponential", seed=1):
    return list(itertools.islice(draw_strikes(parse_mix(fault), 300, distribution, seed), count))


@pytest.mark.parametrize(
    ("distribution", "spread"), [("exponential", 300), ("uniform", 173), ("fixed", 0)]
)
def test_intervals_have_the_mtbf_as_their_mean(distribution, spread):
    intervals = [strike.after_secs for strike in strikes(5000, distribution=distribution)]
    assert statistics.fmean(intervals) == pytest.approx(300, rel=0.05)
    assert statistics.pstdev(intervals) == pytest.approx(spread, rel=0.05)


def test_a_seed_fixes_the_schedule():
    assert strikes(20, "llama3") == strikes(20, "llama3") != strikes(20, "llama3", seed=2)


def test_mixes():
    counts = Counter(strike.kind for strike in strikes(4000, "sigkill=3, pause"))
    assert counts["sigkill"] / counts["pause"] == pytest.approx(3, rel=0.1)
    assert sorted(parse_mix("llama3").values()) == [32, 35, 54, 72, 78, 148]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sigkil", "did you mean sigkill"),
        ("", "choose from"),
        ("oom=0", "positive"),
        ("oom=nan", "positive"),
        ("oom=x", "positive"),
    ],
)
def test_a_bad_mix_is_refused(text, message):
    with pytest.raises(UsageError, match=message):
        parse_mix(text)


def targets(run, **aim):
    status = describe(run.state, runner_alive=True)
    check_aim(Aim(**aim), next(iter(strikes(1))), status)
    requests = [aim_strike(strike, Aim(**aim), status) for strike in strikes(60)]
    return {each if isinstance(each, str) else tuple(sorted(each.groups)) for each in requests}


def test_any_training_group_can_be_hit_unless_it_is_protected():
    run = Driver(groups=3).train()
    assert targets(run) == {(0,), (1,), (2,)}
    assert targets(run, protect=[1], burst=2) == {(0, 2)}
    run.crash(2)
    assert targets(run) == {(0,), (1,)} and targets(run, groups=[2]) == {(2,)}
    with pytest.raises(UsageError, match="protected"):
        targets(run, groups=[1], protect=[1])
    with pytest.raises(UsageError, match="no group 3"):
        targets(run, groups=[3])


def test_with_only_queued_groups_kill_one_waits_and_kill_all_cancels_them():
    run = Driver()
    run.tell(*(ev.LaunchSubmitted(**run.launch(group), job_id=str(group)) for group in (0, 1)))
    assert targets(run) == {"no group that can be hit is up"}
    assert targets(run, burst=None) == {(0, 1)}


def test_a_loop_makes_no_strike_before_its_first_step():
    training = describe(Driver().train().state, runner_alive=True)
    statuses = (training.model_copy(update={"step": step}) for step in itertools.count())
    seen, struck_at = [], []

    def status():
        seen.append(next(statuses))
        return seen[-1]

    def call(request):
        struck_at.append(seen[-1].step)
        return Reply(hits=[Hit(kind="cancel", group=0)])

    Punisher(call, status, print).punish([Strike(0, "cancel")], Aim(), from_step=3)
    assert len(struck_at) == 1 and struck_at[0] >= 3


def test_a_replay_keeps_the_times_and_keeps_bursts_together():
    history = [
        ev.StepCommitted(at=100, step=1, quorum_id=1, contributors=3),
        *(
            ev.FaultInjected(at=107, fault=g, kind="pause", group=g, node=0, rank=1, secs=2)
            for g in (0, 2)
        ),
        ev.FaultInjected(at=110, fault=3, kind="lighthouse", group=ev.LIGHTHOUSE),
    ]
    assert recorded_strikes(history) == [
        Strike(7, "pause", 0, (0, 2), 0, 1, 2),
        Strike(3, "lighthouse"),
    ]
