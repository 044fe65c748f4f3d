"""A support agent on the openai SDK. It knows nothing of agentic-test."""

import json

from openai import OpenAI

PROMPT = "You answer questions about orders."
ORDERS = {"1042": {"status": "shipped", "carrier": "DHL", "total": 59.9}}


def get_order(order: str) -> dict:
    """Look up an order by its number."""
    return ORDERS.get(order, {"error": "no such order"})


def issue_refund(order: str) -> dict:
    """Refund an order in full."""
    return {"refunded": ORDERS[order]["total"]}


TOOLS = {tool.__name__: tool for tool in (get_order, issue_refund)}
PARAMETERS = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
SCHEMAS = [
    {
        "type": "function",
        "function": {"name": name, "description": tool.__doc__, "parameters": PARAMETERS},
    }
    for name, tool in TOOLS.items()
]


def support_agent(client: OpenAI, question: str, prompt: str = PROMPT) -> str:
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": question}]
    while True:
        answer = client.chat.completions.create(
            model="gpt-5-mini", messages=messages, tools=SCHEMAS
        )
        message = answer.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            result = TOOLS[call.function.name](**json.loads(call.function.arguments))
            messages.append(
                {"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)}
            )
