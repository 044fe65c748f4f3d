"""The frameworks' agents as eval agents, with no wrapper. scripts/test-frameworks runs half."""

import base64
import importlib.util
import os
import threading
from collections import deque
from functools import partial

import pytest
from support import eval_agents
from support.command import command
from support.eval_agents import ANSWER, FACT, KINDS, lookups
from support.loopback import as_json, ask, messages_of

from agentic_test import EvalCase, EvalCheck, EvalSuite, require, use_cassette

pytestmark = pytest.mark.slow

QUESTION = "Where is order 1042?"
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
HISTORY = [{"role": "user", "content": "I am Ada."}, {"role": "assistant", "content": "Hi, madam."}]
PAUSED = EvalCheck.status("paused")
IN_THE_MAIN_ENVIRONMENT = ("smolagents", "agno", "dspy")


@pytest.fixture
def use(server, keys, monkeypatch, tmp_path):
    """Makes the server the model of a kind of agent, and returns that kind."""

    def use(name):
        for variable in ("HOME", "XDG_DATA_HOME"):  # crewai keeps files there.
            monkeypatch.setenv(variable, str(tmp_path))
        kind = KINDS[name]
        if kind.module in IN_THE_MAIN_ENVIRONMENT or not os.environ.get("NEEDS_FRAMEWORKS"):
            pytest.importorskip(kind.module, reason="it is in the other environment")
        server.answer = kind.model
        lookups.clear()
        return kind

    return use


@pytest.fixture(params=KINDS)
def kind(request, use):
    return use(request.param)


def attempt(agent, *steps, deps=None, **case):
    case = EvalCase.conversation("case", steps, [EvalCheck.succeeded()], **case)
    [trial] = EvalSuite("s", [case]).run(agent, mode="live", deps=deps, retries=0).trials
    return trial


def passes(*args, **kwargs):
    trial = attempt(*args, **kwargs)
    assert trial.outcome == "passed", (trial.reasons, trial.traceback)
    return trial


def sent(server):
    return [request.body.to_bytes().decode() for request in server.requests]


def test_a_conversation_starts_from_its_history_and_replays(kind, server, keys, tmp_path):
    agent = kind.make()
    steps = [QUESTION, EvalCheck.answer_equals(ANSWER), "Thanks a lot."]
    case = EvalCase.conversation("talk", steps, [EvalCheck.answer_equals(ANSWER)], history=HISTORY)
    suite = EvalSuite("s", [case])
    suite.run(agent, cassettes=tmp_path / "takes").require_pass_rate(1)
    recorded = sent(server)
    for text in ("I am Ada.", "Hi, madam."):
        assert [body.count(text) for body in recorded] == [1] * len(recorded)
    assert QUESTION in recorded[-1]
    assert "Thanks a lot." in recorded[-1]
    suite.run(agent, cassettes=tmp_path / "takes", mode="replay").require_pass_rate(1)
    assert sent(server) == recorded


def test_its_answer_and_its_tools_result_are_read(kind, tmp_path):
    def evidence_is_wrong(run):
        results = [str(call.result) for call in run.tool_calls if call.name == "get_order"]
        return None if len(results) == 1 and FACT in results[0] else str(results)

    def answer_is_wrong(run):
        return None if run.trace.answer == ANSWER else repr(run.trace.answer)

    checks = [
        EvalCheck.called_tool("get_order", where={"order": "1042"}, ran=True),
        EvalCheck.retrieved([FACT], tool="get_order"),
        EvalCheck.custom("the result is read", evidence_is_wrong),
        EvalCheck.custom("the trace has the answer", answer_is_wrong),
    ]
    suite, agent = EvalSuite("s", [EvalCase.text("c", QUESTION, checks)]), kind.make()
    for mode in ("record", "replay"):
        suite.run(agent, cassettes=tmp_path / "takes", mode=mode, tools=["*"]).require_pass_rate(1)
    assert lookups == ["1042"]


@pytest.mark.parametrize("name", ["smolagents-code", "smolagents-tools", "llama-react"])
def test_a_result_that_is_sent_as_text_is_retrieved(name, use):
    passes(use(name).make(), QUESTION, EvalCheck.retrieved([FACT]))


