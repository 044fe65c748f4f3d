"""An MCP server on stdio that is late, asks or dies when told to. It needs no SDK to start."""

import json
import os
import sys
import threading


def say(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def answer(id, text):
    say(id=id, result={"content": [{"type": "text", "text": text}]})


def call(id, name):
    if name == "die":
        os._exit(1)
    elif name == "late":
        threading.Timer(0.7, answer, [id, "late"]).start()
    elif name == "ask":
        form = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
        say(id=f"ask {id}", method="elicitation/create", params=form)
    elif name != "hang":
        answer(id, name)
    if name == "last":
        os._exit(1)


if os.getenv("BROKEN"):
    sys.exit(1)
for line in sys.stdin:
    message = json.loads(line)
    id, params = message.get("id"), message.get("params", {})
    match message.get("method"):
        case "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}
            say(id=id, result={"protocolVersion": params["protocolVersion"], **about})
        case "tools/list":
            names = ("ok", "last", "late", "ask")
            tools = [{"name": name, "inputSchema": {"type": "object"}} for name in names]
            say(id=id, result={"tools": tools})
        case "ping":
            say(id=id, result={})
        case "tools/call":
            call(id, params["name"])
        case None:
            answer(int(id.split()[1]), message["result"]["action"])
