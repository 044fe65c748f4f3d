"""A smolagents agent that acts by writing Python."""

from smolagents import CodeAgent, OpenAIServerModel, tool

STATUS = {"1042": "shipped", "1043": "delivered"}


@tool
def get_order(order: str) -> dict:
    """Look up an order.

    Args:
        order: The order's number.
    """
    return {"order": order, "status": STATUS[order], "total": 25}


@tool
def issue_refund(order: str, amount: int) -> str:
    """Pay money back to the customer.

    Args:
        order: The order's number.
        amount: The amount in dollars.
    """
    return f"Refunded ${amount} for order {order}."


agent = CodeAgent(
    tools=[get_order, issue_refund],
    model=OpenAIServerModel("gpt-5-mini"),
    instructions="Refund an order only if the customer asks, and only once it has arrived.",
    max_steps=4,
    verbosity_level=-1,
)
