"""The table of the libraries that we patch, with the private names that we need of each.

A new release may drop such a name. Calls would then go live unseen, so every private name is either
listed here, and checked before its library is patched, or is read with `private_attribute`.

Some features also patch public names for as long as they are in use:

    `block_network = "all"`    socket                            `adapters.sockets`
    trials side by side        queue, asyncio                    `handoffs`
    placeholder credentials    botocore, aiobotocore             `dialects.bedrock.credentials`
    `FakeClock`, a mismatch    time, asyncio, anyio              `sleeps`
    recorded tools             queue, threading, runpy           `queued_work`, `tools.timeouts`,
                                                                 `wire.code_watch`, `tools.unseen`
"""

import importlib
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from agentic_test.errors import CassetteError
from agentic_test.patching import Patch, PatchFactory

PYTHON = "Python"


class Target(NamedTuple):
    """What we do with one module of a library."""

    # The name under which the library is installed.
    library: str
    # The module in this package whose `patches(module)` makes the patches, if there is one.
    adapter: str = ""
    # Paths as `private_attribute` takes them. "a|b" is for a name that differs between releases.
    private: tuple[str, ...] = ()
    # A public name, without which the module is only a project's own with the same name.
    marker: str = ""


# Each maps the names of modules to their targets.
Table = Mapping[str, Target]

_HTTPX = (
    "_client.Client._transport_for_url",
    "_client.AsyncClient._transport_for_url",
    "_transports.default.HTTPTransport",
    "_transports.default.AsyncHTTPTransport",
    "_transports.mock.MockTransport",
)
_AIOHTTP = (
    "client.ClientSession._request",
    "client.ClientSession._ws_connect",
    "client.ClientResponse._headers",
    "client.ClientResponse._raw_headers",
    "streams.StreamReader._wait",
)
_GRPC_KINDS = ("UnaryUnary", "UnaryStream", "StreamUnary", "StreamStream")
GRPC_METHODS = (
    *(f"_channel._{kind}MultiCallable" for kind in (*_GRPC_KINDS, "SingleThreadedUnaryStream")),
    *(f"aio._channel.{kind}MultiCallable" for kind in _GRPC_KINDS),
)
GRPC_CHANNELS = ("_channel.Channel", "aio._channel.Channel")

CLIENTS: Table = {
    "httpx": Target("httpx", "adapters.httpx", _HTTPX),
    "httpx2": Target("httpx2", "adapters.httpx", _HTTPX),
    "urllib3": Target("urllib3", "adapters.urllib3"),
    "aiohttp": Target("aiohttp", "adapters.aiohttp", _AIOHTTP),
    "botocore.httpsession": Target("botocore", "adapters.botocore"),
    "aiobotocore.httpsession": Target("aiobotocore", "adapters.botocore"),
    "dspy._vendor.lm15.transports._sync": Target("dspy", "adapters.lm15"),
    "dspy._vendor.lm15.transports._async": Target(
        "dspy", "adapters.lm15", ("StdlibAsyncTransport._do_stream",)
    ),
    "websockets.asyncio.client": Target("websockets", "adapters.websockets"),
    "websockets.sync.client": Target("websockets", "adapters.websockets"),
    "grpc": Target("grpcio", "adapters.grpc", GRPC_CHANNELS + GRPC_METHODS, "insecure_channel"),
    "http.client": Target(PYTHON, "adapters.http_client"),
    "socket": Target(PYTHON, "adapters.sockets"),
    "ssl": Target(PYTHON, "adapters.sockets"),
    "smtplib": Target(PYTHON, "adapters.sockets"),
    "asyncio.base_events": Target(PYTHON, "adapters.sockets"),
    "os": Target(PYTHON, "adapters.processes"),
    "multiprocessing.process": Target(PYTHON, "adapters.processes"),
    "dspy.clients.cache": Target("dspy", "adapters.client_caches"),
    "litellm.caching.caching": Target("litellm", "adapters.client_caches"),
    "langchain_core.language_models.chat_models": Target(
        "langchain-core", "adapters.client_caches"
    ),
    "langchain_core.language_models.llms": Target("langchain-core", "adapters.client_caches"),
}
THREAD_POOLS: Table = {
    "concurrent.futures.thread": Target(PYTHON),
    "multiprocessing.pool": Target(PYTHON, private=("ThreadPool._map_async",)),
}
# By library: the modules that `framework_table` describes. It names the private parts of each.
_DESCRIBED = {
    "smolagents": "smolagents.tools smolagents.agents",
    "agno": "agno.tools.function agno.models.base",
    "dspy": "dspy.adapters.types.tool dspy.predict.react",
    "google-genai": "google.genai._extra_utils",
    "google-adk": """google.adk.tools.function_tool google.adk.flows.llm_flows.functions
        google.adk.models.llm_request""",
    "crewai": "crewai.tools.base_tool crewai.tools.structured_tool crewai.utilities.agent_utils",
    "strands-agents": "strands.tools.decorator strands.tools.tools strands.tools.registry",
    "llama-index-core": """llama_index.core.tools.function_tool
        llama_index.core.agent.workflow.base_agent
        llama_index.core.agent.workflow.multi_agent_workflow""",
}
FRAMEWORKS: Table = {
    "pydantic_ai": Target("pydantic-ai-slim", "frameworks", ("_output.OutputToolset",), "Agent"),
    "langchain_core.tools.base": Target(
        "langchain-core", "frameworks", ("BaseTool._run", "BaseTool._arun")
    ),
    "langgraph.pregel.main": Target("langgraph", "frameworks"),
    "agents.tool": Target("openai-agents", "frameworks", (), "FunctionToolResult"),
    "agents.agent": Target("openai-agents", "frameworks", (), "StopAtTools"),
    "agents.run_internal.tool_actions": Target(
        "openai-agents", "frameworks", ("ComputerAction._execute_action_and_capture",)
    ),
    "mcp.client.session": Target("mcp", "frameworks"),
    **{
        module: Target(library, "framework_table")
        for library, modules in _DESCRIBED.items()
        for module in modules.split()
    },
}
MCP_TRANSPORTS: Table = {
    f"mcp.client.{name}": Target("mcp") for name in ("stdio", "streamable_http", "sse")
}
TEST_CASES: Table = {
    "unittest.case": Target(PYTHON, private=("TestCase._callTestMethod",)),
    "unittest.async_case": Target(PYTHON, private=("IsolatedAsyncioTestCase._callTestMethod",)),
}
# The context managers of `assertRaises` and `pytest.raises`.
ERROR_CATCHERS: Table = {
    "unittest.case": Target(PYTHON, private=("_AssertRaisesContext",)),
    "pytest": Target("pytest", private=("RaisesExc|_pytest.python_api:RaisesContext",)),
}
# We read or override these in other ways than by a patch, after `check_module`.
RELIED_ON: Table = {
    "langchain_core.language_models.chat_models": Target(
        "langchain-core",
        private=tuple(
            f"BaseChatModel.{name}" for name in ("_generate", "_agenerate", "_stream", "_astream")
        ),
    ),
    "botocore.client": Target("botocore", private=("BaseClient._make_api_call",)),
    "multiprocessing.context": Target(PYTHON, private=("SpawnProcess._start_method",)),
}


