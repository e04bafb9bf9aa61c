"""An MCP server on standard input and output, with one tool."""

import json
import sys

TOOL = {
    "name": "tide",
    "description": "The time of high tide in a harbour.",
    "inputSchema": {"type": "object", "properties": {"harbour": {"type": "string"}}},
    "annotations": {"readOnlyHint": True},
}


def result(method, params):
    if method == "initialize":
        about = {"serverInfo": {"name": "sea", "version": "1"}, "capabilities": {"tools": {}}}
        return {"protocolVersion": params["protocolVersion"], **about}
    if method == "tools/call":
        text = f"High tide in {params['arguments']['harbour']} is at noon."
        return {"content": [{"type": "text", "text": text}]}
    return {"tools": [TOOL]} if method == "tools/list" else {}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            answer = result(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": answer}), flush=True)
