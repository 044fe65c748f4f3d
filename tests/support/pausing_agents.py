"""One agent that waits for a person before a refund, in each way that a framework offers."""

import re

from support.loopback import ask, messages_of

REFUNDED = []


def refund(order: str) -> str:
    """Refund an order."""
    REFUNDED.append(order)
    return f"refunded {order}"


def refund_model(request):
    """Asks for a refund of each order in the message, and then repeats the results."""
    messages = messages_of(request)
    if messages[-1].results:
        start = max(n for n, m in enumerate(messages) if m.role == "assistant")
        values = [str(result.value) for m in messages[start:] for result in m.results]
        if not any('"assistant"' in value or "'assistant'" in value for value in values):
            return "Result: " + ", ".join(values)
    if "transfer_to_refunds" in str(request.body.fields.get("tools")):
        return ask("transfer_to_refunds", id="call_transfer")
    said = next(m.text for m in reversed(messages) if m.role == "user" and m.text)
    orders = re.findall(r"\d+", said)
    return [ask("refund", id=f"call_{order}", order=order) for order in orders] or f"Heard: {said}"


def graph_with(tool, *, review=None, saves=True, **options):
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import END, START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode

    model = ChatOpenAI(model="gpt-5-mini").bind_tools([tool])
    graph = StateGraph(MessagesState)
    graph.add_node("think", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([tool]))
    if review:
        graph.add_node("review", review)
    after = "review" if review else "tools"
    graph.add_conditional_edges("think", lambda s: after if s["messages"][-1].tool_calls else END)
    graph.add_edge(START, "think").add_edge("tools", "think")
    return graph.compile(checkpointer=InMemorySaver() if saves else None, **options)


def _asking_tool():
    from langchain_core.tools import tool
    from langgraph.types import interrupt

    @tool("refund")
    def asking(order: str) -> str:
        """Refund an order."""
        return refund(order) if interrupt(f"refund {order}?") else "denied"

    return asking


def interrupt_in_tool():
    return graph_with(_asking_tool())


def no_checkpointer():
    return graph_with(_asking_tool(), saves=False)


def static_interrupt():
    return graph_with(refund, interrupt_before=["tools"])


def reviewing_node():
    """It speaks the format of LangChain's HumanInTheLoopMiddleware."""
    from langgraph.types import Command, interrupt

    def review(state):
        calls = state["messages"][-1].tool_calls
        actions = [{"name": call["name"], "args": call["args"]} for call in calls]
        decisions = interrupt({"action_requests": actions, "review_configs": []})["decisions"]
        if [one["type"] for one in decisions] == ["approve"] * len(calls):
            return Command(goto="tools")
        denials = [{"role": "tool", "content": "denied", "tool_call_id": c["id"]} for c in calls]
        return Command(goto="think", update={"messages": denials})

    return graph_with(refund, review=review)


def pydantic_ai(**options):
    from pydantic_ai import Agent, DeferredToolRequests, Tool

    options.setdefault("output_type", [str, DeferredToolRequests])
    return Agent("openai:gpt-6.1-terra", tools=[Tool(refund, requires_approval=True)], **options)


def pydantic_ai_with_a_validator():
    agent = pydantic_ai(system_prompt="Be brief.")
    agent.output_validator(lambda text: text)
    return agent


def openai_agents(**options):
    from agents import Agent, OpenAIResponsesModel, function_tool
    from openai import AsyncOpenAI

    model = OpenAIResponsesModel("gpt-5-mini", AsyncOpenAI())
    options = options or {"tools": [function_tool(refund, needs_approval=True)]}
    return Agent(name="Refunds", model=model, **options)


def after_a_handoff():
    return openai_agents(handoffs=[openai_agents()]).clone(name="Desk")


PAUSING = [
    interrupt_in_tool,
    no_checkpointer,
    static_interrupt,
    reviewing_node,
    pydantic_ai,
    pydantic_ai_with_a_validator,
    openai_agents,
    after_a_handoff,
]
