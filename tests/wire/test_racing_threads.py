"""What we read of the process may change in another thread meanwhile."""

import os
import queue
import sys
import threading

import pytest

from agentic_test import use_cassette
from agentic_test.redaction.credentials import in_environment

SECRET = "Zq8v3Lx7Tn2Wd9Kp4Hs6"


@pytest.fixture
def quick_switches():
    earlier = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(earlier)


def test_a_variable_is_removed_while_we_search_for_secrets(monkeypatch):
    read = type(os.environ).__getitem__

    def removed_just_now(environment, name):
        if name == "SHORT_LIVED":
            raise KeyError(name)
        return read(environment, name)

    monkeypatch.setenv("SHORT_LIVED", "1")
    monkeypatch.setenv("SHOP_TOKEN", SECRET)
    with monkeypatch.context() as patch:
        patch.setattr(type(os.environ), "__getitem__", removed_just_now)
        found = in_environment()
    assert SECRET in found


def test_a_block_ends_while_its_threads_fill_new_queues(path, quick_switches):
    queues = [queue.Queue() for _ in range(1000)]
    with use_cassette(path, tools="*", mode="live"):
        thread = threading.Thread(target=lambda: [one.put(1) for one in queues])
        thread.start()
        for _ in range(20):
            with use_cassette(path, tools="*", mode="live"):
                pass
        assert [one.get() for one in queues] == [1] * 1000
