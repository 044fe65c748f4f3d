"""A case from `generate --from` runs no real tool."""

import json
import re
from pathlib import Path

import pytest
from support.command import command

from agentic_test import FakeChatModel, FakeReply

TOOLS = """
from pathlib import Path

def refund(order: str):
    "Refund an order."
    Path("ran").touch()

def erase(order: str):
    "Erase an order."
    Path("ran").touch()
"""
LOOP = """
import json, openai

def reply(text):
    tools = [{"type": "function", "function": {"name": name}} for name in ("refund", "erase")]
    messages = [{"role": "user", "content": text}]
    while True:
        create = openai.OpenAI().chat.completions.create
        message = create(model="m", messages=messages, tools=tools).choices[0].message
        if not message.tool_calls:
            return message.content
        call = message.tool_calls[0]
        result = globals()[call.function.name](**json.loads(call.function.arguments))
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
"""
FRAMEWORK = """
from pydantic_ai import Agent

def reply(text):
    return Agent("openai-chat:m", tools=[refund, erase]).run_sync(text).output
"""
CALL = {"id": "a", "function": {"name": "refund", "arguments": '{"order": "7"}'}}
LOG = [
    {"role": "user", "content": "Refund 7"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "refunded"},
    {"role": "assistant", "content": "Done."},
]


def generate(agent):
    Path("pyproject.toml").write_text('[tool.agentic-test]\nagent = "shop:reply"\n')
    Path("shop.py").write_text(TOOLS + agent)
    Path("log.json").write_text(json.dumps(LOG))
    command("generate", "--from", "log.json")
    command("generate", "--accept", "all")


def error_of_run(tool):
    with FakeChatModel([FakeReply.tool_call(tool, {"order": "7"}), "Done."]):
        done = command("run", "--mode", "live", "--format", "json")
    (attempt,) = json.loads(done.stdout)["cases"][0]["attempts"]
    return attempt.get("error")


@pytest.mark.slow
@pytest.mark.parametrize("agent", [LOOP, FRAMEWORK], ids=["loop", "framework"])
def test_no_tool_runs_unless_the_case_names_it(agent, keys):
    generate(agent)
    if agent is LOOP:
        tables = re.search(r"\n(\[tool.*)\nOr let", error_of_run("refund"), re.DOTALL)[1]
        with Path("pyproject.toml").open("a") as settings:
            settings.write(tables)
    assert error_of_run("refund") is None
    assert "erase has no mock" in error_of_run("erase")
    assert not Path("ran").exists()
    (case,) = Path("evals").glob("*.json")
    case.write_text(case.read_text().replace('"realTools": []', '"realTools": ["erase"]'))
    error_of_run("erase")
    assert Path("ran").exists()