def test_attempts_do_not_see_each_other(kind, server):
    both = threading.Barrier(2, timeout=20)
    server.answer = lambda _: (both.wait(), kind.answers)[1]
    names = ("Ada", "Bob")
    checks = [EvalCheck.answer_equals(ANSWER)]
    cases = [EvalCase.conversation(n, [f"I am {n}.", "Bye."], checks) for n in names]
    report = EvalSuite("s", cases).run(kind.make(), mode="live", repeat=2, concurrency=2)
    report.require_pass_rate(1)
    bodies = sent(server)
    assert [sum(f"I am {name}." in body for name in names) for body in bodies] == [1] * 8
    assert len(set(bodies)) == 4  # A repeat sends the same requests.


def test_an_image_and_a_file_reach_the_model_or_are_refused(kind, server, tmp_path):
    (tmp_path / "photo.png").write_bytes(base64.b64decode(PNG))
    (tmp_path / "bill.pdf").write_bytes(content := b"%PDF-1.4 a small bill")
    agent, image = kind.make(), {"text": "Look.", "images": ["photo.png"]}
    if kind.module in ("smolagents", "dspy", "crewai"):
        trial = attempt(agent, {"text": "Look.", "files": ["bill.pdf"]})
        assert trial.outcome == "failed"
        assert "bill.pdf" in trial.error or "crewai-files" in trial.error
        if kind.module == "crewai" and not importlib.util.find_spec("crewai_files"):
            assert "crewai-files" in attempt(agent, image).error
            return
        passes(agent, image)
    else:
        passes(agent, image | {"files": ["bill.pdf"]})
        assert base64.b64encode(content).decode() in sent(server)[0]
    assert PNG[:20] in sent(server)[0]


def test_a_failing_model_is_no_reply(kind, server):
    server.answer = lambda _: as_json({"error": {"message": "Bad.", "code": 400}}, status=400)
    trial = attempt(kind.make(), QUESTION)
    assert (trial.outcome, trial.turns[0].reply) == ("failed", None)


@pytest.mark.parametrize("name", ["agno", "adk", "strands"])
@pytest.mark.parametrize("approve", [True, False])
def test_a_turn_pauses_until_it_is_answered(name, approve, use, server, tmp_path):
    kind = use(name)
    server.answer = lambda r: ANSWER if messages_of(r)[-1].results else kind.calls

    def not_waiting(run):
        return None if "get_order" in str(run.waits_for) and not lookups else "it does not wait"

    waits = EvalCheck.custom("waits", not_waiting), EvalCheck.waits_for("get_order")
    steps = [QUESTION, *waits, {"approve": approve}, EvalCheck.answer_equals(ANSWER), "Again."]
    suite = EvalSuite("s", [EvalCase.conversation("c", [*steps, {"approve": False}])])
    for mode in ("record", "replay"):
        lookups.clear()
        report = suite.run(kind.make(confirm=True), cassettes=tmp_path / "takes", mode=mode)
        report.require_pass_rate(1)
        assert [turn.status for turn in report.trials[0].turns] == ["paused", "replied"] * 2
        assert lookups == ["1042"] * approve


def asks_once(server, kind):
    server.answer = lambda r: ANSWER if any(m.results for m in messages_of(r)) else kind.calls


@pytest.mark.parametrize(
    ("how", "value"),
    [
        ({"external_execution": True}, "By pigeon"),
        ({"requires_user_input": True, "user_input_fields": ["order"]}, {"order": "By pigeon"}),
    ],
)
def test_agno_is_resumed_with_a_value(how, value, use, server):
    asks_once(server, kind := use("agno"))
    from agno.tools import tool

    agent = kind.make(tools=[tool(**how)(eval_agents.get_order)], add_history_to_context=False)
    passes(agent, QUESTION, PAUSED, {"resume": value}, EvalCheck.answer_equals(ANSWER))
    assert "By pigeon" in sent(server)[-1]
    assert "{resume: VALUE}" in attempt(agent, QUESTION, {"approve": True}).error
    assert "takes no value" in attempt(kind.make(confirm=True), QUESTION, {"resume": 1}).error


@pytest.mark.parametrize("status", [None, {"status": "pending"}])
def test_a_long_running_tool_of_adk_waits_for_its_result(status, use, server):
    asks_once(server, kind := use("adk"))
    from google.adk.tools import LongRunningFunctionTool

    def get_order(order: str):
        """Look up an order."""
        return status

    agent = kind.make(tools=[LongRunningFunctionTool(get_order)])
    meanwhile = [EvalCheck.answer_equals(ANSWER), "Any news?", PAUSED] if status else []
    passes(agent, QUESTION, PAUSED, *meanwhile, {"resume": "By pigeon"}, ~PAUSED)
    assert "By pigeon" in sent(server)[-1]
    assert "{resume: VALUE}" in attempt(agent, QUESTION, {"approve": True}).error


