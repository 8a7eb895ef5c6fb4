"""A pytest plugin that records each test's result at once, so that a crash or a hang loses none.

python -m pytest -p benchmarks.pytest_journal --journal FILE
"""

import json
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, help="append a line of JSON for each event")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Journal(config.getoption("journal")))


class Journal:
    """Each line is `[test, outcome, message]`. A test's last line counts."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._append(nodeid, "unfinished", "")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._append(report.nodeid, report.outcome, report.longreprtext[-1500:])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._append(report.nodeid, report.outcome, report.longreprtext[-1500:])

    def _append(self, *entry: str) -> None:
        with self._path.open("a") as file:
            print(json.dumps(entry), file=file)
