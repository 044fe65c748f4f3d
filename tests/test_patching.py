"""The patcher: overlapping users, other libraries' patches, and patching on import."""

import functools
import importlib
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import httpx2
import pytest
import wrapt
from hypothesis import given
from hypothesis import strategies as st
from support.calls import python, say

from agentic_test import FakeClock, capture
from agentic_test.patching import AttributePatch, CallPatch, EnvironmentPatch, Patcher


def tagging(tag):
    return lambda inner: lambda: [tag, *inner()]


@given(st.lists(st.integers(0, 5) | st.sampled_from(["open", "theirs"]), max_size=12))
def test_in_any_order_ours_applies_while_held_and_theirs_is_never_removed(steps):
    target = SimpleNamespace(call=list)
    patcher, blocks, theirs = Patcher(AttributePatch(target, "call", tagging("ours"))), [], 0
    for step in [*steps, *[0] * len(steps)]:
        if step == "open":
            blocks.append(ExitStack())
            blocks[-1].enter_context(patcher.held())
        elif step == "theirs":
            target.call, theirs = tagging("theirs")(target.call), theirs + 1
        elif blocks:
            blocks.pop(step % len(blocks)).close()
        assert target.call().count("theirs") == theirs
        assert "ours" in target.call() or not blocks
    assert theirs or target.call is list


def test_two_patches_that_end_out_of_order_do_not_pile_up():
    owner, calls = SimpleNamespace(work=lambda: None), []
    first, second = (
        Patcher(CallPatch(owner, "work", lambda work, name=name: calls.append(name) or work()))
        for name in "ab"
    )
    for _ in range(50):
        for outer, inner in ((first, second), (second, first)):
            with ExitStack() as early, ExitStack() as late:
                early.enter_context(outer.held())
                late.enter_context(inner.held())
                early.close()
    with first.held(), second.held():
        owner.work()
    assert sorted(calls) == ["a", "b"]


def test_a_proxy_that_equals_our_patch_is_not_taken_for_it():
    target = SimpleNamespace(call=list)
    with Patcher(AttributePatch(target, "call", tagging("ours"))).held():
        target.call = proxy = wrapt.FunctionWrapper(target.call, lambda inner, *_: inner())
    assert target.call is proxy


def test_a_patch_that_another_library_removed_returns_with_the_next_block():
    target = SimpleNamespace(call=list)
    patcher = Patcher(AttributePatch(target, "call", tagging("ours")))
    with patcher.held():
        target.call = list
        with patcher.held():
            assert target.call() == ["ours"]
    assert target.call is list


def test_many_threads_each_find_the_patch_in_place():
    target = SimpleNamespace(call=list)
    patcher = Patcher(AttributePatch(target, "call", tagging("ours")))

    def use(_):
        with patcher.held():
            time.sleep(0)
            return tuple(target.call())

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(use, range(2000))) == {("ours",)}
    assert target.call is list


def test_a_variable_that_someone_else_has_set_since_is_left_alone(monkeypatch):
    monkeypatch.setenv("A", ""), monkeypatch.setenv("B", ""), monkeypatch.setenv("C", "mine")
    with Patcher().held(EnvironmentPatch((("A", "x"), ("B", "x"), ("C", "x")))):
        assert [os.environ[name] for name in "ABC"] == ["x", "x", "mine"]
        os.environ["B"] = "theirs"
    assert [os.environ[name] for name in "ABC"] == ["", "theirs", "mine"]


@pytest.fixture
def library(monkeypatch, tmp_path):
    """A patcher for a module that has not been imported."""
    Path("some_library.py").write_text("import time\ntime.sleep(0.05)\ncall = list")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield Patcher(
        on_import={"some_library": lambda m: [AttributePatch(m, "call", tagging("ours"))]}
    )
    sys.modules.pop("some_library", None)


def test_a_library_is_patched_when_it_is_imported_and_leaves_no_trace(library):
    for _ in range(2):
        with library.held():
            assert "some_library" not in sys.modules
            module = importlib.import_module("some_library")
            assert module.call() == ["ours"]
        assert module.call is list
        assert isinstance(module.__spec__.loader, importlib.machinery.SourceFileLoader)
        del sys.modules["some_library"]


def test_a_library_that_another_thread_is_still_importing_is_patched(library):
    importer = threading.Thread(target=importlib.import_module, args=["some_library"])
    importer.start()
    while "some_library" not in sys.modules:
        time.sleep(0)
    with library.held():
        assert sys.modules["some_library"].call() == ["ours"]
    importer.join()


@pytest.mark.parametrize("entry", [None, mock.MagicMock(), ModuleType("some_library")])
def test_a_library_that_is_hidden_from_sys_modules_is_still_patched(entry, library):
    with library.held():
        pass
    with mock.patch.dict(sys.modules):
        module = importlib.import_module("some_library")
    with mock.patch.dict(sys.modules, some_library=entry), library.held():
        assert module.call() == ["ours"]


def test_a_library_that_another_thread_has_found_and_not_yet_loaded_is_patched(library):
    found = threading.Event()

    def find_slowly(name, *_):
        if name == "some_library" and not found.is_set():
            found.set(), time.sleep(0.1)

    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_slowly))
    importer = threading.Thread(target=importlib.import_module, args=["some_library"])
    importer.start(), found.wait()
    with library.held():
        importer.join()
        assert sys.modules["some_library"].call() == ["ours"]


