"""Reports pytest's results as TAP, for meson."""

import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--tap-fd", type=int, help="write TAP to this file descriptor")


def pytest_configure(config):
    descriptor = config.getoption("--tap-fd")
    if descriptor is not None:
        os.set_inheritable(descriptor, False)
        config.pluginmanager.register(Tap(os.fdopen(descriptor, "w", buffering=1)))


class Tap:
    """One line for each test, whichever of its setup, call and teardown decided it."""

    def __init__(self, stream):
        self.stream = stream
        self.count = 0
        self.reports = []

    def pytest_collectreport(self, report):
        if not report.passed:
            self.write(report)

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def pytest_runtest_logfinish(self):
        self.write(max(self.reports, key=lambda report: (report.failed, report.skipped)))
        self.reports.clear()

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self):
        print(f"1..{self.count}", file=self.stream)

    def write(self, report):
        self.count += 1
        name = report.nodeid.removeprefix("tests/python/").replace("#", "")
        line = f"{'not ok' if report.failed else 'ok'} {self.count} - {name}"
        if report.skipped and hasattr(report, "wasxfail"):
            line = f"not {line} # TODO {report.wasxfail}"
        elif report.skipped:
            line += f" # SKIP {report.longrepr[2].removeprefix('Skipped: ')}"
        print(" ".join(line.splitlines()), file=self.stream)
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            for reason in (crash.message if crash else report.longreprtext).splitlines():
                print(f"# {reason}", file=self.stream)
