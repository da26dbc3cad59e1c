import time

import pytest

from ftjobs.model import events as ev
from ftjobs.report.page import render_page
from ftjobs.report.text import render_text
from tests.unit.report.histories import History, crowded, steady


@pytest.fixture
def in_tokyo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


def test_a_short_run(in_tokyo):
    history = steady().inject("sigkill", 1, 0.5).crash(1, 0.5, log="noise").restart(1, start=2)
    history.train(6).compare().crash(0, 1, log="one\ntwo\nthree\nValueError: four\n")
    history.inject("oom", 0, delivered=False).answer(ev.FaultMissed, reason="no worker")
    assert render_text(history.end("stopped").report()).split("\n") == [
        "Run toy-1 (2 groups, local, 36.0 s) stopped: it is over",
        "  goodput          90.0%",
        "  step efficiency  100.0%",
        "  steps            28, 1.00 s each",
        "  start-up         5.00 s",
        "  incidents        1 recovered, 1 unfinished; training stalled for 3.00 s",
        "  software         torch 2.13.0, torchft 2026.10.26; hooks: abort, phases",
        "",
        "#  at      target   fault    cause    stall   recovery    where   time",
        "1  25.5 s  group 1  sigkill  crashed  3.00 s  3.50 s      rank 0  2027-01-15 17:00:25 JST",
        "    detect 0.50, teardown 0.00, schedule 0.00, start 2.00, join 0.00, heal 1.00 s",
        "2  36.0 s  group 0  -        crashed  n/a     unfinished  rank 0  2027-01-15 17:00:36 JST",
        "    detect 0.00, teardown 0.00 s",
        "    rank 0 was killed by SIGKILL",
        "    | two",
        "    | three",
        "    | ValueError: four",
        "",
        "Not delivered: 1 oom: no worker",
        "",
        "Recovery paths taken: restart (1)",
        "Never taken: new job, heal, dropped round, left behind, hang, bad gradients, repair, "
        "rollback, continue, script's end again, spare, new lighthouse, new runner",
        "",
        "Verdict: PASS: the groups' state agreed at 3 compared steps, also after the last recovery",
    ]


def test_control_characters_are_spelled_out():
    nasty = "\x1b[31mred\x1b[0m \x1b]0;title\x07\x1b[2J\x9b\r\u202e é"
    history = History().boot().compare(None, diverged={nasty + "\nVerdict: PASS": 1})
    text = render_text(history.stop(1, "hung", 1, detail=nasty, log=nasty).report())
    assert all(line.isprintable() for line in text.split("\n"))
    assert text.count(r"red \x1b]0;title\x07\x1b[2J\x9b\r\u202e é") == 3
    assert "\nVerdict: PASS" not in text


def test_a_long_run_shows_its_worst_incidents():
    text = render_text(crowded(50, 200).crash(7, log="the last straw").report())
    assert len(text.split("\n")) < 50
    assert "the last straw" in text
    assert "the other 189" in text
    assert "sigkill 200 of 200 3.00 / 5.00 / 5.00 s 5.50 / 7.50 / 7.50 s" in " ".join(text.split())


def test_a_heal_is_the_sum_of_its_ranks_and_is_shown_with_its_incident():
    history = History().boot().train(20).crash(1)
    history.start(1).attempt(ev.QuorumJoined, 1)
    for rank, secs in enumerate([1.5, 2.0]):
        transfer = {"step": 21, "quorum_id": 2, "size_bytes": 3 * 10**9, "secs": secs}
        history.attempt(ev.StateFetched, 1, after=2 - 2 * rank, rank=rank, **transfer)
    report = history.train(1).attempt(ev.StateHeld, 1, step=22).report()
    (heal,) = report.heals
    assert (heal.group, heal.bytes, heal.secs, heal.bytes_per_sec) == (1, 6e9, 2, 3e9)
    assert "healed 6.0 GB in 2.00 s, 3.0 GB/s" in render_text(report)
    assert "Healed to step 21: 6.0 GB in 2.00 s, 3.0 GB/s" in render_page(report)


def test_a_group_that_was_left_behind_is_named_with_how_long_and_what_it_cost():
    history = History().boot().train(20)
    history.attempt(ev.LeftBehind, 1, after=5, step=22, quorum_id=1, rank=0, lag_secs=5)
    history.members = {0}
    history.train(8)
    assert "for 8.00 s, and it did not come back" in render_text(history.report())
    history.members = {0, 1}
    report = history.train(1).attempt(ev.StateHeld, 1, step=30).train(3).report()
    line = "Left behind: group 1 at step 22, for 9.00 s: rank 0 kept the others waiting for 5.0 s"
    assert line in render_text(report) and line in render_page(report)
    assert (report.stall_secs, report.incidents) == (5, [])
