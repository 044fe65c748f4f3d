"""A support agent that may refund an order only once a person has approved."""

from pydantic_ai import Agent, DeferredToolRequests

agent = Agent(
    "openai:gpt-6.1-terra",
    instructions="You refund orders when a customer asks.",
    output_type=[str, DeferredToolRequests],
    defer_model_check=True,
)


@agent.tool_plain(requires_approval=True)
def refund(order: str) -> str:
    """Refund an order in full."""
    return f"refunded {order}"
