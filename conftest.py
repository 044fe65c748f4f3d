"""Keeps the tests and the examples on this machine."""

import gc
import os
import re
import sys
from pathlib import Path

import certifi
import pytest
from support.environment import OFFLINE, base_urls

NO_BYTECODE = pytest.StashKey[bool]()

pytest_plugins = ["pytester"]
# It is a project of its own, which tests/integration/test_helpdesk.py runs.
collect_ignore = ["examples/helpdesk"]

# Nothing listens on port 9, so a call that escaped its cassette would fail here.
for name, value in (OFFLINE | base_urls("http://127.0.0.1:9")).items():
    os.environ.setdefault(name, value)


def pytest_configure(config):
    # Rewriting the asserts of the tests and of hypothesis is a quarter of collection. So keep the
    # result, also where PYTHONDONTWRITEBYTECODE is set.
    config.stash[NO_BYTECODE], sys.dont_write_bytecode = sys.dont_write_bytecode, False
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        max_examples=int(os.environ.get("HYPOTHESIS_EXAMPLES", "100")),
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def quick_clients(tmp_path_factory):
    """Every SDK client loads all trusted certificates, which is slow. No test needs any."""
    bundle = Path(certifi.where()).read_text()
    file = tmp_path_factory.mktemp("certificates") / "one.pem"
    file.write_text(re.search(r"-----BEGIN.*?END CERTIFICATE-----", bundle, re.S)[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(file))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_wait_for_the_disk():
    """No test cuts the power, and together they save tens of thousands of files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


def pytest_collection(session):
    gc.disable()  # Collection imports every SDK, and makes almost no garbage.


def pytest_collection_finish(session):
    gc.freeze()  # Or every full collection would walk through the SDKs' objects again.
    gc.enable()
    sys.dont_write_bytecode = session.config.stash[NO_BYTECODE]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Freeze a framework that a test has imported too. Recording a tool searches all the rest."""
    before = len(sys.modules)
    result = yield
    if len(sys.modules) > before + 50:
        gc.collect()
        gc.freeze()
    return result
