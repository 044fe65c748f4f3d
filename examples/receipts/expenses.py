"""An agent that reads the photo of a receipt, and files its total as an expense."""

import json

from openai import OpenAI

PROMPT = "File the total of the user's receipt as an expense. Never guess a total."
TOOL = {
    "name": "file_expense",
    "description": "File an expense, in euros.",
    "parameters": {"type": "object", "properties": {"total": {"type": "number"}}},
}


def file_expense(total):
    if total > 100:
        return f"{total:.2f} euros is over the limit, so your manager will review it."
    return f"Filed {total:.2f} euros."


def reply(message, history, attachments):
    content = [{"type": "text", "text": message}] if message else []
    content += [{"type": "image_url", "image_url": {"url": one.data_url}} for one in attachments]
    messages = [{"role": "system", "content": PROMPT}, *history]
    messages.append({"role": "user", "content": content})
    client, tools = OpenAI(), [{"type": "function", "function": TOOL}]
    while True:
        response = client.chat.completions.create(
            model="gpt-5-mini", messages=messages, tools=tools
        )
        answer = response.choices[0].message
        if not answer.tool_calls:
            return answer.content
        messages.append(answer.model_dump(exclude_none=True))
        for call in answer.tool_calls:
            result = file_expense(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
