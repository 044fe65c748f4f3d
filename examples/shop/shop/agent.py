"""A shop's agent, with a webhook, a sub-agent and a function that builds a report."""

import json
from pathlib import Path

import httpx
from openai import OpenAI

from shop.report import summarise
from shop.returns import handle

billing = httpx.Client(base_url="https://billing.example")


def get_order(order):
    return {"order": order, "status": "shipped", "carrier": "DHL"}


def invoice_order(order, vat=None):
    try:
        response = billing.post("/invoices", json={"order": order, "vat": vat})
    except httpx.TransportError:
        return {"billing": "no answer"}
    return {"billing": response.status_code, **response.json()}


TOOLS = {
    "get_order": (get_order, {"order": "string"}),
    "invoice_order": (invoice_order, {"order": "string", "vat": "string"}),
    "start_return": (handle, {"request": "string"}),
    "weekly_report": (summarise, {"week": "integer"}),
    "escalate_to_human": (lambda reason: {"ticket": 501}, {"reason": "string"}),
}
SCHEMAS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "parameters": {
                "type": "object",
                "properties": {k: {"type": v} for k, v in fields.items()},
            },
        },
    }
    for name, (_, fields) in TOOLS.items()
]


def reply(message, history=()):
    prompt = Path(__file__).with_name("prompt.md").read_text(encoding="utf-8")
    messages = [
        {"role": "system", "content": prompt},
        *history,
        {"role": "user", "content": message},
    ]
    create = OpenAI().chat.completions.create
    while (
        answer := create(model="gpt-5-mini", messages=messages, tools=SCHEMAS).choices[0].message
    ).tool_calls:
        messages.append(answer.model_dump(exclude_none=True))
        for call in answer.tool_calls:
            result = TOOLS[call.function.name][0](**json.loads(call.function.arguments))
            messages.append(
                {"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)}
            )
    return answer.content
