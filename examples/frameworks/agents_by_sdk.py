"""The support agent, written on each SDK and framework. Each function builds a fresh one."""

import json

from support_agent import PARAMETERS, PROMPT, TOOLS, support_agent


def on_openai():
    from openai import OpenAI

    return lambda question: support_agent(OpenAI(), question)


def on_anthropic():
    from anthropic import Anthropic

    tools = [{"name": name, "input_schema": PARAMETERS} for name in TOOLS]

    def agent(question):
        messages = [{"role": "user", "content": question}]
        while True:
            reply = Anthropic().messages.create(
                model="claude-haiku-5",
                max_tokens=500,
                system=PROMPT,
                tools=tools,
                messages=messages,
            )
            results = [
                {
                    "type": "tool_result",
                    "tool_use_id": use.id,
                    "content": json.dumps(TOOLS[use.name](**use.input)),
                }
                for use in reply.content
                if use.type == "tool_use"
            ]
            if not results:
                return reply.content[0].text
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": results})

    return agent


def on_google_genai():
    from google import genai

    client = genai.Client()
    config = {"system_instruction": PROMPT, "tools": list(TOOLS.values())}
    return lambda question: (
        client.chats.create(model="gemini-3-flash", config=config).send_message(question).text
    )


def on_boto3():
    import boto3

    client = boto3.Session().client("bedrock-runtime")
    tools = [{"toolSpec": {"name": name, "inputSchema": {"json": PARAMETERS}}} for name in TOOLS]

    def agent(question):
        messages = [{"role": "user", "content": [{"text": question}]}]
        while True:
            reply = client.converse(
                modelId="us.amazon.nova-lite-v1:0",
                system=[{"text": PROMPT}],
                toolConfig={"tools": tools},
                messages=messages,
            )["output"]["message"]
            uses = [block["toolUse"] for block in reply["content"] if "toolUse" in block]
            if not uses:
                return reply["content"][0]["text"]
            results = [
                {"toolUseId": u["toolUseId"], "content": [{"json": TOOLS[u["name"]](**u["input"])}]}
                for u in uses
            ]
            messages += [reply, {"role": "user", "content": [{"toolResult": r} for r in results]}]

    return agent


def on_pydantic_ai():
    from pydantic_ai import Agent

    return Agent("openai:gpt-6.1-terra", instructions=PROMPT, tools=list(TOOLS.values()))


def on_langgraph():
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    model = ChatOpenAI(model="gpt-5-mini").bind_tools(list(TOOLS.values()))

    def think(state):
        return {"messages": [model.invoke([("system", PROMPT), *state["messages"]])]}

    graph = StateGraph(MessagesState)
    graph.add_node("think", think).add_node("tools", ToolNode(list(TOOLS.values())))
    graph.add_edge(START, "think").add_edge("tools", "think")
    return graph.add_conditional_edges("think", tools_condition).compile()


def on_openai_agents():
    from agents import Agent, OpenAIResponsesModel, function_tool
    from openai import AsyncOpenAI

    model = OpenAIResponsesModel("gpt-5-mini", AsyncOpenAI())
    tools = [function_tool(tool) for tool in TOOLS.values()]
    return Agent(name="Support", instructions=PROMPT, model=model, tools=tools)
