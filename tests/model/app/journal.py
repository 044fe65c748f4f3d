"""Tells the model-based test what happened in a run. It is also a pytest plugin."""

import json
import os


def note(**event):
    with open(os.environ["JOURNAL"], "a") as journal:
        journal.write(json.dumps(event) + "\n")


def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        test = report.nodeid.rpartition("::")[2].split("_")[1]
        note(test=test, phase=report.when, passed=report.passed)