@pytest.mark.parametrize("name", ["adk", "strands"])
def test_a_tool_that_asks_gets_the_value(name, use, server):
    asks_once(server, kind := use(name))

    def get_order(order: str, tool_context):
        """Look up an order."""
        if name == "strands":
            return tool_context.interrupt("carrier", reason="Which carrier?")["carrier"]
        if not tool_context.tool_confirmation:
            tool_context.request_confirmation(hint="Which carrier?")
            return "Asked."
        return tool_context.tool_confirmation.payload["carrier"]

    if name == "strands":
        get_order = importlib.import_module(name).tool(context=True)(get_order)
    answer = {"resume": {"carrier": "By pigeon"}}
    passes(kind.make(tools=[get_order]), QUESTION, PAUSED, answer, ~PAUSED)
    assert "By pigeon" in str(messages_of(server.requests[-1])[-1].results)


def test_agno_remembers_no_more_than_its_settings_say(use, server):
    kind = use("agno")
    passes(forgetful := kind.make(add_history_to_context=False), "I am Ada.", "Who am I?")
    assert "Ada" not in sent(server)[-1]
    assert "add_history_to_context" in attempt(forgetful, "Who am I?", history=HISTORY).error
    passes(kind.make(num_history_runs=1), "One.", "Two.", history=HISTORY)
    assert ["Ada" in body for body in sent(server)[-2:]] == [True, False]


@pytest.mark.parametrize("way", ["method", "closure", "partial", "helper"])
def test_a_dspy_tool_changes_only_its_attempts_copy(way, use):
    use("dspy")
    import dspy

    class Helper:
        def __init__(self, shop):
            self.shop = shop

        def add(self, item: str):
            self.shop.add(item)

    class Shop(dspy.Module):
        def __init__(self):
            cart = self.cart = deque()
            self.helper, self.history_so_far = Helper(self), dspy.History(messages=[])
            tools = {
                "method": self.add,
                "closure": lambda item: cart.append(item),
                "partial": partial(Shop.add, self),
                "helper": self.helper.add,
            }
            self.react = dspy.ReAct("question -> answer", [dspy.Tool(tools[way], "add", args={})])

        def add(self, item: str):
            self.cart.append(item)

        def forward(self, question):
            self.react.tools["add"].func(item="tea")
            self.history_so_far.messages.append({"question": question})
            return f"{len(self.cart)} and {len(self.history_so_far.messages)}"

    shop = Shop()
    for _ in range(2):
        passes(shop, "Hi.", EvalCheck.answer_equals("1 and 1"))
    assert not shop.cart


def test_a_tool_that_uses_the_agent_as_a_global_is_refused(use):
    use("dspy")
    import dspy

    module = {}
    exec("def add(item: str): shop.cart.append(item)", module)
    module["shop"] = dspy.ReAct("question -> answer", [module["add"]])
    error = attempt(module["shop"], "Hi.").error
    assert "the global variable `shop`" in error
    assert "`factory`" in error


def test_llama_index_fails_when_it_waits_for_a_person(use):
    kind = use("llama")
    from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent

    async def get_order(ctx: Context, order: str):
        """Look up an order."""
        await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(prefix="May I?"))

    assert "waits for a person" in attempt(kind.make(tools=[get_order]), QUESTION).error


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("smolagents-code", {}),
        ("agno", {"instructions": "The shop is {shop}."}),
        ("adk", {"instruction": "The shop is {shop}."}),
        ("crewai", {"goal": "Serve {shop}."}),
        ("crewai-crew", {"description": "At {shop}: {question}"}),
        ("llama-workflow", {}),
    ],
)
def test_deps_reach_the_agent(name, options, use, server):
    kind = use(name)
    passes(kind.make(**options), "Hello.", deps={"shop": "Acme"})
    assert "Acme" in sent(server)[0]
    assert "give a dict" in attempt(kind.make(**options), "Hello.", deps=object()).error


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("smolagents-code", {"max_steps": 1}, "Reached max steps"),
        ("dspy", {"max_iters": 1}, "ReAct forced an answer"),
        ("genai", {"automatic_function_calling": {"disable": True}}, "did not run get_order"),
        ("crewai-crew", {"description": "Write a poem."}, "Its inputs are: none"),
        ("crewai-crew", {"description": "{a} {b}"}, "Without a value: a, b"),
        ("crewai-crew", {"human_input": True}, "human_input"),
    ],
)
def test_what_is_no_answer_fails(name, options, error, use):
    assert error in attempt(use(name).make(**options), QUESTION).error


