import pytest

from ftjobs.model import events as ev
from tests.unit.report.histories import History, steady

LOCAL = {"inner.weight": 1}
STALE = {"optim.lr": 1}


def booted(**options):
    return History(**options).boot()


def diloco():
    return booted().compare(None).train(1).compare(diverged=LOCAL).train(1)


def commit(history, step, after=1):
    return history.add(ev.StepCommitted, after, step=step, quorum_id=9, contributors=1)


def heals(history, times, *, steps_between=1, hold=True, before_each=lambda history: None):
    for _ in range(times):
        history.train(steps_between)
        before_each(history)
        history.attempt(ev.HealStarted, 1, 0.1, step=history.step).train(1)
        if hold:
            history.attempt(ev.StateHeld, 1, step=history.step)
    return history.compare()


def partition(history):
    history.inject("partition", 1, 0.1).answer(ev.FaultSurvived, 0.1)


def late_buffer():
    history = steady()
    history.step += 5
    return commit(history.train(1, 6), 23, after=-4)


def late_comparison():
    history = steady().kill_and_recover(1)
    return history.add(ev.StateCompared, 1, step=21, rank=1, groups=2, entries=9, shared=4)


PASSES = {
    "no fault": steady(),
    "recovered": steady().kill_and_recover(1).compare(),
    "local by design": diloco().kill_and_recover(1).compare(),
    "local by design, no fault": diloco(),
    "no baseline, no divergence": booted().kill_and_recover(1).compare(None),
    "cut short by the end": steady().inject("sigkill", 1, 1).crash(1).end(),
    "still under way": steady().inject("sigkill", 1, 1).crash(1),
    "a missed fault leaves the baseline open": booted()
    .inject("oom", 1, delivered=False)
    .answer(ev.FaultMissed, reason="")
    .train(1)
    .compare(None)
    .train(1)
    .compare(diverged=LOCAL),
    "a frozen shard": diloco().compare(0, rank=1).compare(3).train(1).compare(3).compare(0, rank=1),
    "nothing changes after the fault": diloco().kill_and_recover(1).compare(0).train(1).compare(0),
    "rollback": steady().roll_back(10).train(2).compare(),
    "late steps": late_buffer(),
    "a heal and two repeats": heals(steady(), 3),
    "heals far apart": heals(steady(), 6, steps_between=10),
    "heals that faults explain": heals(steady(), 6, before_each=partition),
}


@pytest.mark.parametrize("name", PASSES)
def test_passes(name):
    assert PASSES[name].report().verdict.result == "pass"


UNKNOWNS = {
    "`verify` is off": steady(verify=False),
    "never compared": booted().train(30),
    "after the last recovery": steady().kill_and_recover(1).compare().kill_and_recover(0),
    "not compared after": late_comparison(),
    "too few undisturbed": booted().compare(None).kill_and_recover(1).compare(diverged=STALE),
    "by design": booted().compare(None, diverged=LOCAL),
    "to tell if": booted()
    .compare(None)
    .compare(None, rank=1)
    .kill_and_recover(1)
    .compare(diverged=STALE),
    "found no trained tensor": booted().compare(None).train(1).compare(0, LOCAL),
    "proves nothing": booted().compare(None).train(1).compare(0).train(1).compare(0),
}


@pytest.mark.parametrize("words", UNKNOWNS)
def test_too_little_evidence(words):
    verdict = UNKNOWNS[words].report().verdict
    assert verdict.result == "unknown"
    assert words in verdict.reason


@pytest.mark.parametrize(
    ("history", "words", "where"),
    [
        (
            diloco().kill_and_recover(1).compare(diverged=STALE).train(1).compare(4, {"w": 0}),
            "agreed before",
            (4, 1, "optim.lr"),
        ),
        (
            steady().crash(0, 1).restart(0).compare(diverged={"w": 0}),
            "agreed before",
            (22, 0, "w"),
        ),
        (
            booted().compare(None, {"w": 1}).train(1).compare(0).train(1).compare(0),
            "share no trained tensor",
            (1, 1, "w"),
        ),
        (
            steady().train(1).compare(0, {"w": 1}).kill_and_recover(1).compare(0),
            "share no trained tensor",
            (22, 1, "w"),
        ),
        (
            booted().kill_and_recover(1).compare(0, {"w": 1}).train(1).compare(0),
            "share no trained tensor",
            (2, 1, "w"),
        ),
        (commit(steady(verify=False), 3), "went back from 21 to 3", (3, None, None)),
        (commit(steady(), 21), "two quorums", (21, None, None)),
        (commit(steady(), 19, after=-2), "two quorums", (19, None, None)),
        (
            steady().inject("segfault", 1, 1).crash(1).end("failed"),
            "group 1 did not recover from the segfault",
            (None, 1, None),
        ),
        (
            steady()
            .crash(1, 1)
            .start(1)
            .inject("oom", 1)
            .crash(1)
            .add(ev.GroupAbandoned, group=1, reason=""),
            "did not recover from the oom",
            (None, 1, None),
        ),
        (heals(steady(), 4), "again and again", (28, 1, None)),
        (
            heals(steady().crash(1, 1).start(1), 4, steps_between=20, hold=False),
            "again and again",
            (104, 1, None),
        ),
    ],
)
def test_failures(history, words, where):
    verdict = history.report().verdict
    assert (verdict.result, (verdict.step, verdict.group, verdict.entry)) == ("fail", where)
    assert words in verdict.reason


@pytest.mark.parametrize(("verify", "result"), [("auto", "pass"), (True, "fail")])
def test_an_entry_that_is_not_trained_fails_only_a_strict_run(verify, result):
    history = steady(verify=verify).kill_and_recover(1)
    fields = {"rank": 0, "groups": 2, "entries": 9, "trained": 4, "diverged": {"ema.weight": 1}}
    verdict = history.add(ev.StateCompared, step=history.step, **fields).report().verdict
    assert verdict.result == result and "ema.weight" in verdict.reason


def test_a_script_that_never_asks_for_its_step_is_named_only_if_it_went_on_from_a_save():
    healed, resumed = steady().kill_and_recover(1), steady()
    for history in (healed, resumed):
        history.attempt(ev.OwnCountSeen, 1, step=9)
    assert not healed.report().warnings and "never asks" in resumed.report().warnings[0]


@pytest.mark.parametrize(
    ("group", "steps_after", "words"),
    [(1, 3, "repaired: 1"), (0, 0, "repaired: 1"), (1, 0, "last step's model of group 1")],
)
def test_a_difference_at_the_last_step_is_not_called_repaired(group, steps_after, words):
    history = steady(groups=3)
    found = {"since": 0, "rank": 0, "entries": ["w"], "weights_agree": False, "why": "outvoted"}
    history.add(ev.StateDiffered, step=history.step, suspects=[group], **found)
    reason = history.train(steps_after).report().verdict.reason
    assert words in reason and ("repaired" in reason) == ("repaired" in words)
