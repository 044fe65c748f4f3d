"""Keeps the tests and the examples on this machine."""

import gc
import os
import re
from pathlib import Path

import certifi
import pytest
from hypothesis import HealthCheck, settings
from support.environment import OFFLINE, base_urls

pytest_plugins = ["pytester"]
# It is a project of its own, which tests/integration/test_helpdesk.py runs.
collect_ignore = ["examples/helpdesk"]

# Nothing listens on port 9, so a call that escaped its cassette would fail here.
for name, value in (OFFLINE | base_urls("http://127.0.0.1:9")).items():
    os.environ.setdefault(name, value)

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


def pytest_collection(session):
    gc.disable()  # Collection imports every SDK, and makes almost no garbage.


def pytest_collection_finish(session):
    gc.freeze()  # Or every full collection would walk through the SDKs' objects again.
    gc.enable()
