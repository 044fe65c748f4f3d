"""A library that has lost a name which we need is refused by its name and version."""

import importlib
import platform
import re
from functools import reduce
from importlib import metadata
from types import ModuleType, SimpleNamespace

import pytest
from support.calls import python

from agentic_test import CassetteError, cassette_model
from agentic_test.wire import patch_table
from agentic_test.wire.patch_table import factories, private_attribute

TABLES = (
    *(patch_table.CLIENTS, patch_table.THREAD_POOLS, patch_table.FRAMEWORKS),
    *(patch_table.TEST_CASES, patch_table.ERROR_CATCHERS, patch_table.RELIED_ON),
)
NAMES = [
    pytest.param(table, module, paths.split("|")[0], id=f"{module}.{paths}")
    for table in TABLES
    for module, target in table.items()
    for paths in target.private
]


def named(library):
    version = platform.python_version() if library == "Python" else metadata.version(library)
    return re.escape(f"cannot work with {library} {version}")


@pytest.mark.slow
@pytest.mark.parametrize(("table", "name", "path"), NAMES)
def test_each_private_name_is_there_and_is_missed(table, name, path):
    module, check = importlib.import_module(name), factories(table, lambda _: [])[name]
    check(module)
    *way, last = path.split(".")
    holder = reduce(getattr, way, module)
    with pytest.MonkeyPatch.context() as patch:
        for owner in getattr(holder, "__mro__", [holder]):
            if last in vars(owner):
                patch.delattr(owner, last)
        with pytest.raises(CassetteError, match=f"{named(table[name].library)}.*{last}"):
            check(module)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("urllib3", "urllib3.connectionpool.HTTPConnectionPool.urlopen"),
        ("pydantic_ai", "pydantic_ai.toolsets.CombinedToolset"),
        ("agents.tool", "agents.tool._invoke_function_tool_with_metadata"),
        ("agents.agent", "agents.agent.AgentBase.get_all_tools"),
    ],
)
def test_a_name_that_only_the_adapter_knows_is_missed_too(name, path, monkeypatch):
    table = {**patch_table.CLIENTS, **patch_table.FRAMEWORKS}
    module = importlib.import_module(name)
    monkeypatch.delattr(path)
    if name == "urllib3":
        monkeypatch.delattr("urllib3._request_methods.RequestMethods.urlopen")
    if name == "pydantic_ai":
        monkeypatch.delattr("pydantic_ai.toolsets.__getattr__", raising=False)
    with pytest.raises(CassetteError, match=named(table[name].library)):
        factories(table)[name](module)


def test_a_projects_own_module_of_the_same_name_is_left_alone():
    for name in ("grpc", "agents.tool", "agents.agent"):
        table = {**patch_table.CLIENTS, **patch_table.FRAMEWORKS}
        assert factories(table)[name](ModuleType(name)) == []


def test_a_private_attribute_may_have_had_another_name():
    holder = SimpleNamespace(_old=SimpleNamespace(value=None))
    assert private_attribute("pytest", holder, "_new", "_old.value") is None
    with pytest.raises(CassetteError, match=rf"{named('pytest')}: it has no SimpleNamespace\._new"):
        private_attribute("pytest", holder, "_new")


@pytest.mark.slow
def test_a_model_that_may_send_by_another_method_is_refused(path, monkeypatch):
    from langchain_openai import ChatOpenAI

    monkeypatch.delattr("langchain_core.language_models.BaseChatModel._stream")
    with pytest.raises(CassetteError, match=named("langchain-core")):
        cassette_model(path, lambda: ChatOpenAI(api_key="dummy", base_url="http://127.0.0.1:9"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "change"),
    [
        ("httpx", "import httpx; del httpx.Client._transport_for_url"),
        ("grpcio", "import grpc._channel; del grpc._channel._UnaryUnaryMultiCallable"),
        ("Python", "import unittest; del unittest.TestCase._callTestMethod"),
    ],
)
def test_no_block_runs_without_its_patches(library, change):
    block = "with use_cassette('a.json', mode='record'): print('ran')"
    done = python("-c", f"{change}\nfrom agentic_test import use_cassette\n{block}")
    assert (done.stdout, done.returncode) == ("", 1) and re.search(named(library), done.stderr)


CHANGED_FRAMEWORK = """
import sys
from agentic_test import *

def attempt(block):
    try:
        with block:
            import mcp.client.session
        print("ran")
    except CassetteError as error:
        print(error)

class Changing:
    "Takes a method away from the module as soon as it has run."
    def find_spec(self, name, path, target=None):
        if name == "mcp.client.session":
            spec = sys.modules["importlib.machinery"].PathFinder.find_spec(name, path)
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda m: (run(m), delattr(m.ClientSession, "call_tool"))
            return spec

sys.meta_path.insert(0, Changing())
attempt(use_cassette("a.json", tools="*"))
attempt(capture())
attempt(use_cassette("a.json"))
attempt(use_cassette("a.json", tools="colorsys:rgb_to_hls"))
attempt(use_cassette("a.json", tools="*"))
attempt(mock_nodes({"refund": {"output": 1}}))
"""


@pytest.mark.slow
def test_a_changed_framework_stops_only_the_runs_that_mock_or_record_its_tools():
    done = python("-c", CHANGED_FRAMEWORK)
    refused = [bool(re.search(named("mcp"), line)) for line in done.stdout.splitlines()]
    assert refused == [True, False, False, False, True, True], done.stderr
