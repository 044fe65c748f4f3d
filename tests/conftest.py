import ipaddress
import itertools
import socket
import sys
from types import ModuleType

import pytest
from support import warm
from support.environment import DUMMY_KEYS, base_urls
from support.loopback import Loopback

from agentic_test.dialects.providers import known_providers
from agentic_test.evals import retries
from agentic_test.project.run import current_run

_folders = itertools.count()


@pytest.fixture
def tmp_path(tmp_path_factory):
    """pytest's own lists the folders of all earlier tests to find a free name."""
    return tmp_path_factory.mktemp(f"test-{next(_folders)}", numbered=False)


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    """No mode and no key from outside, an empty folder to work in, and no host but this one."""
    keys = known_providers().key_variables
    for name in ("CI", "AGENTIC_MODE", "AGENTIC_RECORD", "GITHUB_STEP_SUMMARY", *keys):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delenv("AWS_DEFAULT_REGION", raising=False)
    monkeypatch.setattr(current_run(), "mode_flag", None)
    monkeypatch.setattr(retries, "FIRST_DELAY", 0.001)
    monkeypatch.chdir(tmp_path)
    resolve = socket.getaddrinfo

    def loopback_only(host, *args, **kwargs):
        name = host.decode() if isinstance(host, bytes) else host
        assert name == "localhost" or ipaddress.ip_address(name).is_loopback, name
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)


@pytest.fixture(autouse=True)
def forget_project_modules(tmp_path):
    """Many tests write a module named `bot` or `app`, and each must import its own."""
    earlier = set(sys.modules)
    yield
    for name in sys.modules.copy().keys() - earlier:
        module = sys.modules.get(name)
        if type(module) is ModuleType and str(tmp_path) in str(vars(module).get("__file__")):
            del sys.modules[name]


@pytest.fixture
def pytester(pytester, monkeypatch):
    """Its `runpytest_subprocess` starts warm."""
    monkeypatch.setattr(pytester, "_getpytestargs", lambda: tuple(warm.command("-m", "pytest")))
    return pytester


@pytest.fixture
def new_processes(monkeypatch):
    """Nothing starts warm, for a test of imports, start-up or installation."""
    monkeypatch.setattr(warm, "ENABLED", False)


@pytest.fixture
def server(monkeypatch):
    """A model that echoes, with every SDK pointed at it. Set `answer` to script another."""
    with Loopback() as loopback:
        for name, value in base_urls(loopback.url).items():
            monkeypatch.setenv(name, value)
        yield loopback


@pytest.fixture
def keys(monkeypatch):
    """Sets dummy keys, and returns a function that unsets them."""
    for name, value in DUMMY_KEYS.items():
        monkeypatch.setenv(name, value)
    return lambda: [monkeypatch.delenv(name) for name in DUMMY_KEYS]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cassette.json"