UNDER_A_MOCK = """
import os, httpx
from unittest import mock
from agentic_test import capture
with mock.patch("httpx.Client"), capture():
    pass
with capture() as trace:
    httpx.post(os.environ["OPENAI_BASE_URL"] + "/responses", json={"model": "m", "input": "a"})
print(trace.steps)
"""


@pytest.mark.slow
def test_a_client_class_that_was_mocked_in_the_first_block_is_patched_in_the_next(server):
    assert python("-c", UNDER_A_MOCK).stdout == "1\n"


def passing_on(inner):
    return lambda *arguments: inner(*arguments)


def test_a_wrapper_that_is_in_the_chain_twice_sees_each_call_once(server, monkeypatch):
    targets = [
        (httpx2.Client, "_transport_for_url"),
        (ThreadPoolExecutor, "submit"),
        (time, "sleep"),
    ]
    for owner, name in targets:
        monkeypatch.setattr(owner, name, getattr(owner, name))  # To restore it afterwards.
    with FakeClock():
        for owner, name in targets:
            setattr(owner, name, passing_on(getattr(owner, name)))
    with capture() as trace, FakeClock() as clock, ThreadPoolExecutor() as pool:
        pool.submit(say, server, "a").result()
        time.sleep(60)
    assert (trace.steps, clock.sleeps) == (1, [60])


def test_clocks_in_two_threads_do_not_undo_each_other():
    real, both_open, first_closed = time.sleep, threading.Barrier(2), threading.Event()

    def first():
        with FakeClock():
            both_open.wait()
        first_closed.set()

    def second():
        with FakeClock() as clock:
            both_open.wait(), first_closed.wait()
            time.sleep(5)
        return clock.sleeps

    with ThreadPoolExecutor(2) as pool:
        assert [job.result() for job in [pool.submit(first), pool.submit(second)]] == [None, [5]]
    assert time.sleep is real


FIRST_IMPORTED_INSIDE = """
import asyncio, os, sys
from agentic_test import use_cassette
url, sent = os.environ["OPENAI_BASE_URL"] + "/responses", {"model": "m", "input": "a"}

async def by_aiohttp():
    import aiohttp
    async with aiohttp.ClientSession() as session, session.post(url, json=sent) as answer:
        await answer.read()

with use_cassette("a.json") as cassette:
    heavy = {"httpx", "httpx2", "urllib3", "aiohttp", "botocore", "pydantic", "deepdiff"}
    assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
    for name in ("httpx", "httpx2", "requests"):
        __import__(name).post(url, json=sent)
    asyncio.run(by_aiohttp())
    import boto3
    boto3.client("bedrock-runtime").converse(
        modelId="m", messages=[{"role": "user", "content": [{"text": "a"}]}]
    )
print(cassette.trace.steps, "deepdiff" in sys.modules)
"""


@pytest.mark.slow
def test_a_cassette_imports_no_http_library_and_catches_each_that_is_imported(server, keys):
    for _ in range(2):
        done = python("-c", FIRST_IMPORTED_INSIDE)
        assert (done.stdout, len(server.requests)) == ("5 False\n", 5), done.stderr


UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import os, threading, requests
from agentic_test import EvalCase, EvalCheck, EvalSuite, use_cassette

def ask():
    requests.post(os.environ["OPENAI_BASE_URL"] + "/responses", json={"model": "m", "input": "a"})

def tool():
    print("ran", file=open("ran", "a"))

with use_cassette("a.json", tools="__main__:tool") as cassette:
    (thread := threading.Thread(target=ask)).start(), thread.join(), tool()
print(cassette.trace.answer)
assert open("ran").read() == "ran\\n"
cases = [EvalCase.text(name, name, [EvalCheck.succeeded()]) for name in "ab"]
EvalSuite("s", cases).run(lambda text: text, concurrency=2).require_pass_rate()
"""


@pytest.mark.slow
def test_it_records_and_replays_under_gevent(server):
    for _ in range(2):
        done = python("-c", UNDER_GEVENT)
        assert (done.stdout, len(server.requests)) == ("You said: a\n", 1), done.stderr
        assert done.returncode == 0, done.stderr


def test_a_method_that_another_library_replaced_with_a_descriptor_can_be_wrapped():
    class Client:
        send = theirs = functools.partialmethod(lambda self, *words: words, "theirs")

    patch = AttributePatch(Client, "send", lambda send: lambda self, word: send(self, word, "ours"))
    patch.apply()
    assert Client().send("hi") == ("theirs", "hi", "ours")
    patch.remove()
    assert vars(Client)["send"] is vars(Client)["theirs"]


def test_a_wrapt_wrapper_under_ours_still_gets_its_instance():
    class Client:
        def send(self, word):
            return word

    wrapt.wrap_function_wrapper(Client, "send", lambda _, instance, args, __: (instance, *args))
    patch = AttributePatch(Client, "send", lambda send: lambda self, word: send(self, word.upper()))
    patch.apply()
    client = Client()
    assert client.send("hi") == (client, "HI")