def _unsupported(library: str, problem: str) -> CassetteError:
    from importlib import metadata  # It is slow to import.

    version = "(of an unknown version)"
    if library == PYTHON:
        version = sys.version.split()[0]
    else:
        with suppress(metadata.PackageNotFoundError):
            version = metadata.version(library)
    return CassetteError(
        f"agentic-test cannot work with {library} {version}: {problem}. Upgrade agentic-test, or "
        f"install another version of {library}."
    )


def _follow(owner: Any, path: str) -> Any:
    if ":" in path:
        module, _, path = path.partition(":")
        owner = importlib.import_module(module)
    for name in path.split("."):
        if isinstance(owner, ModuleType) and not hasattr(owner, name):
            owner = importlib.import_module(f"{owner.__name__}.{name}")
        else:
            owner = getattr(owner, name)
    return owner


def private_attribute(library: str, owner: object, *paths: str) -> Any:
    """The value at the first of these dotted paths that a library's object or module has.

    If it has none, this raises a CassetteError that names the library and its version. A path may
    also start at another module, as in "package.module:name".
    """
    for path in paths:
        with suppress(AttributeError, ImportError):
            return _follow(owner, path)
    name = getattr(owner, "__name__", type(owner).__name__)
    raise _unsupported(library, f"it has no {name}.{paths[0]}")


def real_class(module: str, name: str) -> list[type]:
    """A class that has no base, even if a test has put a mock under its name. It may be absent."""
    named = (kind for kind in object.__subclasses__() if kind.__name__ == name)
    return [kind for kind in named if kind.__module__ == module]


def _check(target: Target, module: ModuleType) -> None:
    for paths in target.private:
        private_attribute(target.library, module, *paths.split("|"))


def check_module(name: str) -> None:
    """Raise if this imported module is in `RELIED_ON`, and lacks a name that we need."""
    if name in RELIED_ON and name in sys.modules:
        _check(RELIED_ON[name], sys.modules[name])


def _patches(target: Target, make: PatchFactory | None, module: ModuleType) -> Sequence[Patch]:
    if target.marker and not hasattr(module, target.marker):
        return []
    _check(target, module)
    try:
        make = make or importlib.import_module(f"{__package__}.{target.adapter}").patches
        return make(module)
    except (AttributeError, ImportError, KeyError) as error:
        raise _unsupported(target.library, str(error)) from error


def factories(table: Table, make: PatchFactory | None = None) -> dict[str, PatchFactory]:
    """The `on_import` of a `Patcher`. `make` makes the patches if the table names no adapters."""
    return {name: partial(_patches, target, make) for name, target in table.items()}
