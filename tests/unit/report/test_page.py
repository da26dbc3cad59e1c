import contextlib
import html
import json
import os
import re
import shutil
import signal
import subprocess

import pytest

from ftjobs.model import events as ev
from ftjobs.report.curves import compare
from ftjobs.report.model import Report
from ftjobs.report.page import render_page
from tests.unit.report.histories import History, crowded, eventful, steady, with_loss

HOSTILE = (
    '</pre></title><script>alert(1)</script><img src=x id="injected"> {{ 7 * 7 }} $\\frac$ &lt;'
)

# The page allows no script, so a parent page looks into it and writes down what it sees.
INSPECTOR = """<!doctype html><meta charset="utf-8"><output></output>
<script>
function inspect(frame) {
  const page = frame.contentDocument;
  const all = (selector) => [...page.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((node) => node.textContent.trim());
  document.querySelector("output").textContent = JSON.stringify({
    title: page.title,
    heading: texts("h1"),
    banners: texts(".banner b"),
    verdict: texts("#verdict > *"),
    against: texts("#against td:first-child"),
    curves: texts("#curves h3"),
    tiles: texts(".tile b"),
    logs: texts("pre"),
    labels: texts("#timeline svg text"),
    bars: texts("#recoveries svg text"),
    charts: all("figure > svg").map((svg) => svg.getBoundingClientRect().height),
    foreign: all("script, img, link, iframe, #injected").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  });
}
</script>
<iframe width="WIDTH" height="900" onload="inspect(this)" srcdoc="PAGE"></iframe>
"""


@pytest.fixture
def browse(tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("Chromium is not on PATH")

    def browse(history, width=1200, against=None):
        path, report = tmp_path / "inspector.html", history.report()
        report.against = against and compare(report, against.report())
        page = html.escape(render_page(report))
        path.write_text(INSPECTOR.replace("WIDTH", str(width)).replace("PAGE", page), "utf-8")
        command = [
            chromium,
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--host-resolver-rules=MAP * ~NOTFOUND",
            f"--user-data-dir={tmp_path / 'profile'}",
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
            "--dump-dom",
            path.as_uri(),
        ]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, encoding="utf-8", start_new_session=True
        ) as process:
            try:
                dom, _ = process.communicate(timeout=120)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return json.loads(html.unescape(re.search("<output>(.*?)</output>", dom, re.S)[1]))

    return browse


def test_the_page_shows_the_run(browse):
    seen = browse(eventful())
    assert seen["verdict"][0] == "Verdict: pass"
    assert seen["tiles"] == ["83.5%", "100.0%", "6", "4.00 s", "16.0 s", "104"]
    lanes = {"runner", "lighthouse", *(f"group {group}" for group in range(5))}
    marks = {"sigkill", "pause", "preempted", "segfault", "deadlock"}
    assert lanes | marks | {"step", "participants"} <= set(seen["labels"])
    assert {"#1 group 1, sigkill", "5.30 s", "#4 lighthouse"} <= set(seen["bars"])
    assert [height > 100 for height in seen["charts"]] == [True, True]
    assert seen["logs"] == ["Traceback (most recent call last):\nRuntimeError: out of luck"] * 3
    assert seen["overflow"] == 0


def test_two_runs_side_by_side(browse):
    faulty = with_loss(with_loss(steady(), [4, 3]).kill_and_recover(1), [None, 1e308, 2])
    seen = browse(faulty, against=with_loss(steady(), [4, 3, 2, 1]))
    assert seen["against"][2:] == ["goodput", "healthy step", "loss, steps 23 to 25"]
    assert seen["curves"] == ["loss"]
    assert [height > 50 for height in seen["charts"]] == [True] * 3
    assert seen["overflow"] == 0


def test_text_from_the_run_stays_text_even_on_a_phone(browse):
    history = steady(name=HOSTILE).stop(1, "hung", 1, detail=HOSTILE, log=HOSTILE + "\x1b[2J")
    history.restart(1).compare(diverged={HOSTILE: 1})
    history.attempt(ev.HooksInstalled, 1, hooks=[HOSTILE], versions={HOSTILE: HOSTILE})
    history.inject("oom", 0, delivered=False).answer(ev.FaultMissed, reason=HOSTILE)
    history.launch(ev.AgentConnected, 0, node=0, host=HOSTILE).crash(0).restart(0)
    history.attempt(ev.CurvesRead, 1, step=history.step, values={HOSTILE: 1})
    history.add(ev.RunEnding, outcome="failed", message=HOSTILE)
    seen = browse(history, width=380, against=history)
    assert seen["foreign"] == 0
    assert seen["banners"][0] == "The run failed"
    assert seen["curves"] == [HOSTILE]
    assert seen["title"] == f"{HOSTILE}: ftjobs report"
    assert seen["heading"] == [HOSTILE]
    assert seen["logs"] == [HOSTILE + r"\x1b[2J"]
    assert seen["verdict"][1].startswith(HOSTILE)
    assert seen["overflow"] == 0


def test_a_large_run_makes_a_small_page_that_needs_no_network():
    page = render_page(crowded(1000, 2000).report())
    assert len(page) < 700_000
    assert page.count("<details") == 30
    assert "The 30 worst of 2,000 incidents" in page
    targets = re.findall(r'(?:href="|src="|url\()(.{5})', page)
    assert {target if target == "data:" else target[0] for target in targets} == {"data:", "#"}


def test_a_brief_dip_in_a_long_run_is_still_drawn():
    history = steady(3).train(5000)
    history.members = {0}
    history.train(1).members = {0, 1, 2}
    commits = history.train(5000).report().timeline.commits
    assert len(commits) <= 2400
    assert (5026, 5022, 1) in commits


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize(
    ("report", "words"),
    [
        (History().report(), "Verdict: unknown"),
        (History().boot().inject("deadlock", 1).report(), "unfinished"),
        (steady().inject("oom", 1).crash(1).end("failed").report(), "not recovered"),
        (Report.model_validate_json(eventful().report().model_dump_json()), "Verdict: pass"),
    ],
    ids=["just created", "live", "failed", "from JSON"],
)
def test_reports_with_little_to_draw(report, words):
    assert words in render_page(report)
