"""`tools=["*"]` in each framework of `wire/framework_table.py`.

scripts/test-frameworks runs those that have an environment of their own.
"""

import asyncio
import importlib
import json
import os
import sys
import textwrap

import pytest
from support import hooked_agents as agents
from support.hooked_agents import AGENTS, ANSWER, model_for
from support.loopback import ask, messages_of

from agentic_test import (
    CassetteError,
    CassetteMismatchError,
    EvalCheck,
    FakeChatModel,
    FakeReply,
    capture,
    mock_nodes,
    require,
    use_cassette,
)

pytestmark = pytest.mark.slow

# The modules of the environment that scripts/test-frameworks makes.
APART = ("google.adk", "crewai", "strands", "llama_index.llms.openai")
DOC = '"""Look up an order.\n\n    Args:\n        order: Its number.\n    """'


def tool(body="return f'DHL {len(runs)}'", define="def", more="", before=""):
    """The source of a tool that notes each run."""
    head = f"{define} get_order(order: str{more}) -> str:"
    return f"{before}\n{head}\n    {DOC}\n    runs.append(order)\n    {body}\n"


def only(*some):
    return pytest.mark.parametrize("agent", some, indirect=True, ids=lambda one: one.__name__)


@pytest.fixture(params=AGENTS, ids=lambda one: one.__name__)
def agent(request, server, keys, monkeypatch, tmp_path):
    for name in ("HOME", "XDG_DATA_HOME"):  # crewai keeps files there.
        monkeypatch.setenv(name, str(tmp_path))
    for name, value in (("AGNO_TELEMETRY", "false"), ("HF_HUB_OFFLINE", "1")):
        monkeypatch.setenv(name, value)
    if (AGENTS[request.param] in APART) != bool(os.environ.get("NEEDS_FRAMEWORKS")):
        pytest.skip("it is tested in the other environment: see scripts/test-frameworks")
    server.answer = model_for(request.param)
    return request.param


class Shop:
    """A module of the project that holds the tool, and an agent that uses it."""

    def __init__(self, agent, server, folder):
        self.agent, self.server, self.folder, self.runs = agent, server, folder, []
        self.path = folder / "cassette.json"

    def write(self, source):
        (self.folder / "hooked_shop.py").write_text(textwrap.dedent(source))
        sys.modules.pop("hooked_shop", None)
        importlib.invalidate_caches()
        self.module = importlib.import_module("hooked_shop")
        self.module.runs = self.runs

    def ask(self):
        return self.agent(self.server.url, [self.module.get_order])

    def run(self, mode, tools=("*",), **options):
        with use_cassette(self.path, mode=mode, tools=list(tools), **options) as cassette:
            assert self.ask() == ANSWER
        cassette.verify_exhausted()
        return cassette

    def records_and_replays(self, source, sent="DHL 1", **options):
        self.write(source)
        for mode in ("record", "replay"):
            calls = self.run(mode, **options).trace.tool_calls
            assert [call.ran for call in calls if call.name == "get_order"] == [True]
        assert (self.runs, len(self.server.requests)) == (["1042"], 2)
        assert sent in self.last_request()

    def last_request(self):
        return json.dumps(self.server.requests[-1].body.fields)


