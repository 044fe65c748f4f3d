"""The agent in LangGraph."""

import openai
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

ToolError = LookupError


async def reply(prompt, question, tools):
    # LangChain's default client would outlive the event loop of this conversation.
    async with openai.DefaultAsyncHttpxClient() as client:
        model = ChatOpenAI(model="talker", max_retries=0, http_async_client=client)
        if tools:
            model = model.bind_tools(tools)

        async def think(state):
            return {"messages": [await model.ainvoke(state["messages"])]}

        graph = StateGraph(MessagesState)
        graph.add_node("think", think)
        graph.add_node("tools", ToolNode(tools, handle_tool_errors=(ToolError,)))
        graph.add_edge(START, "think")
        graph.add_conditional_edges("think", tools_condition)
        graph.add_edge("tools", "think")
        messages = [("system", prompt), ("user", question)]
        return (await graph.compile().ainvoke({"messages": messages}))["messages"][-1].content
