"""A pytest plugin that prints each failure at once: pytest may be killed before its summary."""

import pytest


def pytest_runtest_logreport(report: pytest.TestReport | pytest.CollectReport) -> None:
    if report.failed:
        print(f"\n{report.longreprtext}\n{report.capstdout}{report.capstderr}", flush=True)


pytest_collectreport = pytest_runtest_logreport