@pytest.fixture
def shop(agent, server, tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("[tool.agentic-test]\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield Shop(agent, server, tmp_path)
    sys.modules.pop("hooked_shop", None)


def test_a_glob_replays_the_tool_until_its_code_or_its_arguments_change(shop):
    shop.records_and_replays(tool())
    recorded = shop.path.read_text()
    shop.write(tool("return 'by post'"))
    with pytest.raises(CassetteMismatchError, match="get_order changed"):
        shop.run("replay")
    shop.write(tool())
    stored = json.loads(recorded)
    (run,) = [one for one in stored["exchanges"] if one["request"]["method"] == "TOOL"]
    run["request"]["json"]["order"] = "7"
    shop.path.write_text(json.dumps(stored))
    with pytest.raises(CassetteMismatchError, match="get_order"):
        shop.run("replay")
    assert shop.runs == ["1042"]


def test_a_tools_function_counts_and_is_replayed_when_code_calls_it(shop):
    shop.write(tool())
    for mode in ("record", "replay"):
        with use_cassette(shop.path, mode=mode, tools=["*"]) as cassette, capture() as captured:
            shop.ask()
            assert shop.module.get_order("7") == "DHL 2"
        for trace in (cassette.trace, captured):
            require(trace, EvalCheck.called_tool("get_order", times=2, ran=True))
            require(trace, EvalCheck.only_tools(["get_order"]))  # Its way to answer is no tool.
    assert shop.runs == ["1042", "7"]
    assert shop.module.get_order("8") == "DHL 3"


@only(agents.dspy)
def test_dspy_executes_a_call_that_the_model_wrote_as_text(shop):
    import dspy

    def run(_):
        tools = [dspy.Tool(shop.module.get_order)]
        signature = dspy.Signature("tools: list[Tool] -> outputs: ToolCalls", custom_types=kinds)
        with dspy.context(adapter=dspy.ChatAdapter(use_native_function_calling=False)):
            dspy.Predict(signature)(tools=tools).outputs.tool_calls[0].execute(tools)
        return dspy.Prediction(answer=ANSWER)

    kinds = {"Tool": dspy.Tool, "ToolCalls": dspy.ToolCalls}
    calls = json.dumps({"tool_calls": [{"name": "get_order", "args": {"order": "1"}}]})
    shop.server.answer = lambda _: f"[[ ## outputs ## ]]\n{calls}\n\n[[ ## completed ## ]]"
    shop.ask = lambda: agents.with_dspy(shop.server.url, [], run)
    shop.write(tool())
    for mode in ("record", "replay"):
        assert [call.name for call in shop.run(mode).trace.tool_calls] == ["get_order"]
    assert shop.runs == ["1"]


@only(agents.smolagents_code)
@pytest.mark.parametrize("route", ["additional_functions", "additional_args"])
def test_a_plain_function_that_a_code_agent_is_given_is_a_tool(shop, route):
    import smolagents

    def run(function):
        given = {route: {"get_order": function}}
        model = smolagents.OpenAIModel("gpt-4o", api_base=f"{shop.server.url}/v1")
        options = given if route == "additional_functions" else {}
        agent = smolagents.CodeAgent([], model, verbosity_level=-1, executor_kwargs=options)
        return agent.run("Hi", additional_args=given.get("additional_args"))

    shop.ask = lambda: run(shop.module.get_order)
    shop.write(tool())
    for mode in ("record", "replay"):
        trace = shop.run(mode).trace
        assert [call.name for call in trace.tool_calls] == ["get_order"]
    assert shop.runs == ["1042"]
    shop.ask = lambda: run(shop.runs.append)
    with pytest.raises(CassetteError, match='"!get_order"'):
        shop.run("record")


def test_a_mock_by_name_answers(shop):
    shop.write(tool())
    with mock_nodes({"get_order": {"output": "by pigeon"}}):
        assert shop.ask() == ANSWER
    assert (shop.runs, "by pigeon" in shop.last_request()) == ([], True)


@only(agents.agno, agents.smolagents)  # The others have such a test beside their other ones.
def test_a_fake_model_can_ask_for_the_tool(shop, agent):
    shop.write(tool())
    end = FakeReply.tool_call("final_answer", {"answer": ANSWER})
    asks = FakeReply.tool_call("get_order", {"order": "7"})
    with FakeChatModel([asks, end if agent is agents.smolagents else ANSWER]):
        assert shop.ask() == ANSWER
    assert (shop.runs, shop.server.requests) == (["7"], [])


def test_a_named_function_is_recorded_in_the_same_way_with_or_without_a_glob(shop):
    shop.write(tool(more=", fast: bool = True").replace("number.", "number.\n        fast: Fast."))
    shop.run("record", ["hooked_shop:get_order"])
    shop.run("replay", ["*", "hooked_shop:get_order"])
    assert shop.runs == ["1042"]


@only(*(one for one in AGENTS if one is not agents.google_adk))  # Its run ends with the error.
def test_an_error_is_replayed(shop):
    shop.records_and_replays(tool("raise KeyError('lost') from OSError()"), sent="lost")


@only(agents.agno_async, agents.dspy_async, agents.google_genai_async, *list(AGENTS)[-4:])
def test_an_async_tool_is_replayed(shop):
    shop.records_and_replays(tool(define="async def"))


@pytest.mark.parametrize(
    ("agent", "define"),
    [
        (agents.agno, "def"),
        (agents.agno_async, "async def"),
        (agents.strands, "async def"),
        (agents.google_adk, "async def"),
    ],
    indirect=["agent"],
)
def test_a_generator_is_replayed(shop, define):
    shop.records_and_replays(tool("yield 'DHL 1'", define))


AS_OBJECTS = {
    "smolagents": (agents.smolagents, tool(before="from smolagents import tool\n@tool")),
    "agno": (agents.agno, tool(before="from agno.tools import tool\n@tool")),
    "dspy": (agents.dspy, tool(before="from dspy import Tool\n@Tool")),
    "adk": (agents.google_adk, tool(before="import google.adk.tools as t\n@t.FunctionTool")),
    "crewai": (agents.crewai, tool(before="from crewai.tools import tool\n@tool")),
    "strands": (agents.strands, tool(before="from strands import tool\n@tool")),
    "llama-index": (
        agents.llama_index,
        tool(
            define="async def",
            before="import llama_index.core.tools as t\n@t.FunctionTool.from_defaults",
        ),
    ),
    "smolagents-class": (
        agents.smolagents_code,
        """
        import smolagents
        class GetOrder(smolagents.Tool):
            name, description, output_type = "get_order", "Look up an order.", "string"
            inputs = {"order": {"type": "string", "description": "Its number."}}
            def setup(self):
                self.carrier, self.is_initialized = "DHL", True
            def forward(self, order):
                runs.append(order)
                return f"{self.carrier} 1"
        get_order = GetOrder()
        """,
    ),
    "adk-class": (
        agents.google_adk,
        """
        from google.adk.tools import BaseTool
        from google.genai.types import FunctionDeclaration
        class GetOrder(BaseTool):
            def _get_declaration(self):
                return FunctionDeclaration(name=self.name)
            async def run_async(self, *, args, tool_context):
                runs.append(args["order"])
                return "DHL 1"
        get_order = GetOrder(name="get_order", description="Look up an order.")
        """,
    ),
    "crewai-class": (
        agents.crewai,
        """
        from crewai.tools import BaseTool
        class GetOrder(BaseTool):
            def _run(self, order: str) -> str:
                runs.append(order)
                return "DHL 1"
        get_order = GetOrder(name="Get Order", description="Look up an order.")
        """,
    ),
    "strands-module": (
        agents.strands,
        """
        from strands.tools.tools import PythonAgentTool
        def look_up(use, **_):
            runs.append(use["input"]["order"])
            content = [{"text": "DHL 1"}]
            return {"toolUseId": use["toolUseId"], "status": "success", "content": content}
        spec = {"name": "get_order", "description": "Look.", "inputSchema": {"json": {}}}
        get_order = PythonAgentTool("get_order", spec, look_up)
        """,
    ),
    "llama-index-class": (
        agents.llama_index,
        """
        from llama_index.core.tools import AsyncBaseTool, ToolMetadata, ToolOutput
        class GetOrder(AsyncBaseTool):
            metadata = ToolMetadata("Look up an order.", "get_order")
            call = None
            async def acall(self, order):
                runs.append(order)
                return ToolOutput("get_order", "DHL 1", raw_input={})
        get_order = GetOrder()
        """,
    ),
}


@pytest.mark.parametrize("entry", ["*", "hooked_shop:get_order"])
@pytest.mark.parametrize(
    ("agent", "source"), AS_OBJECTS.values(), indirect=["agent"], ids=list(AS_OBJECTS)
)
def test_the_frameworks_own_tool_object_is_replayed(shop, source, entry):
    shop.records_and_replays(source, tools=[entry])


@pytest.mark.parametrize(
    ("agent", "before", "parameter", "change"),
    [
        (agents.agno, "", "run_context", "run_context.session_state['seen'] = 1"),
        (agents.google_adk, "", "tool_context", "tool_context.state['seen'] = 1"),
        (agents.strands, "", "agent", "agent.state.set('seen', 1)"),
        (
            agents.llama_index,
            "from llama_index.core.workflow import Context",
            "ctx: Context",
            "await ctx.store.set('seen', 1)",
        ),
    ],
    indirect=["agent"],
    ids=["agno", "adk", "strands", "llama-index"],
)
def test_a_tool_may_read_its_context_but_must_run_to_change_it(shop, before, parameter, change):
    define = "async def" if "await" in change else "def"
    shop.records_and_replays(tool(define=define, more=f", {parameter}", before=before))
    shop.write(tool(f"{change}; return 'DHL'", define, f", {parameter}", before))
    with pytest.raises(CassetteError, match='"get_order" to run_tools'):
        shop.run("record")
    shop.runs.clear()
    for mode in ("record", "replay"):
        shop.run(mode, run_tools=["get_order"])
    assert shop.runs == ["1042", "1042"]


@only(agents.smolagents, agents.agno, agents.dspy, agents.google_genai, *list(AGENTS)[-4:])
def test_a_call_with_wrong_arguments_has_not_run(shop, agent):
    shop.server.answer = model_for(agent, number="1042")
    shop.write(tool())
    for mode in ("record", "replay"):
        assert shop.run(mode).trace.tool_calls[0].ran is False


@only(agents.agno)
def test_agnos_cache_on_disk_hides_no_call(shop):
    cached = f"@tool(cache_results=True, cache_dir={str(shop.folder)!r})"
    shop.write(tool(before=f"from agno.tools import tool\n{cached}"))
    with mock_nodes({"get_order": {"output": "by pigeon"}}):
        shop.ask()
    shop.ask()
    assert "DHL 1" in shop.last_request()
    shop.run("record")
    assert "DHL 2" in shop.last_request()


@only(agents.dspy)
def test_dspy_sends_the_same_traceback_while_its_tools_are_only_watched(shop):
    shop.write(tool("raise KeyError('lost')"))
    shop.ask()
    alone = shop.last_request()
    shop.run("record", ["another_tool"])
    assert shop.last_request() == alone
    assert "hooked_shop.py" in alone


@only(agents.smolagents, agents.agno_async, *list(AGENTS)[-4:])
def test_calls_side_by_side_each_get_their_own_result(shop, agent):
    one = model_for(agent)

    def two(request):
        said = one(request)
        is_first = getattr(said, "name", "") == "get_order"
        return [said, ask("get_order", "call_3", order="7")] if is_first else said

    shop.server.answer = two
    shop.write(tool("return f'DHL {order}'"))
    for mode in ("record", "replay"):
        assert [call.ran for call in shop.run(mode).trace.tool_calls[:2]] == [True, True]
    assert sorted(shop.runs) == ["1042", "7"]


@only(agents.crewai)
@pytest.mark.parametrize("name", ["crewai", "crewai-class"])
def test_crewai_with_a_model_that_asks_in_text(shop, name, monkeypatch):
    from crewai.llms.providers.openai.completion import OpenAICompletion

    def model(request):
        if len(messages_of(request)) > 2:
            return f"Final Answer: {ANSWER}"
        return 'Thought: Look.\nAction: get_order\nAction Input: {"order": "1042"}'

    monkeypatch.setattr(OpenAICompletion, "supports_function_calling", lambda _: False)
    shop.server.answer = model
    shop.records_and_replays(AS_OBJECTS[name][1])


def _adk_team(url):
    from google.adk.agents import LlmAgent

    return agents.google_adk(url, [], sub_agents=[LlmAgent(name="billing")])


def _llama_team(url):
    from llama_index.core.agent.workflow import AgentWorkflow, FunctionAgent
    from llama_index.llms.openai import OpenAI

    async def run():
        model = OpenAI(model="gpt-4o", api_base=f"{url}/v1")
        team = [FunctionAgent(name=n, description=n, llm=model) for n in ("support", "billing")]
        return str(await AgentWorkflow(team, root_agent="support").run("Hi"))

    return asyncio.run(run())


def _crewai_team(url):
    from crewai import LLM, Agent, Crew, Task

    model = LLM(model="openai/gpt-4o", base_url=f"{url}/v1")
    team = [
        Agent(role=role, goal="Help.", backstory="Kind.", llm=model, allow_delegation=True)
        for role in ("support", "billing")
    ]
    task = Task(description="Hi", expected_output="One sentence.", agent=team[0])
    return Crew(agents=team, tasks=[task]).kickoff().raw


def _agno_team(url):
    from agno.agent import Agent
    from agno.models.openai import OpenAIChat
    from agno.team import Team

    options = {"model": OpenAIChat("gpt-4o", base_url=f"{url}/v1"), "telemetry": False}
    return Team([Agent(id="billing", name="billing", **options)], **options).run("Hi").content


@pytest.mark.parametrize(
    ("agent", "team", "hand_off"),
    [
        (agents.google_adk, _adk_team, ask("transfer_to_agent", agent_name="billing")),
        (agents.llama_index, _llama_team, ask("handoff", to_agent="billing", reason="Money.")),
        (
            agents.crewai,
            _crewai_team,
            ask("delegate_work_to_coworker", task="Look.", context="-", coworker="billing"),
        ),
        (agents.agno, _agno_team, ask("delegate_task_to_member", member_id="billing", task="Go.")),
    ],
    indirect=["agent"],
    ids=["adk", "llama-index", "crewai", "agno"],
)
def test_a_hand_off_runs_in_replay(shop, team, hand_off):
    shop.server.answer = lambda _: hand_off if len(shop.server.requests) == 1 else ANSWER
    shop.ask = lambda: team(shop.server.url)
    for mode in ("record", "replay"):
        assert shop.run(mode).trace.steps == len(shop.server.requests) > 1
    assert '"TOOL"' not in shop.path.read_text()


@only(agents.dspy_async)
def test_a_tool_of_an_mcp_server_is_recorded_once(shop):
    import dspy
    from mcp import Client
    from support.mcp_server import make_server

    async def run(_):
        async with Client(make_server()) as client:
            listed = (await client.list_tools()).tools[0]
            tools = [dspy.Tool.from_mcp_tool(client.session, listed)]
            return await dspy.ReAct("question -> answer", tools).acall(question="Hi")

    shop.ask = lambda: agents.with_dspy(shop.server.url, [], lambda one: asyncio.run(run(one)))
    for mode in ("record", "replay"):
        assert shop.run(mode).trace.tool_calls[0].ran
    assert shop.path.read_text().count('"TOOL"') == 1
    assert "CallToolResult" in shop.path.read_text()


@only(agents.smolagents_code)
def test_a_chosen_tool_that_code_could_call_unseen_is_refused(shop):
    source = AS_OBJECTS["smolagents-class"][1]
    own_call = "    def __call__(self, order):\n                return runs.append(order)\n        "
    shop.write(source.replace("get_order = ", f"{own_call}get_order = "))
    with pytest.raises(CassetteError, match='"!get_order"'):
        shop.run("record")
    assert shop.runs == []
    shop.run("record", ["*", "!get_order"])