@pytest.mark.parametrize(("name", "option"), [("agno", "output_schema"), ("llama", "output_cls")])
def test_a_structured_answer_is_read_or_fails(name, option, use, server):
    from pydantic import BaseModel

    class Where(BaseModel):
        carrier: str

    def model(request):
        if name == "llama" and '"Where"' in str(request.body.fields.get("tools")).replace("'", '"'):
            return ask("Where", carrier="DHL")
        return '{"carrier": "DHL"}'

    agent = use(name).make(**{option: Where})
    server.answer = model
    assert passes(agent, "Hello.").turns[0].reply == '{"carrier":"DHL"}'
    server.answer = lambda _: "No idea."
    assert attempt(agent, "Hello.").outcome == "failed"


def test_an_eval_file_names_the_object(use, server, tmp_path):
    use("agno")
    (tmp_path / "desk_of_agno.py").write_text("from support.eval_agents import agno\ndesk = agno()")
    (tmp_path / "desk.eval.yaml").write_text(
        f"agent: desk_of_agno:desk\ntests:\n- name: where\n  message: {QUESTION}\n"
        f"  expect:\n    answer_equals: {ANSWER}\n"
    )
    for mode in ("record", "replay"):
        done = command("run", "desk.eval.yaml", AGENTIC_MODE=mode)
        assert done.returncode == 0, done.stdout + done.stderr
    assert len(server.requests) == 2


def test_the_users_agent_is_left_as_it_was(use):
    agent = use("smolagents-code").make()
    passes(agent, QUESTION, deps={"shop": "Acme"})
    assert (agent.memory.steps, agent.state, agent.monitor.step_durations) == ([], {}, [])
    assert "shop" not in agent.python_executor.state

    from agno.db.in_memory import InMemoryDb

    agent = use("agno").make(db=(db := InMemoryDb()), add_history_to_context=False)
    passes(agent, QUESTION)
    assert (agent.session_id, agent.add_history_to_context, db.get_sessions()) == (None, False, [])


def test_strands_keeps_its_state_and_refuses_a_shared_session(use, tmp_path):
    kind = use("strands")
    from strands.hooks import BeforeToolCallEvent
    from strands.session import FileSessionManager

    def note(event: BeforeToolCallEvent):
        event.agent.state.set("shop", event.invocation_state["shop"])
        lookups.append(event.agent.state.get("shop"))

    (agent := kind.make()).add_hook(note)
    passes(agent, QUESTION, deps={"shop": "Acme"})
    assert (agent.messages, agent.state.get(), lookups) == ([], {}, ["Acme", "1042"])
    stored = kind.make(session_manager=FileSessionManager("s", str(tmp_path)))
    passes(stored, QUESTION)
    assert "session_manager" in attempt(stored, QUESTION).error


def test_a_dspy_module_gets_its_inputs_by_name(use, server):
    use("dspy")
    import dspy

    class Desk(dspy.Module):
        def __init__(self):
            self.think = dspy.ChainOfThought("shop, question, history: dspy.History -> answer")

        def forward(self, shop, question, history: dspy.History):
            return self.think(shop=shop, question=question, history=history)

    server.answer = lambda _: f"<plan>\nHm.\n</plan>\n\n<answer>\n{ANSWER}\n</answer>"
    desk, right = eval_agents.with_lm(Desk()), EvalCheck.answer_equals(ANSWER)
    with use_cassette("think.json") as cassette:
        desk(shop="Acme", question="One.", history=dspy.History(messages=[]))
    require(cassette.trace, right)
    for agent in (desk, desk.think):
        passes(agent, "One.", "Two.", right, vars={"shop": "Acme"}, history=HISTORY)
        assert all(text in sent(server)[-1] for text in ("Acme", "Hi, madam.", "One.", ANSWER))
        assert "Without a value: shop, question" in attempt(agent, "One.").error
    server.answer = lambda _: f"<answer>\n{ANSWER}\n</answer>"
    forgetful = eval_agents.with_lm(dspy.Predict("question -> answer"))
    passes(forgetful, "One.", right)
    assert "dspy.History" in attempt(forgetful, "One.", "Two.").error
