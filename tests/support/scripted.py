"""The scripted model behind the examples' cassettes. It follows rules and is no language model."""

import re

from support.loopback import ask, messages_of


def support_model(request):
    messages = messages_of(request)
    if messages[0].text.startswith("You grade"):
        return '{"reason": "The scripted judge accepts any text.", "passed": true, "score": 8}'
    question = next(message.text for message in reversed(messages) if message.role == "user")
    results = [result for message in messages for result in message.results]
    order = re.search(r"\d+", question)[0]
    if not results:
        return ask("get_order", id="call_order", order=order)
    if "refund" not in question.lower():
        return f"Order {order} has shipped with DHL."
    if len(results) == 1:
        return ask("issue_refund", id="call_refund", order=order)
    return f"I have refunded order {order} in full."
