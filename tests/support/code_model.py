"""A scripted model for `examples/code_agent`. It acts by writing Python."""

import re

from support.loopback import messages_of


def code_model(request):
    messages = messages_of(request)
    task = next(message.text for message in messages if message.role == "user")
    order = re.search(r"\d{4}", task)[0]
    seen = messages[-1].text.partition("Observation:")[2]
    if not seen:
        code = f"print(get_order({order!r}))"
    elif "refund" in task and "delivered" in seen:
        code = f"issue_refund({order!r}, 25)\nfinal_answer('I have refunded order {order}.')"
    else:
        status = "delivered" if "delivered" in seen else "on its way"
        code = f"final_answer('Order {order} is {status}.')"
    return f"Thought: I will use the tools.\n<code>\n{code}\n</code>"
