"""A project with something for each part of the report pages, and its scripted model."""

import json

from agentic_test.dialects.conversation import Reply, Usage
from support.command import write
from support.loopback import ask, messages_of

HOSTILE = (
    "</pre></noscript></p><script>document.title = 1</script><img src=x onerror=alert(1)>'\"-->"
    "<!-- navigation -->" + "w" * 200
)

AGENT = """\
import json
from pathlib import Path
from openai import OpenAI

def get_order(order):
    return {"order": order, "carrier": "DHL", "api_key": "hunter2-hunter2-hunter2"}

def send_mail(order):
    return "sent"

def ask_expert(order):
    return talk("You know the return rules.", f"May order {order} be returned?")

def talk(prompt, message):
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": message}]
    create = OpenAI().chat.completions.create
    while (answer := create(model="gpt-4o", messages=messages).choices[0].message).tool_calls:
        messages.append(answer.model_dump(exclude_none=True))
        for call in answer.tool_calls:
            tool = globals()[call.function.name]
            result = json.dumps(tool(**json.loads(call.function.arguments)))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return answer.content

def reply(message):
    if message.startswith("Crash"):
        raise KeyError(message)
    return talk(Path("prompt.md").read_text(), message)
"""
SETTINGS = """\
[tool.agentic-test]
agent = "desk:reply"
judge = "openai:gpt-4o"
tools = ["desk:get_order"]

[tool.agentic-test.nodes]
send_mail = { type = "tool", target = "desk:send_mail" }
"""


def _judge(prompt, question):
    if prompt.startswith("You check"):
        verdicts = ["supported", "unsupported"][: 1 + ("tomorrow" in question)]
        return json.dumps(
            {"sentences": [{"number": n + 1, "verdict": v} for n, v in enumerate(verdicts)]}
        )
    polite = "Go away" not in question
    return json.dumps(
        {"reason": "Courteous." if polite else "Curt.", "passed": polite, "score": 8 * polite}
    )


def desk_model(request):
    """gpt-4o-mini is careless: it invents a date, and asks for the wrong order."""
    messages = messages_of(request)
    prompt, question = messages[0].text, messages[1].text
    if prompt.startswith(("You grade", "You check")):
        return _judge(prompt, question)
    if prompt.startswith("You know"):
        return "Within thirty days."
    is_careless = json.loads(request.data)["model"] == "gpt-4o-mini"
    if question.startswith("Say "):
        return question[4:]
    if not messages[-1].results:
        tool = {"Return": "ask_expert", "Mail": "send_mail"}.get(question.split()[0], "get_order")
        order = "0" if is_careless else question.split()[-1]
        return Reply("Let me look that up.", (ask(tool, order=order),), Usage(100, 20))
    return "It is with DHL." + " It arrives tomorrow." * is_careless


def desk_project(*more_tests):
    write("pyproject.toml", SETTINGS)
    write("desk.py", AGENT)
    write("prompt.md", "You answer questions about orders.")
    tracks = {"faithful": True, "judge": ["Is it polite?"]}
    mock = {"send_mail": {"mode": "staticResponse", "response": {"output": "queued"}}}
    tests = [
        {"name": "Tracks", "message": "Track 77", "tags": ["orders"], "expect": tracks},
        {
            "name": "Returns",
            "message": "Return 78",
            "tags": ["returns"],
            "expect": {"contains": "DHL"},
        },
        {"name": "Mails", "message": "Mail 79", "nodeMocks": mock, "expect": {"contains": "DHL"}},
    ]
    write("evals/desk.json", {"tests": [*tests, *more_tests]})
