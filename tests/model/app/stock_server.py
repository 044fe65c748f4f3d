"""An MCP server on stdio. It does without the SDK, so that it starts in a few milliseconds."""

import json
import os
import sys

with open(os.environ["JOURNAL"], "a") as journal:
    journal.write('{"ran": "mcp"}\n')
if os.environ["MCP_SERVER"] == "broken":
    sys.exit("The stock database is not installed.")

for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request:
        continue
    reply = {"jsonrpc": "2.0", "id": request["id"]}
    match request["method"]:
        case "initialize":
            reply["result"] = {
                "protocolVersion": request["params"]["protocolVersion"],
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "stock", "version": "1"},
            }
        case "tools/list":
            reply["result"] = {"tools": [{"name": "stock", "inputSchema": {"type": "object"}}]}
        case "tools/call":
            text = f"7 left for {request['params']['arguments']['note']}"
            reply["result"] = {"content": [{"type": "text", "text": text}]}
        case _:
            reply["error"] = {"code": -32601, "message": "There is no such method."}
    print(json.dumps(reply), flush=True)
