"""The kit's time limit. `make test-gpu-kit` rehearses the whole kit, which takes minutes."""

import sys
import time

from gpu_kit import check

TESTS = """
import subprocess, time

def test_fails():
    assert 6 * 7 == 41

def test_hangs():
    subprocess.Popen(["sleep", "60"], start_new_session=True)
    time.sleep(60)
"""


def test_tests_that_hang_leave_their_results_and_no_process(local, monkeypatch):
    monkeypatch.setattr(check, "RESULTS", local.directory / "results.txt")
    tests = local.directory / "test_sample.py"
    tests.write_text(TESTS)
    env = {**check.environment(cpu=True), "FTJOBS_HOME": str(local.home)}
    del env["PYTHONPYCACHEPREFIX"]  # it points into the repository
    started = time.monotonic()

    assert not check.stage("Tests", [sys.executable, *check.PYTEST, tests], env, started + 6)

    assert time.monotonic() < started + 30 and not local.own_processes()
    results = check.RESULTS.read_text()
    assert "test_fails FAILED" in results and "assert (6 * 7) == 41" in results
    assert "test_hangs" in results and "ran out of time" in results
