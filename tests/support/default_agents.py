"""One agent on each framework at its defaults, and a model that fails, all without agentic_test.

As a script, it prints what an agent does after each given fault from a plain loopback server:

    python -P default_agents.py agno_retries 2:server_error
"""

import asyncio
import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

QUESTION, ANSWER = "Refund order 1042.", "Order 1042 is refunded in full."
RAN = []


def look_up(order: str) -> str:
    """Find an order."""
    RAN.append(["look_up", order])
    return f"{order} is paid"


def refund(order: str) -> str:
    """Refund an order."""
    RAN.append(["refund", order])
    return f"{order} is refunded"


def pydantic_ai():
    from pydantic_ai import Agent

    return asyncio.run(Agent("openai-chat:m", tools=[look_up, refund]).run(QUESTION)).output


def langgraph():
    from langchain_openai import ChatOpenAI
    from langgraph.prebuilt import create_react_agent

    agent = create_react_agent(ChatOpenAI(model="m"), [look_up, refund])
    return agent.invoke({"messages": [("user", QUESTION)]})["messages"][-1].content


def openai_agents():
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
    from openai import AsyncOpenAI

    model = OpenAIChatCompletionsModel("m", AsyncOpenAI())
    agent = Agent(name="a", model=model, tools=[function_tool(look_up), function_tool(refund)])
    return asyncio.run(Runner.run(agent, QUESTION)).final_output


def agno(**options):
    from agno.agent import Agent
    from agno.models.openai import OpenAIChat

    agent = Agent(model=OpenAIChat(id="m"), tools=[look_up, refund], telemetry=False, **options)
    return agent.run(QUESTION).content


def agno_retries():
    return agno(retries=2)


ERRORS = {
    "rate_limit": (429, "rate_limit_exceeded", "Rate limit reached."),
    "server_error": (500, None, "The server had an error."),
    "outage": (503, None, "The server is overloaded."),
    "context_overflow": (400, "context_length_exceeded", "Over the maximum context length."),
}


class Model(BaseHTTPRequestHandler):
    """Looks up, refunds and answers. The server's `fault` lasts through the SDK's own retries."""

    def do_POST(self):
        server = self.server
        messages = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"]
        server.histories.append(messages)
        results = " ".join(str(one["content"]) for one in messages if one["role"] == "tool")
        step = 1 + ("is paid" in results) + ("is refunded" in results)
        if self.headers.get("x-stainless-retry-count", "0") == "0" and server.now != "outage":
            server.now = server.faults.pop(step, None)
        fault = server.now
        if fault in ERRORS:
            status, code, text = ERRORS[fault]
            return self.send(status, {"error": {"message": text, "type": "error", "code": code}})
        if fault == "timeout":  # The SDK gets no answer, with no wait of ten minutes.
            return None
        message, reason = {"role": "assistant", "content": ANSWER}, "stop"
        if step < 3:
            function = {"name": ("look_up", "refund")[step - 1], "arguments": '{"order": "1042"}'}
            function |= {
                "cut_off": {"arguments": '{"order": "10'},
                "malformed_arguments": {"arguments": "<arguments>"},
                "unknown_tool": {"name": "no_such_tool"},
            }.get(fault, {})
            call = {"id": f"call_{len(server.histories)}", "type": "function", "function": function}
            message, reason = message | {"content": None, "tool_calls": [call]}, "tool_calls"
        elif fault == "cut_off":
            message["content"] = ANSWER[:15]
        if fault == "empty_reply":
            message, reason = {"role": "assistant", "content": None}, "stop"
        choice = {"index": 0, "message": message, "finish_reason": reason}
        if fault == "cut_off":
            choice["finish_reason"] = "length"
        usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
        body = {"id": "reply", "object": "chat.completion", "created": 1, "model": "m"}
        return self.send(200, body | {"choices": [choice], "usage": usage})

    def send(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        if self.server.now == "broken_stream":
            data = data[: len(data) // 2]
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def serve():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    server.faults, server.now, server.histories = {}, None, []
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return server


def main(name, *faults):
    time.sleep = lambda _: None  # agno waits a second before each retry.
    server, seen = serve(), {}
    os.environ |= {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "sk-dummy-0123456789"}
    os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
    for given in faults:
        step, fault = given.split(":")
        server.faults, server.now, server.histories = {int(step): fault}, None, []
        RAN.clear()
        try:
            ending = {"returned": globals()[name]()}
        except Exception as error:
            ending = {"raised": type(error).__name__}
        seen[given] = ending | {"ran": list(RAN)}
    assert "agentic_test" not in sys.modules
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
