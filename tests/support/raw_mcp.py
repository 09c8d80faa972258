"""An MCP server that sends whatever a test gives it, which the SDK's own server would refuse."""

import json
import os
import sys
from pathlib import Path


def entry(folder, tools, name="raw", **settings):
    """A configuration entry. A tool is a name, or a listing that may have a `result` or `error`."""
    listed = [{"name": each} if isinstance(each, str) else each for each in tools]
    (file := folder / f"{name}.tools.json").write_text(json.dumps(listed))
    return {"command": sys.executable, "args": ["-S", __file__, str(file)]} | settings


def config(folder, tools, **settings):
    return {"mcpServers": {"raw": entry(folder, tools, **settings)}}


def answer(request, file):
    tools, params = json.loads(file.read_text()), request.get("params") or {}
    if request["method"] == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "raw", "version": "1"}}
        return {"result": about | {"protocolVersion": "2025-06-18"}}
    if request["method"] == "tools/list":
        end = int(params.get("cursor", 0)) + 10
        more = {"nextCursor": str(end)} if end < len(tools) else {}
        return {
            "result": {"tools": [each | {"result": None} for each in tools[end - 10 : end]]} | more
        }
    if request["method"] != "tools/call":
        return {"error": {"code": -32601, "message": "no such method"}}
    tool = next(each for each in tools if each.get("name") == params["name"])
    if log := tool.get("log"):
        with Path(log).open("a") as lines:
            print(os.getpid(), file=lines)
    if tool.get("exits"):
        os._exit(1)
    echo = {"server": file.name.split(".")[0], "name": params["name"], "cwd": str(Path.cwd())}
    echo |= {"env": {key: value for key, value in os.environ.items() if key.startswith("X_")}}
    given = {key: tool[key] for key in ("result", "error") if key in tool}
    return given or {"result": {"content": [], "structuredContent": echo}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            reply = answer(request, Path(sys.argv[1]))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
