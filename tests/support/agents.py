"""One agent, made from plain functions in each way that `tools=` supports."""

import asyncio
import inspect
import json

import openai

from support.loopback import messages_of


def by_hand(*functions):
    def run(message):
        client, messages = openai.OpenAI(), [{"role": "user", "content": message}]
        tools = [{"type": "function", "function": {"name": f.__name__}} for f in functions]
        while True:
            answer = client.chat.completions.create(model="m", messages=messages, tools=tools)
            messages.append((said := answer.choices[0].message).model_dump(exclude_none=True))
            if not said.tool_calls:
                return said.content
            for call in said.tool_calls:
                (function,) = (f for f in functions if f.__name__ == call.function.name)
                try:
                    result = function(**json.loads(call.function.arguments))
                    result = asyncio.run(result) if inspect.isawaitable(result) else result
                except LookupError as error:
                    result = repr(error)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})

    return run


def with_pydantic_ai(*functions):
    from pydantic_ai import Agent

    return lambda message: asyncio.run(Agent("openai-chat:m", tools=functions).run(message)).output


def langgraph_of(*functions, **options):
    from langchain_core.tools import BaseTool, tool
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    tools = [f if isinstance(f, BaseTool) else tool(f, description="A tool.") for f in functions]

    def think(state):
        return {"messages": [ChatOpenAI(model="m").bind_tools(tools).invoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think)
    graph.add_node("tools", ToolNode(tools, handle_tool_errors=LookupError))
    graph.add_edge(START, "think").add_edge("tools", "think")
    return graph.add_conditional_edges("think", tools_condition).compile(**options)


def with_langgraph(*functions):
    def run(message):
        graph, given = langgraph_of(*functions), {"messages": [("user", message)]}
        is_async = any(map(inspect.iscoroutinefunction, functions))
        state = asyncio.run(graph.ainvoke(given)) if is_async else graph.invoke(given)
        return state["messages"][-1].content

    return run


def with_openai_agents(*functions, **options):
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool

    async def run(message):
        model = OpenAIResponsesModel("m", openai.AsyncOpenAI())
        tools = [function_tool(f, strict_mode=False) for f in functions]
        agent = Agent(name="a", model=model, tools=tools, **options)
        return (await Runner.run(agent, message)).final_output

    return lambda message: asyncio.run(run(message))


FRAMEWORKS = [with_pydantic_ai, with_langgraph, with_openai_agents]


def script(*rounds):
    """A model that makes these rounds of tool calls, and then repeats what the tools returned."""

    def answer(request):
        results = [str(result.value) for m in messages_of(request) for result in m.results]
        done = 0
        for calls in rounds:
            if done == len(results):
                return calls
            done += len(calls)
        return " | ".join(results)

    return answer
